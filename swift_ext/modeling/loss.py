"""Cross-entropy over the supervised tokens alone, a chunk of logits at a time."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from swift_ext.modeling.precision import computed_in

CHUNK_LOGITS = {"cpu": 2**24, "accelerator": 2**27}
"""Logits alive at once. A GPU needs more rows in a chunk before reading the head's weights stops dominating."""


class ChunkedHead(nn.Linear):
    """A language-model head that can return the loss in place of logits.

    The chunks run inside one `forward`, so ZeRO-3 gathers the weights once, however many tokens a rank has.
    """

    def forward(self, input: Tensor, targets: Tensor | None = None, weights: Tensor | None = None) -> Any:
        if targets is None:
            return super().forward(input)
        return _ChunkedLoss.apply(input, self.weight, targets, weights, torch.is_grad_enabled())


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that none are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, learning: bool
    ) -> tuple[Tensor, Tensor]:
        device = hidden.device.type
        dtype = computed_in(head)
        ctx.dtypes = hidden.dtype, head.dtype
        # Unscaled sums over thousands of tokens would overflow float16.
        sum_dtype = torch.float32 if dtype == torch.float16 else head.dtype
        to_hidden = torch.empty_like(hidden) if learning and ctx.needs_input_grad[0] else None
        to_head = torch.zeros_like(head, dtype=sum_dtype) if learning and ctx.needs_input_grad[1] else None
        hidden, head = hidden.to(dtype), head.to(dtype)
        loss = hidden.new_zeros((), dtype=torch.float32)
        correct = torch.empty_like(targets, dtype=torch.bool)
        step = max(1, CHUNK_LOGITS["cpu" if device == "cpu" else "accelerator"] // len(head))
        with torch.autocast(device, enabled=False):
            for start in range(0, len(targets), step):
                chunk = slice(start, start + step)
                wanted, weight = targets[chunk, None], weights[chunk, None].float()
                logits = F.linear(hidden[chunk], head).float()
                top, guess = logits.max(-1, keepdim=True)
                correct[chunk] = (guess == wanted)[:, 0]
                below_top = logits.sub_(top).gather(1, wanted)
                total = logits.exp_().sum(-1, keepdim=True)
                loss += ((total.log() - below_top) * weight).sum()
                if to_hidden is not None or to_head is not None:
                    slope = logits.mul_(weight / total).scatter_add_(1, wanted, -weight)
                    if to_hidden is not None:
                        to_hidden[chunk] = slope.to(dtype) @ head
                    if to_head is not None:
                        to_head.addmm_(slope.to(sum_dtype).T, hidden[chunk].to(sum_dtype))
                    del slope
                del logits
        ctx.gradients = to_hidden, to_head
        ctx.mark_non_differentiable(correct)
        return loss, correct

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place, since the head's gradient is as large as the head; so there is no second backward.
        pairs = zip(ctx.gradients, ctx.dtypes, strict=True)
        del ctx.gradients
        return (*(None if each is None else each.mul_(scale).to(dtype) for each, dtype in pairs), None, None, None)


def supervised_loss(head: nn.Module, hidden: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted sum of the tokens' losses, and whether each was predicted. Calls `head` exactly once."""
    inner = head.original_module if isinstance(head, ModulesToSaveWrapper) else head
    if isinstance(inner, ChunkedHead) and inner.bias is None:
        return head(hidden, targets=targets, weights=weights)
    # An adapter on the head has modules of its own, which a loop over chunks would call unequally often.
    logits = head(hidden).float()
    targets, weights = targets.to(logits.device), weights.to(logits.device)
    return (F.cross_entropy(logits, targets, reduction="none") * weights).sum(), logits.argmax(-1) == targets
