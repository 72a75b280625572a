"""Keeps what an attention kernel returns, so that a checkpointed layer need not run the kernel again."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from swift_ext.modeling.speedups.selective_recompute import is_recomputing

EFFICIENT = "aten::_scaled_dot_product_efficient_attention"
KERNELS = (
    EFFICIENT,
    "aten::_flash_attention_forward",
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "flash_attn::_flash_attn_forward",
    "flash_attn::_flash_attn_varlen_forward",
)
"""Each returns the output and the logarithms of the softmax's sums, which is what its backward pass needs."""


class KeptAttention(TorchDispatchMode):
    """For one checkpoint. It sits below autograd, which records a kernel whether it has run or not."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[str, deque[object]] = defaultdict(deque)

    def __torch_dispatch__(
        self,
        function: torch._ops.OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        name, kwargs = function.name(), kwargs or {}
        if name not in KERNELS:
            return function(*args, **kwargs)
        if is_recomputing():
            return self._results[name].popleft() if self._results[name] else function(*args, **kwargs)
        if name == EFFICIENT:
            # A reentrant checkpoint's first run has no gradients, and this kernel would then leave the sums out.
            args = (*args[:4], True, *args[5:])
        result = function(*args, **kwargs)
        self._results[name].append(tree_map_only(Tensor, Tensor.detach, result))
        return result
