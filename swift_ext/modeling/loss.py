"""The log-probabilities of the supervised tokens alone, a chunk of logits at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers.utils import ModelOutput

from swift_ext.modeling.precision import computed_in

CHUNK_LOGITS = {"cpu": 2**24, "accelerator": 2**27}
"""Logits alive at once. A GPU needs more rows in a chunk before reading the head's weights stops dominating."""


@dataclass(frozen=True)
class HeadRule:
    """What a model does to its head's output: it scales it, and then may cap it softly with `tanh`."""

    scale: float = 1.0
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def derivative(self, result: Tensor) -> Tensor | float:
        """Where `apply` has given `result`."""
        return self.scale if self.cap is None else self.scale * (1 - (result / self.cap).square())


UNSET = cast(Tensor, None)


@dataclass(frozen=True)
class Scoring:
    """Asks a model for `TokenScores` in place of logits. Logits are divided by `temperature` first."""

    temperature: float = 1.0
    entropy: bool = False
    rule: HeadRule = HeadRule()
    """The model fills this in."""


@dataclass
class TokenScores(ModelOutput):
    """One value for each supervised token. Only `logps` has a gradient, and `entropy` is zero unless asked for."""

    logps: Tensor
    # transformers lets only an output's first field go without a default.
    mean_logits: Tensor = UNSET
    entropy: Tensor = UNSET
    correct: Tensor = UNSET
    """Whether the token was the likeliest."""
    router_loss: Tensor | None = None
    """One value for the batch, with a gradient, if the model was asked for its routers' logits."""


class ChunkedHead(nn.Linear):
    """A language-model head that can return the tokens' scores in place of logits.

    The chunks run inside one `forward`, so ZeRO-3 gathers the weights once, however many tokens a rank has.
    """

    def forward(  # type: ignore[override]
        self, input: Tensor, targets: Tensor | None = None, scoring: Scoring | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        if targets is None:
            return super().forward(input)
        return _ChunkedScores.apply(input, self.weight, targets, scoring, torch.is_grad_enabled())


def _chunks(tokens: int, head: Tensor) -> Iterator[slice]:
    step = max(1, CHUNK_LOGITS["cpu" if head.device.type == "cpu" else "accelerator"] // len(head))
    return (slice(start, start + step) for start in range(0, tokens, step))


def _sum_dtype(head: Tensor) -> torch.dtype:
    """Unscaled sums over thousands of tokens would overflow float16."""
    return torch.float32 if computed_in(head) == torch.float16 else head.dtype


class _ChunkedScores(torch.autograd.Function):
    """Keeps each token's gradient to its hidden state, since its weight in the loss is known only in `backward`.

    Only a head that learns has its logits computed a second time.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, scoring: Scoring, learning: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        ctx.dtype, ctx.sum_dtype, ctx.scoring = computed_in(head), _sum_dtype(head), scoring
        to_hidden = torch.empty_like(hidden) if learning and ctx.needs_input_grad[0] else None
        logps, mean_logits, entropy = (hidden.new_zeros(len(targets), dtype=torch.float32) for _ in range(3))
        correct = torch.empty_like(targets, dtype=torch.bool)
        weight = head.to(ctx.dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in _chunks(len(targets), head):
                logits, derivative = _logits(hidden[chunk].to(ctx.dtype), weight, scoring)
                mean_logits[chunk] = logits.mean(-1)
                top, guess = logits.max(-1, keepdim=True)
                correct[chunk] = guess[:, 0] == targets[chunk]
                below_top = logits.sub_(top).gather(1, targets[chunk, None])
                total = logits.exp_().sum(-1, keepdim=True)
                logps[chunk] = (below_top - total.log())[:, 0]
                if scoring.entropy:
                    entropy[chunk] = torch.special.entr(logits / total).sum(-1)
                if to_hidden is not None:
                    to_hidden[chunk] = _slope(logits.div_(total), targets[chunk], derivative).to(ctx.dtype) @ weight
                del logits, derivative
        ctx.save_for_backward(hidden, head, targets, to_hidden)
        ctx.mark_non_differentiable(mean_logits, entropy, correct)
        return logps, mean_logits, entropy, correct

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, targets, to_hidden = ctx.saved_tensors
        scale, to_head = scale[:, None] / -ctx.scoring.temperature, None
        if ctx.needs_input_grad[1]:
            weight, total = head.to(ctx.dtype), torch.zeros_like(head, dtype=ctx.sum_dtype)
            for chunk in _chunks(len(targets), head):
                logits, derivative = _logits(hidden[chunk].to(ctx.dtype), weight, ctx.scoring)
                slope = _slope(logits.softmax(-1), targets[chunk], derivative).mul_(scale[chunk])
                total.addmm_(slope.to(total.dtype).T, hidden[chunk].to(total.dtype))
            to_head = total.to(head.dtype)
        return None if to_hidden is None else (to_hidden * scale).to(hidden.dtype), to_head, None, None, None


def _logits(hidden: Tensor, weight: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor | float | None]:
    """The logits at the temperature, and the derivative of the head's rule if it has one."""
    logits = scoring.rule.apply(F.linear(hidden, weight).float())
    derivative = None if scoring.rule == HeadRule() else scoring.rule.derivative(logits)
    return logits.div_(scoring.temperature), derivative


def _slope(probabilities: Tensor, targets: Tensor, derivative: Tensor | float | None) -> Tensor:
    """The gradient of each target's cross-entropy to the head's output, written over `probabilities`."""
    slope = probabilities.scatter_add_(1, targets[:, None], probabilities.new_full((len(targets), 1), -1.0))
    return slope if derivative is None else slope.mul_(derivative)


def _runs_in_chunks(head: nn.Module) -> bool:
    """An adapter on the head has modules of its own, which a loop over chunks would call unequally often."""
    inner = head.original_module if isinstance(head, ModulesToSaveWrapper) else head
    return isinstance(inner, ChunkedHead) and inner.bias is None


def token_scores(head: nn.Module, hidden: Tensor, targets: Tensor, scoring: Scoring) -> TokenScores:
    """How likely each of `targets` is after its hidden state. Calls `head` exactly once."""
    if _runs_in_chunks(head):
        return TokenScores(*head(hidden, targets=targets, scoring=scoring))
    logits = scoring.rule.apply(head(hidden).float()) / scoring.temperature
    targets = targets.to(logits.device)
    logps = -F.cross_entropy(logits, targets, reduction="none")
    logits = logits.detach()
    entropy = torch.special.entr(logits.softmax(-1)).sum(-1) if scoring.entropy else torch.zeros_like(logps)
    return TokenScores(logps, logits.mean(-1), entropy, logits.argmax(-1) == targets)
