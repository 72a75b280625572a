"""Savings in each decoder layer of a training step. Gradients and module calls stay as they are.

- peft scales an adapter's wide output and then adds it. Here the narrow middle is scaled, and the second
  product adds itself, which spares three passes over the layer's widest tensors.
- Checkpointing runs a layer again to get its inner activations. The last product, `down_proj`, yields only the
  layer's output, which nothing reads the second time. The other products can be kept from the first time.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLDecoderLayer
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextDecoderLayer

from swift_ext.modeling.precision import computed_in

TESTED_LAYERS = (
    LlamaDecoderLayer,
    Qwen3DecoderLayer,
    Qwen2_5_VLDecoderLayer,
    Qwen3VLTextDecoderLayer,
    Qwen3_5DecoderLayer,
)
"""Other classes are left alone. One that normalises `down_proj`'s output, as Gemma's do, would get wrong gradients."""

_kept: ContextVar[dict[nn.Module, Tensor] | None] = ContextVar("kept", default=None)
"""The products of the checkpointed call that is running, if it keeps them."""


def speed_up_layers(decoder: PreTrainedModel) -> None:
    """For full tuning and plain LoRA. Anything that reads `down_proj`'s output, such as DoRA, is left alone."""
    for layer in decoder.layers:
        if type(layer) not in TESTED_LAYERS:
            continue
        for module in layer.modules():
            if _is_plain_lora(module):
                module.forward = partial(_lora, module)
                for second in module.lora_B.values():
                    second.forward = partial(_onto, second)
        for linear in keepable_products(layer):
            linear.forward = partial(_kept_product, linear)  # type: ignore[method-assign]
        down = layer.mlp.down_proj
        down = down.base_layer if type(down) is lora.Linear and not down.lora_variant else down
        if _is_stock(down, nn.Linear) and down.bias is None:
            down.forward = partial(_last_product, down, layer)


def keepable_products(layer: nn.Module) -> list[nn.Linear]:
    """The linear modules whose outputs `keeping_products` keeps, once `speed_up_layers` has run."""
    return [
        module
        for name, module in layer.named_modules()
        if not any(part in name for part in ("lora_", "down_proj"))
        and (_is_stock(module, nn.Linear) or getattr(module.forward, "func", None) is _kept_product)
    ]


def keeping_products(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A layer's `call` for one checkpoint. Its second run takes the products' outputs from its first."""
    kept: dict[nn.Module, Tensor] = {}

    def run(*arguments: object) -> Tensor:
        token = _kept.set(kept)
        try:
            return call(*arguments)
        finally:
            _kept.reset(token)

    return run


def _is_stock(module: nn.Module, kind: type) -> bool:
    """A module spread over devices has a `forward` of its own, which moves its inputs."""
    return type(module) is kind and "forward" not in vars(module)


def _is_plain_lora(module: lora.Linear) -> bool:
    return (
        _is_stock(module, lora.Linear)
        and not module.lora_variant
        and all(_is_stock(second, nn.Linear) and second.bias is None for second in module.lora_B.values())
    )


def _lora(module: lora.Linear, x: Tensor, **keywords: object) -> Tensor:
    name, *others = module.active_adapters or [None]
    if keywords or others or name not in module.lora_A or module.disable_adapters or module.merged:
        return lora.Linear.forward(module, x, **keywords)
    result, first = module.base_layer(x), module.lora_A[name]
    middle = first(module.lora_dropout[name](x.to(computed_in(first.weight)))) * module.scaling[name]
    return module.lora_B[name](middle, onto=result)


def _onto(module: nn.Linear, x: Tensor, onto: Tensor | None = None) -> Tensor:
    if onto is None:
        return F.linear(x, module.weight)
    if onto.dtype != computed_in(module.weight):
        return (onto + F.linear(x, module.weight)).to(onto.dtype)
    return torch.addmm(onto.flatten(0, -2), x.flatten(0, -2), module.weight.T).view(onto.shape)


def _recomputing() -> bool:
    return torch._C._current_graph_task_id() != -1


def _kept_product(module: nn.Linear, x: Tensor) -> Tensor:
    kept = _kept.get()
    if kept is None:
        return F.linear(x, module.weight, module.bias)
    if _recomputing():
        return _product(module, x, kept.pop(module, None))
    output = _product(module, x, None)
    kept[module] = output.detach()
    return output


def _last_product(module: nn.Linear, layer: GradientCheckpointingLayer, x: Tensor) -> Tensor:
    if not (layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()):
        return F.linear(x, module.weight)
    shape = *x.shape[:-1], module.out_features
    return _product(module, x, x.new_zeros(shape, dtype=computed_in(module.weight)) if _recomputing() else None)


def _product(module: nn.Linear, x: Tensor, known: Tensor | None) -> Tensor:
    dtype = computed_in(module.weight)
    bias = None if module.bias is None else module.bias.to(dtype)
    return _Product.apply(x.to(dtype), module.weight.to(dtype), bias, [known])


class _Product(torch.autograd.Function):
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
