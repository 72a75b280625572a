"""What a mixture of experts adds to a decoder: its routers' loss, and sizes of which a token uses only a part."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import load_balancing_loss_func

from swift_ext.geometry.segments import ancestry
from swift_ext.modeling.inputs import BatchLayout


def has_experts(config: PreTrainedConfig) -> bool:
    """Whether a decoder's configuration is that of a mixture of experts."""
    return bool(getattr(config, "num_experts", 0))


def inner_size(config: PreTrainedConfig) -> int:
    """The width of the MLPs that one token passes through in a layer, summed."""
    if not has_experts(config):
        return int(config.intermediate_size)
    shared = getattr(config, "shared_expert_intermediate_size", 0)
    return int(config.num_experts_per_tok * config.moe_intermediate_size + shared)


@contextmanager
def recording_routers(decoder: nn.Module) -> Iterator[list[Tensor]]:
    """Collects each router's logits, `[slots, experts]`. Under reentrant checkpointing they would have no gradient."""
    logits: list[Tensor] = []
    with ExitStack() as stack:
        for name, module in decoder.named_modules():
            if name.endswith(".mlp.gate"):
                stack.enter_context(module.register_forward_hook(lambda _, __, output: logits.append(output[0])))
        yield logits


def router_loss(logits: list[Tensor], layout: BatchLayout, config: PreTrainedConfig) -> Tensor:
    """transformers' load-balancing loss. Padding does not count, and a shared prefix counts once for each row."""
    rows = [0] * len(layout.segments)
    for last in layout.last_segments:
        for segment in ancestry(layout.segments, last):
            rows[segment] += 1
    lengths = torch.tensor([segment.length for segment in layout.segments])
    counts = torch.tensor(rows).repeat_interleave(lengths)
    return load_balancing_loss_func(tuple(logits), config.num_experts, config.num_experts_per_tok, counts)
