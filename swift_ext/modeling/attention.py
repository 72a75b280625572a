"""Attention over segments, on eager, sdpa and flash-attn. Its cost is the sum of the segments' own.

Queries, keys and values are `[batch, heads, length, head size]`, and the result is `[batch, length, heads,
head size]`, as in transformers. Segments run through the batch's rows one after another.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, modeling_flash_attention_utils
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.models.llama.modeling_llama import eager_attention_forward

from swift_ext.errors import SetupError
from swift_ext.geometry.segments import Segment, ancestry, separate
from swift_ext.modeling import devices
from swift_ext.modeling.precision import computed_in

ROUTE = "swift_ext_segments"
PASSING_KEYWORDS = ("position_ids", "cache_position", "use_cache", "output_hidden_states", "return_dict")
"""transformers hands these down to attention, whose result they do not change."""


@dataclass(frozen=True)
class VarlenArguments:
    """Where each segment's queries and keys begin, for a kernel that takes all segments at once."""

    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int
    key_index: Tensor | None
    """Puts its ancestors' keys before each segment's. Such kernels align a causal mask with the last key."""

    def gather(self, states: Tensor) -> Tensor:
        return states if self.key_index is None else states.index_select(0, self.key_index)


class CuSeqLens:
    """The segments of one packed forward pass: flash-attn's `cu_seqlens`, extended to shared prefixes.

    What the kernels derive from them is computed once, for every layer.
    """

    def __init__(self, segments: Sequence[Segment], causal: bool) -> None:
        self.segments = segments
        self.causal = causal
        self._varlen: dict[torch.device, VarlenArguments] = {}

    @cached_property
    def parents(self) -> frozenset[int]:
        """The indices of the segments that others continue."""
        return frozenset(segment.parent for segment in self.segments if segment.parent is not None)

    @cached_property
    def runs(self) -> list[tuple[Segment, int, int]]:
        """Neighbours that are alike run as one batch, and a parent alone: the segment, its index, and how many."""
        runs: list[tuple[Segment, int, int]] = []
        for index, segment in enumerate(self.segments):
            if runs and runs[-1][0] == segment and self.parents.isdisjoint((index - 1, index)):
                runs[-1] = segment, runs[-1][1], runs[-1][2] + 1
            else:
                runs.append((segment, index, 1))
        return runs

    def varlen(self, device: torch.device) -> VarlenArguments:
        """The arguments of a kernel that takes all segments at once, on `device`. A model may lie on several."""
        if device not in self._varlen:
            queries = [segment.length for segment in self.segments]
            chains = [ancestry(self.segments, index) for index in range(len(queries))]
            keys = [sum(queries[index] for index in chain) for chain in chains]
            key_index = None
            if keys != queries:
                places = torch.arange(sum(queries)).split(queries)
                key_index = devices.send(torch.cat([places[index] for chain in chains for index in chain]), device)
            starts = _starts(queries, device), _starts(keys, device)
            self._varlen[device] = VarlenArguments(*starts, max(queries), max(keys), key_index)
        return self._varlen[device]


def _starts(lengths: Sequence[int], device: torch.device) -> Tensor:
    return devices.send(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)


def tower_segments(lengths: Tensor) -> CuSeqLens | Tensor:
    """What `attend` takes for a tower's segments: while compiling, their lengths as they are."""
    return lengths if torch.compiler.is_compiling() else CuSeqLens(separate(lengths.tolist()), causal=False)


def attend(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: CuSeqLens | Tensor, kernel: str, scale: float, dropout: float
) -> Tensor:
    """Attend within each segment, and from a continuation to its prefix.

    `cu_seqlens` may be a tensor of segment lengths, which keeps their values out of a compiled graph.
    """
    if isinstance(cu_seqlens, Tensor):
        if dropout:
            raise ValueError("A compiled tower cannot train with attention dropout. Set attention_dropout to 0.")
        return _attend_opaque(query, key, value, cu_seqlens, kernel, scale)
    batch, heads, length, size = query.shape
    query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    run = _by_segment
    if devices.ATTENTION_KERNEL.is_on and "flash" in kernel:
        run = _flash
    elif devices.ATTENTION_KERNEL.is_on and kernel == "sdpa" and devices.has_varlen_kernel(value):
        run = _torch_flash
    return run(query, key, value, cu_seqlens, kernel, scale, dropout).reshape(batch, length, heads, size)


def attend_rows(query: Tensor, key: Tensor, value: Tensor, kernel: str) -> Tensor:
    """Each row of the batch attends to all of itself, as tiles do."""
    scale = query.shape[-1] ** -0.5
    if "flash" in kernel:
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        return _call_flash(query, key, value, None, False, kernel, scale, 0.0)
    return _dense(query, key, value, False, kernel, scale, 0.0).transpose(1, 2)


def _by_segment(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: CuSeqLens, kernel: str, scale: float, dropout: float
) -> Tensor:
    # One split and one cat: a slice for each segment would fill a whole gradient with zeros each time.
    sizes = [segment.length * count for segment, _, count in cu_seqlens.runs]
    parts = zip(cu_seqlens.runs, query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
    parents: dict[int, tuple[Tensor, Tensor]] = {}
    outputs = []
    for (segment, index, count), *own in parts:
        q, k, v = (each.unflatten(0, (count, segment.length)).transpose(1, 2) for each in own)
        if segment.parent is not None:
            pairs = zip(parents[segment.parent], (k, v), strict=True)
            k, v = (torch.cat([parent.expand(count, -1, -1, -1), child], dim=2) for parent, child in pairs)
        if index in cu_seqlens.parents:
            parents[index] = k, v
        outputs.append(_dense(q, k, v, cu_seqlens.causal, kernel, scale, dropout).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _dense(query: Tensor, key: Tensor, value: Tensor, causal: bool, kernel: str, scale: float, drop: float) -> Tensor:
    queries, keys, groups = query.shape[2], key.shape[2], query.shape[1] // key.shape[1]
    needs_mask = kernel == "eager" or (causal and queries != keys)
    # Without flash, a GPU's fused kernel needs a key head for each query head. Its math kernel would keep every score.
    if needs_mask or query.is_cuda:
        key, value, groups = repeat_kv(key, groups), repeat_kv(value, groups), 1
    if not needs_mask:
        return F.scaled_dot_product_attention(
            query, key, value, dropout_p=drop, is_causal=causal, scale=scale, enable_gqa=groups > 1
        )
    # torch's `causal_lower_right` is slower on a CPU, and fails under autocast and under a dispatch mode.
    seen = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries) if causal else None
    if kernel != "eager":
        return F.scaled_dot_product_attention(query, key, value, attn_mask=seen, dropout_p=drop, scale=scale)
    scores = query @ key.transpose(2, 3) * scale
    if seen is not None:
        scores = scores.masked_fill(~seen, -torch.inf)
    return F.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), drop) @ value


def _flash(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: CuSeqLens, kernel: str, scale: float, dropout: float
) -> Tensor:
    varlen = cu_seqlens.varlen(query.device)
    return _call_flash(
        query[None],
        varlen.gather(key)[None],
        varlen.gather(value)[None],
        None,
        cu_seqlens.causal,
        kernel,
        scale,
        dropout,
        cu_seq_lens_q=varlen.queries,
        cu_seq_lens_k=varlen.keys,
        max_length_q=varlen.most_queries,
        max_length_k=varlen.most_keys,
    )


def _torch_flash(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: CuSeqLens, kernel: str, scale: float, dropout: float
) -> Tensor:
    """One launch of the kernel that torch ships. Its public `varlen_attn` would hand a tower's calls to cuDNN."""
    varlen, dtype = cu_seqlens.varlen(query.device), computed_in(value)
    # Autocast does not cast for this operator.
    query, key, value = (each.to(dtype).contiguous() for each in (query, key, value))
    return torch.ops.aten._flash_attention_forward(
        query,
        varlen.gather(key),
        varlen.gather(value),
        varlen.queries,
        varlen.keys,
        varlen.most_queries,
        varlen.most_keys,
        dropout,
        cu_seqlens.causal,
        False,
        scale=scale,
    )[0]


def _call_flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    kernel: str,
    scale: float,
    dropout: float,
    **varlen: Tensor | int,
) -> Tensor:
    return modeling_flash_attention_utils._flash_attention_forward(
        query,
        key,
        value,
        mask,
        query_length=query.shape[1],
        is_causal=causal,
        dropout=dropout,
        softmax_scale=scale,
        target_dtype=computed_in(value),
        attn_implementation=kernel,
        **varlen,
    )


@torch.library.custom_op("swift_ext::attend", mutates_args=())
def _attend_opaque(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, kernel: str, scale: float) -> Tensor:
    cu_seqlens = CuSeqLens(separate(lengths.tolist()), causal=False)
    return attend(query, key, value, cu_seqlens, kernel, scale, 0.0).contiguous()


@_attend_opaque.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, kernel: str, scale: float) -> Tensor:
    return query.new_empty(query.transpose(1, 2).shape)


@torch.library.custom_op("swift_ext::attend_backward", mutates_args=())
def _attend_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, kernel: str, scale: float
) -> list[Tensor]:
    cu_seqlens = CuSeqLens(separate(lengths.tolist()), causal=False)
    # An operator's body runs with autograd switched off in the dispatcher; recomputing needs it back.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        inputs = [each.detach().requires_grad_() for each in (query, key, value)]
        output = attend(inputs[0], inputs[1], inputs[2], cu_seqlens, kernel, scale, 0.0)
        return [each.contiguous() for each in torch.autograd.grad(output, inputs, gradient)]


@_attend_backward.register_fake
def _(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, kernel: str, scale: float
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (query, key, value)]


def _save_inputs(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return (*_attend_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None, None)


_attend_opaque.register_autograd(_backward, setup_context=_save_inputs)


class _Routed:
    """Stands in for the configuration of an attention module, and names our function as its kernel.

    `set_attn_implementation` would rename the kernel for the whole model, but masks, generation and ms-swift's checks
    must go on seeing the one that the user chose.
    """

    _attn_implementation = ROUTE

    def __init__(self, config: PreTrainedConfig) -> None:
        self.real = config

    def __getattr__(self, name: str) -> object:
        """Some modules read their window from the configuration as they run."""
        if name == "real" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.real, name)


def route_attention(decoder: nn.Module) -> None:
    """Let a transformers decoder take `cu_seqlens=`, and a `KeptAttention` as `keeping=`.

    Without them it attends as it always does.
    """
    for name, module in decoder.named_modules():
        if name.endswith("self_attn"):
            module.config = _Routed(module.config)


def _decoder_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    scaling: float,
    dropout: float = 0.0,
    cu_seqlens: CuSeqLens | None = None,
    keeping: AbstractContextManager | None = None,
    **others: object,
) -> tuple[Tensor, Tensor | None]:
    kernel = cast(_Routed, module.config).real._attn_implementation
    _refuse_unread(module, others, has_mask=cu_seqlens is None and "flash" not in kernel)
    # A kernel that is not run again would not draw dropout's random numbers again.
    with keeping if keeping and not dropout else nullcontext():
        if cu_seqlens is not None:
            return attend(query, key, value, cu_seqlens, kernel, scaling, dropout), None
        if "flash" in kernel:
            query, key, value = (each.transpose(1, 2) for each in (query, key, value))
            return _call_flash(query, key, value, mask, True, kernel, scaling, dropout), None
        plain = eager_attention_forward if kernel == "eager" else sdpa_attention_forward
        return plain(module, query, key, value, mask, scaling=scaling, dropout=dropout)


def _refuse_unread(module: nn.Module, keywords: dict[str, object], has_mask: bool) -> None:
    """Stop at a keyword that would change attention's result, such as `softcap`, and that we do not apply."""
    # transformers writes a window into the mask, and its own kernels return the weights.
    honoured = (*PASSING_KEYWORDS, "sliding_window", "output_attentions") if has_mask else PASSING_KEYWORDS
    for name, value in keywords.items():
        is_off = value is None or (name == "output_attentions" and not value)
        if name not in honoured and not is_off:
            raise SetupError(
                f"{type(module).__name__} asks for attention with `{name}`, which swift_ext's attention does not "
                "apply. Remove that setting, or use ms-swift's own model type for this checkpoint."
            )


AttentionInterface.register(ROUTE, _decoder_attention)
