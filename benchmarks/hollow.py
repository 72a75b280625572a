"""Runs a training step at real sizes with no GPU, on *hollow* tensors: they have a shape and an address but no values.

Whatever is computed from a hollow tensor is hollow too, and its pages are never touched. Autocast, autograd and the
integer work on the host are real, so the bytes that are alive, and the operators that would launch, can be counted.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from swift_ext.geometry.segments import SCAN_CHUNK, scan_chunks
from swift_ext.modeling import devices, loss
from swift_ext.modeling.speedups import saved_activations
from swift_ext.modeling.speedups.allocator import return_freed_memory

aten = torch.ops.aten
LEAST_HOLLOW = 2**18
"""A float tensor of this many values is hollow even if it is made from nothing, or from real pixels."""
SCAN_LAUNCHES = (7, 10)
"""The Triton kernels in the forward and the backward pass of flash-linear-attention's gated delta rule."""


class Hollow(TorchDispatchMode):
    """Counts the bytes of the tensors that are made within it, and the operators that write a hollow one."""

    def __init__(self) -> None:
        super().__init__()
        self.used = self.peak = self.launches = self.offloaded = 0
        self._is_hollow: dict[int, bool] = {}
        self._layouts: dict[object, tuple] = {}

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """A hollow tensor. Call it within the mode."""
        tensor = torch.empty(shape, dtype=dtype)
        self._is_hollow[tensor.untyped_storage()._cdata] = True
        return tensor

    @contextmanager
    def offloading(self) -> Iterator[None]:
        """Stands in for `save_on_cpu`: what autograd saves leaves the card, and comes back as a new tensor."""

        def pack(tensor: Tensor) -> tuple:
            self.offloaded += tensor.nbytes
            return tensor.shape, tensor.dtype

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: self.empty(*kept[0], dtype=kept[1])):
            yield

    def fill(self, model: nn.Module) -> None:
        """Give a model on the meta device hollow weights and buffers."""
        made: dict[Tensor, nn.Parameter] = {}
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight not in made:
                    made[weight] = nn.Parameter(self.empty(*weight.shape, dtype=weight.dtype), weight.requires_grad)
                setattr(module, name, made[weight])
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, self.empty(*buffer.shape, dtype=buffer.dtype))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.is_view or function in (aten._unsafe_view.default, aten._local_scalar_dense.default):
            return function(*args, **kwargs)
        if function.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            args = (args[0], _without_masks(args[1]), *args[2:])
        leaves, structure = tree_flatten((args, kwargs))
        inputs = [each for each in leaves if isinstance(each, Tensor)]
        hollow = any(self._is_hollow.get(each.untyped_storage()._cdata) for each in inputs)
        if hollow and function._schema.is_mutable:
            self.launches += 1
            self._is_hollow[args[0].untyped_storage()._cdata] = True
            return args[0]
        if hollow or function.overloadpacket in (aten.empty, aten.zeros, aten.full, aten._to_copy):
            layouts, shape_of_result = self._result_of(function, leaves, structure)
            hollow = hollow or any(
                dtype.is_floating_point and size.numel() >= LEAST_HOLLOW for size, _, dtype in layouts
            )
        if hollow:
            parts = [each and torch.empty_strided(each[0], each[1], dtype=each[2]) for each in layouts]
            result = tree_unflatten(parts, shape_of_result)
            self.launches += "empty" not in function.__name__
        else:
            result = function(*args, **kwargs)
        for each in tree_leaves(result):
            if isinstance(each, Tensor):
                self._count(each, hollow)
        if function is aten._flash_attention_backward.default:
            # It takes the gradients of the keys and the values for each query head, and then sums them.
            self.touch(2 * len(args[2]) * args[1][0].nbytes)
        return result

    def touch(self, temporary_bytes: int) -> None:
        """Count what a kernel allocates and frees again."""
        self.peak = max(self.peak, self.used + temporary_bytes)

    def _result_of(self, function, leaves, structure) -> tuple:
        """The size, strides and dtype of each output. Layers repeat, and the meta device is slow."""
        key = (
            function,
            structure,
            *(_layout(each) if isinstance(each, Tensor) else (each, type(each)) for each in leaves),
        )
        if key not in self._layouts:
            args, kwargs = tree_map_only(Tensor, _on_meta, tree_unflatten(leaves, structure))
            if any(each.name == "device" for each in function._schema.arguments):
                kwargs = {**kwargs, "device": "meta"}
            outputs, shape_of_result = tree_flatten(function(*args, **kwargs))
            self._layouts[key] = [None if each is None else _layout(each) for each in outputs], shape_of_result
        return self._layouts[key]

    def _count(self, tensor: Tensor, hollow: bool) -> None:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._is_hollow:
            self._is_hollow[storage._cdata] = hollow
            self.used += storage.nbytes()
            self.touch(0)
            weakref.finalize(storage, self._release, storage._cdata, storage.nbytes())

    def _release(self, key: int, size: int) -> None:
        del self._is_hollow[key]
        self.used -= size


def _layout(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.stride(), tensor.dtype


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _without_masks(indices: list[Tensor | None]) -> list[Tensor | None]:
    """The meta device cannot tell the shape that a boolean index gives."""
    plain: list[Tensor | None] = []
    for index in indices:
        plain += index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index]
    return plain


class _ScanKernel(torch.autograd.Function):
    """Stands in for flash-linear-attention: it saves, allocates and launches as its source does."""

    @staticmethod
    def forward(ctx, query, key, value, decay, beta, start, borders, keeps_states, mode):
        ctx.mode, state = mode, (*key.shape[2:], value.shape[3])
        chunks = sum(map(scan_chunks, borders.diff().tolist()))
        ctx.states_bytes = chunks * torch.Size(state).numel() * value.itemsize
        triangles = value.new_empty(*beta.shape, SCAN_CHUNK)
        ctx.save_for_backward(torch.empty_like(query), torch.empty_like(key), value, decay, beta, start, triangles)
        output = torch.empty_like(value)
        mode.touch(ctx.states_bytes + 3 * value.nbytes)
        mode.launches += SCAN_LAUNCHES[0]
        return output, decay.new_empty(len(borders) - 1, *state) if keeps_states else None

    @staticmethod
    def backward(ctx, to_output, _):
        gradients = [None if each is None else torch.empty_like(each) for each in ctx.saved_tensors[:6]]
        ctx.mode.touch(2 * ctx.states_bytes + 6 * to_output.nbytes)
        ctx.mode.launches += SCAN_LAUNCHES[1]
        return *gradients, None, None, None


class _FourBitProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shape):
        ctx.shape = shape
        return x @ x.new_empty(shape).T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ gradient.new_empty(ctx.shape), None


class FourBitLinear(nn.Linear):
    """Stands in for bitsandbytes' layer, which unpacks its weights anew in each pass."""

    @classmethod
    def replace(cls, linear: nn.Linear) -> None:
        linear.__class__ = cls
        packed = linear.weight.numel() // 2 + linear.weight.numel() // 64
        linear.weight = nn.Parameter(torch.empty(packed, dtype=torch.uint8, device="meta"), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return _FourBitProduct.apply(x, (self.out_features, self.in_features))


@contextmanager
def as_on_a_card(capacity: int, flash: bool = True, scan_kernel: bool = True) -> Iterator[Hollow]:
    """Within the block, our code takes a GPU's paths and reads the memory of a card with `capacity` bytes."""
    mode = Hollow()

    def scan(query, key, value, g, beta, initial_state, output_final_state, cu_seqlens_cpu, **_):
        return _ScanKernel.apply(query, key, value, g, beta, initial_state, cu_seqlens_cpu, output_final_state, mode)

    answers = {
        "has_varlen_kernel": lambda _: flash,
        "scan_kernel": lambda _: scan if scan_kernel else None,
        "used_memory": lambda _: mode.used,
        "free_memory": lambda *_: capacity - mode.used,
    }
    return_freed_memory()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(devices, **answers))
        stack.enter_context(mock.patch.object(saved_activations, "save_on_cpu", mode.offloading))
        stack.enter_context(mock.patch.dict(loss.CHUNK_LOGITS, cpu=loss.CHUNK_LOGITS["accelerator"]))
        yield stack.enter_context(mode)
