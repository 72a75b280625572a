"""Spares matrix multiplications when a checkpointed layer runs for the second time. Its module calls stay as they are.

The last one, `down_proj`, yields only the layer's output, which nothing reads the second time. The outputs of the
others can be saved from the first time.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from peft.tuners import lora
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from swift_ext.modeling.precision import computed_in
from swift_ext.modeling.speedups.speedup import LayerSpeedup, is_stock

_saved: ContextVar[dict[nn.Module, Tensor] | None] = ContextVar("saved", default=None)
"""The linear modules' outputs in the checkpointed call that is running, if it saves them."""


class SelectiveRecompute(LayerSpeedup):
    """For full tuning and plain LoRA. Anything that reads `down_proj`'s output, such as DoRA, is left alone."""

    name = "Selective recomputation"

    def _apply(self) -> None:
        for layer in self.decoder.layers:
            for linear in saveable_linears(layer):
                self._set(linear, "forward", partial(_saveable_matmul, linear))
            down = layer.mlp.down_proj
            if type(down) is lora.Linear and not down.lora_variant:
                down = down.base_layer
            if is_stock(down, nn.Linear) and down.bias is None:
                self._set(down, "forward", partial(_last_matmul, down, layer))

    def exercise(self, hidden: Tensor) -> Tensor:
        linear = nn.Linear(hidden.shape[1], 64).to(hidden)
        if not self.is_on:
            return F.silu(linear(hidden))
        call = saving_matmuls(lambda x: F.silu(_saveable_matmul(linear, x)))
        return torch.utils.checkpoint.checkpoint(call, hidden, use_reentrant=True)


def saveable_linears(layer: nn.Module) -> list[nn.Linear]:
    """The modules whose outputs `saving_matmuls` saves while `SelectiveRecompute` is on."""
    linears = []
    for name, module in layer.named_modules():
        if "lora_" in name or "down_proj" in name:
            continue
        if is_stock(module, nn.Linear) or getattr(module.forward, "func", None) is _saveable_matmul:
            linears.append(module)
    return linears


def saving_matmuls(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A layer's `call` for one checkpoint. Its second run takes the linear modules' outputs from its first."""
    saved: dict[nn.Module, Tensor] = {}

    def run(*arguments: object) -> Tensor:
        token = _saved.set(saved)
        try:
            return call(*arguments)
        finally:
            _saved.reset(token)

    return run


def is_recomputing() -> bool:
    """Whether this code runs within a backward pass."""
    return torch._C._current_graph_task_id() != -1


def _saveable_matmul(module: nn.Linear, x: Tensor) -> Tensor:
    saved = _saved.get()
    if saved is None:
        return F.linear(x, module.weight, module.bias)
    if is_recomputing():
        return _matmul(module, x, saved.pop(module, None))
    output = _matmul(module, x, None)
    saved[module] = output.detach()
    return output


def _last_matmul(module: nn.Linear, layer: GradientCheckpointingLayer, x: Tensor) -> Tensor:
    if not (layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()):
        return F.linear(x, module.weight)
    if not is_recomputing():
        return _matmul(module, x, None)
    unread = x.new_zeros((*x.shape[:-1], module.out_features), dtype=computed_in(module.weight))
    return _matmul(module, x, unread)


def _matmul(module: nn.Linear, x: Tensor, known: Tensor | None) -> Tensor:
    dtype = computed_in(module.weight)
    bias = None if module.bias is None else module.bias.to(dtype)
    return _Matmul.apply(x.to(dtype), module.weight.to(dtype), bias, [known])


class _Matmul(torch.autograd.Function):
    """A linear layer that can be told its value. It saves the same tensors either way, as checkpoints require.

    The value comes in a list, so that autograd does not take it for an input.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, known: list[Tensor | None]) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return F.linear(x, weight, bias) if known[0] is None else known[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        to_x = gradient @ weight if ctx.needs_input_grad[0] else None
        to_weight = None if x is None else rows.T @ x.flatten(0, -2)
        return to_x, to_weight, rows.sum(0) if ctx.needs_input_grad[2] else None, None
