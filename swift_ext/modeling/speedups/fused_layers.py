"""A decoder's norms, SwiGLU and rotary embedding, each compiled into one kernel for training.

Written as single operators, they pass over their tensors several times and keep most of what lies between. Each is
compiled for any length, and for one model only: no class or function of transformers is replaced.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from types import FunctionType

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from swift_ext.modeling.speedups.speedup import LayerSpeedup

ROTATION = "apply_rotary_pos_emb"
"""The function of its module through which each attention class rotates queries and keys."""
LEAST_ELEMENTS = {"cuda": 5e11, "cpu": 1e10}
"""A job's tokens times its layers' MLP widths, from which fusing saves more than the minute that compiling takes."""


def pays(tokens: float, layers: int, inner: int, device_type: str) -> bool:
    """Whether a job in which each process computes that many `tokens` is long enough for fusing."""
    return tokens * layers * inner >= LEAST_ELEMENTS.get(device_type, torch.inf)


class FusedLayers(LayerSpeedup):
    """Fuses the norms, SwiGLU and rotations of each decoder layer."""

    name = "Fusing layers"

    def obstacle(self) -> str:
        if obstacle := super().obstacle():
            return obstacle
        if any(hasattr(layer, "_hf_hook") for layer in self.decoder.layers):
            return "the model is spread over devices"
        trial = torch.ones(2, 3, device=self.decoder.norm.weight.device, requires_grad=True)
        try:
            with torch.enable_grad():
                _compiled(_swiglu)(trial, trial + 1).sum().backward()
        except (RuntimeError, OSError) as error:
            cause = str(error).strip().partition("\n")[0][:200]
            return f"torch.compile does not work here ({cause}). Install a C++ compiler"
        return ""

    def _apply(self) -> None:
        for layer in self.decoder.layers:
            for name, module in layer.named_modules():
                if name.endswith(("layernorm", "q_norm", "k_norm")) and type(module).__name__.endswith("RMSNorm"):
                    self._while_training(module, _fused_norm)
            if self.decoder.config.hidden_act == "silu":
                self._while_training(layer.mlp, _fused_mlp)
            if hasattr(layer, "self_attn"):
                self._while_training(layer.self_attn, _with_fused_rotation(type(layer.self_attn).forward))

    def exercise(self, hidden: Tensor) -> Tensor:
        model_norm = self.decoder.norm
        norm = type(model_norm)(hidden.shape[1]).to(hidden).requires_grad_(model_norm.weight.requires_grad)
        if not self.is_on:
            return _swiglu(norm(hidden), hidden + 1)
        return _compiled(_swiglu)(_fused_norm(norm, hidden), hidden + 1)

    def _while_training(self, module: nn.Module, fused: Callable[..., object]) -> None:
        self._set(module, "forward", partial(_choose, module, fused))


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=True)


def _choose(module: nn.Module, fused: Callable[..., object], *arguments: object, **keywords: object) -> object:
    """Evaluation and generation take the plain path, as a server does."""
    return (fused if module.training else type(module).forward)(module, *arguments, **keywords)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * F.rms_norm(x.float(), weight.shape, eps=eps).to(x.dtype)


def _norm_around_one(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (F.rms_norm(x.float(), weight.shape, eps=eps) * (1 + weight.float())).to(x.dtype)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _fused_norm(module: nn.Module, x: Tensor) -> Tensor:
    norm, eps = (_norm_around_one, module.eps) if type(module) is Qwen3_5RMSNorm else (_norm, module.variance_epsilon)
    return _compiled(norm)(x.flatten(0, -2), module.weight, eps).view(x.shape)


def _fused_mlp(module: LlamaMLP, x: Tensor) -> Tensor:
    gate, up = (project(x).flatten(0, -2) for project in (module.gate_proj, module.up_proj))
    return module.down_proj(_compiled(_swiglu)(gate, up).unflatten(0, x.shape[:-1]))


@cache
def _with_fused_rotation(forward: FunctionType) -> FunctionType:
    """An attention class's own `forward`, in which the name of the rotation means its compiled form."""
    names = {**forward.__globals__, ROTATION: _compiled(forward.__globals__[ROTATION])}
    return FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
