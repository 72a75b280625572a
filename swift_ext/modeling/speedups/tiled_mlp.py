"""Runs a checkpointed layer's MLP on a few tokens at a time, so that its wide tensors are never whole.

DDP and ZeRO take one gradient for each weight. So only the first tile is part of the layer's graph. The others are
computed one by one in the backward pass, and their sum joins the first tile's gradient as that arrives.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states
from transformers.modeling_layers import GradientCheckpointingLayer

from swift_ext.modeling import zero3
from swift_ext.modeling.speedups.selective_recompute import is_recomputing


@dataclass(frozen=True)
class TiledMlp:
    """The norm and the MLP of a layer whose output nothing reads when it is recomputed.

    `unsent` holds the sums that wait for their weights' gradients. Close it to drop those of a pass that has failed.
    """

    modules: nn.Sequential
    tiles: int
    unsent: ExitStack

    @classmethod
    def within(
        cls, call: Callable[..., Tensor], layer: GradientCheckpointingLayer, tiles: int, unsent: ExitStack
    ) -> Callable[..., Tensor]:
        """The layer's `call`, with its MLP in that many tiles."""
        tiled = cls(nn.Sequential(layer.post_attention_layernorm, layer.mlp), tiles, unsent)

        def run(*arguments: object) -> Tensor:
            # An attribute of the layer's own hides its module of that name.
            vars(layer).update(post_attention_layernorm=nn.Identity(), mlp=tiled)
            try:
                return call(*arguments)
            finally:
                del vars(layer)["post_attention_layernorm"], vars(layer)["mlp"]

        return run

    def __call__(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, -2)
        # A view would keep all tokens alive.
        first = self.modules(tokens.tensor_split(self.tiles)[0].clone())
        return _OtherTiles.apply(tokens, first, self).unflatten(0, hidden.shape[:-1])

    def add_later(self, weight: Tensor, total: Tensor) -> None:
        """Add `total` to the next gradient that arrives at `weight`."""

        def add(gradient: Tensor) -> Tensor:
            hook.remove()
            return (gradient + waiting.pop()).to(gradient.dtype)

        waiting, hook = [total], weight.register_hook(add)
        self.unsent.enter_context(hook)


class _OtherTiles(torch.autograd.Function):
    """The whole output, given that of the first tile. Autograd therefore reaches the first tile after the others."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, first: Tensor, mlp: TiledMlp) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.mlp, ctx.conditions = mlp, _Conditions(tokens)
        if is_recomputing():
            return first.new_zeros(()).expand(tokens.shape)
        output = first.new_empty(tokens.shape)
        places = output.tensor_split(mlp.tiles)
        places[0].copy_(first)
        for place, tile in zip(places[1:], tokens.detach().tensor_split(mlp.tiles)[1:], strict=True):
            place.copy_(mlp.modules(tile))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        mlp, (tokens,) = ctx.mlp, ctx.saved_tensors
        weights = [each for each in mlp.modules.parameters() if each.requires_grad]
        to_tokens = torch.zeros_like(tokens)
        totals: dict[Tensor, Tensor] = {}
        first, *others = zip(*(each.tensor_split(mlp.tiles) for each in (gradient, tokens, to_tokens)), strict=True)
        with ctx.conditions.again(), zero3.keeping_counts(mlp.modules):
            for to_output, tile, to_tile in others:
                tile = tile.detach().requires_grad_()
                with torch.enable_grad(), ctx.conditions.autocast():
                    # torch's profilers cannot watch a module whose input is a leaf.
                    output = mlp.modules(tile[:])
                own, *to_weights = torch.autograd.grad(output, [tile, *weights], to_output)
                to_tile.copy_(own)
                for weight, part in zip(weights, to_weights, strict=True):
                    totals[weight] = totals[weight].add_(part) if weight in totals else part.float()
        for weight, total in totals.items():
            mlp.add_later(weight, total)
        return to_tokens, first[0], None


class _Conditions:
    """The random state and the autocast that the tiles first ran under."""

    def __init__(self, tokens: Tensor) -> None:
        self.kind = tokens.device.type
        self.host_state, self.device_states = torch.get_rng_state(), get_device_states(tokens)
        self.dtype, self.casts = torch.get_autocast_dtype(self.kind), torch.is_autocast_enabled(self.kind)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.kind, self.dtype, self.casts)

    @contextmanager
    def again(self) -> Iterator[None]:
        with torch.random.fork_rng(self.device_states[0], device_type=self.kind):
            torch.set_rng_state(self.host_state)
            set_device_states(*self.device_states, device_type=self.kind)
            yield
