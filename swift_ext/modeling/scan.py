"""The recurrence of linear attention (the gated delta rule) over segments, on flash-linear-attention or plain torch.

Its inputs are the query, key, value, decay and beta, each `[tokens, heads, ...]`. A segment starts from nothing, and a
continuation from the state in which its parent ended.
"""

from __future__ import annotations

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, wraps
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

from swift_ext.geometry.segments import ancestry, scan_chunks
from swift_ext.modeling import devices
from swift_ext.modeling.attention import CuSeqLens

Scan = Callable[..., tuple[Tensor, Tensor | None]]
FLA_FUNCTIONS = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)
"""The functions that transformers hands to flash-linear-attention whenever it can import that, whatever the device."""

_routed: set[str] = set()


def route_scans(model: nn.Module) -> None:
    """Let transformers' own code for `model` use flash-linear-attention only where that runs."""
    for name in {type(module).__module__ for module in model.modules()}:
        _route(name)


def _route(module_name: str) -> None:
    if module_name in _routed or not module_name.startswith("transformers."):
        return
    _routed.add(module_name)
    names = vars(sys.modules[module_name])
    for name in FLA_FUNCTIONS:
        if name in names:
            names[name] = _where_it_runs(names[name])


def _where_it_runs(chosen: Scan) -> Scan:
    plain = _plain(chosen)

    @wraps(plain)
    def run(query: Tensor, *arguments: object, **keywords: object) -> tuple[Tensor, Tensor | None]:
        is_another_vendors = query.device.type not in ("cpu", "meta", "mps", "cuda")
        function = chosen if is_another_vendors or _takes_kernel(query.device) else plain
        return function(query, *arguments, **keywords)

    return run


def _plain(function: Scan) -> Scan:
    """transformers' reference code within its wrappers. With the `kernels` package, the outermost is a module."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def _takes_kernel(device: torch.device) -> bool:
    return devices.SCAN_KERNEL.is_on and devices.scan_kernel(device) is not None


plain_scan = _plain(modeling_qwen3_5.torch_chunk_gated_delta_rule)
_route(modeling_qwen3_5.__name__)
_route(modeling_qwen3_5_moe.__name__)


@dataclass(frozen=True)
class _Call:
    """Segments of one depth that run together: end to end on the kernel, and otherwise as the rows of a batch."""

    shape: tuple[int, int]
    parents: Tensor | None
    """The place of each segment's parent among the states that earlier calls have kept."""
    keeps_states: bool
    borders: dict[str, Tensor]
    """The kernel's arguments that say where each segment begins."""


@dataclass(frozen=True)
class _Schedule:
    calls: list[_Call]
    gather: Tensor
    """The tokens of all calls, one after another. For padding it points one past the end."""
    scatter: Tensor
    """Each token's place in that order."""


def scan(inputs: Sequence[Tensor], cu_seqlens: CuSeqLens) -> Tensor:
    """What each token reads from the state, `[tokens, heads, value size]`.

    The kernel takes one call for each depth of the prefix trees. Plain torch takes one for each depth and number of
    chunks, so no segment is padded beyond its own last chunk. Padding has no decay or beta, so it changes no state.
    """
    device = inputs[0].device
    kernel = devices.scan_kernel(device) if _takes_kernel(device) else None
    schedule = _schedule(cu_seqlens, kernel is not None, device)
    sizes = [call.shape[0] * call.shape[1] for call in schedule.calls]
    parts = []
    for each in inputs:
        padded = each if kernel else F.pad(each, (0, 0) * (each.ndim - 1) + (0, 1))
        parts.append(padded.index_select(0, schedule.gather).split(sizes))
    states: list[Tensor] = []
    outputs = []
    for call, *own in zip(schedule.calls, *parts, strict=True):
        query, key, value, decay, beta = (each.unflatten(0, call.shape) for each in own)
        output, last = (kernel or plain_scan)(
            query,
            key,
            value,
            g=decay,
            beta=beta,
            initial_state=None if call.parents is None else torch.cat(states).index_select(0, call.parents),
            output_final_state=call.keeps_states,
            use_qk_l2norm_in_kernel=True,
            **call.borders,
        )
        if last is not None:
            states.append(last)
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs).index_select(0, schedule.scatter)


@lru_cache(maxsize=1)
def _schedule(cu_seqlens: CuSeqLens, end_to_end: bool, device: torch.device) -> _Schedule:
    """The calls of one pack, which are the same for every layer."""
    segments = cu_seqlens.segments
    lengths = [segment.length for segment in segments]
    total = sum(lengths)
    tokens = torch.arange(total).split(lengths)
    groups: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, length in enumerate(lengths):
        groups[len(ancestry(segments, index)), 0 if end_to_end else scan_chunks(length)].append(index)

    calls, order = [], []
    state_of: dict[int | None, int] = {}
    for (depth, _), members in sorted(groups.items()):
        own, borders = [tokens[index] for index in members], {}
        if end_to_end:
            slots = torch.cat(own)[None]
            starts = torch.tensor([0, *accumulate(map(len, own))])
            borders = {"cu_seqlens": devices.send(starts, device), "cu_seqlens_cpu": starts}
        else:
            slots = nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=total)
        parents = None
        if depth > 1:
            parents = devices.send(torch.tensor([state_of[segments[index].parent] for index in members]), device)
        keeps_states = not cu_seqlens.parents.isdisjoint(members)
        for index in members if keeps_states else ():
            state_of[index] = len(state_of)
        calls.append(_Call((slots.shape[0], slots.shape[1]), parents, keeps_states, borders))
        order.append(slots.flatten())
    gather = torch.cat(order)
    return _Schedule(calls, devices.send(gather, device), devices.send(gather.argsort()[:total], device))
