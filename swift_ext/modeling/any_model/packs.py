"""Keeps the rows of a pack apart in a decoder that knows nothing of packs.

Attention is told the model's own rule for who sees whom, and applies it to each segment. Any other module that mixes
tokens, such as a convolution or a recurrence, gets whole rows side by side.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function
from transformers.modeling_layers import GradientCheckpointingLayer

from swift_ext.geometry.segments import ancestry, prefix_tree
from swift_ext.modeling.attention import CuSeqLens, attend
from swift_ext.modeling.transformers_models import mix_in
from swift_ext.swapping import swapped

ROUTE = "swift_ext_any_model"
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""transformers' mask function: whether a query sees a key, from the batch, the head and their two indices."""

_current: ContextVar[Pack | None] = ContextVar("swift_ext_pack", default=None)


class Pack:
    """The rows of one forward pass. Each leaves out the first `shared` tokens, which the row before has too."""

    def __init__(self, lengths: Sequence[int], shared: Sequence[int], configs: Sequence[PreTrainedConfig]) -> None:
        """`configs` are those from which the decoder's modules read the name of their kernel."""
        self.segments, self.last_segments = prefix_tree(lengths, shared)
        self.starts = [0, *accumulate(segment.length for segment in self.segments)]
        self.cu_seqlens = CuSeqLens(self.segments, causal=True)
        self.configs, self.kernel = configs, str(configs[0]._attn_implementation)
        self.rules: list[Rule] = []
        self._masks: dict[tuple[int, int, torch.device], Tensor] = {}

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Within the block, the decoder computes this pack."""
        with ExitStack() as stack:
            stack.callback(_current.reset, _current.set(self))
            for config in self.configs:
                stack.enter_context(swapped(config, "_attn_implementation_internal", ROUTE))
            yield

    def _slots(self, segment: int, device: torch.device | None = None) -> Tensor:
        return torch.arange(self.starts[segment], self.starts[segment + 1], device=device)

    def mask(self, rule: int, segment: int, device: torch.device) -> Tensor:
        """`[1, 1, queries, keys]`: which of its ancestors' keys and its own a segment sees."""
        if (rule, segment, device) not in self._masks:
            first = torch.zeros((), dtype=torch.long, device=device)
            blocks, tokens_before = [], 0
            for other in reversed(ancestry(self.segments, segment)):
                keys = self._slots(other, device)
                if other != segment:
                    tokens_before += len(keys)
                # The queries get the indices that they would have if their row lay in one piece from `other` on.
                queries = self._slots(segment, device) - self.starts[segment] + self.starts[other] + tokens_before
                seen = self.rules[rule](first, first, queries[:, None], keys[None])
                blocks.append(seen.expand(len(queries), len(keys)))
            self._masks[rule, segment, device] = torch.cat(blocks[::-1], 1)[None, None]
        return self._masks[rule, segment, device]

    @cached_property
    def side_by_side(self) -> tuple[Tensor, Tensor]:
        """The slots of each whole row, `[rows, longest]`, and for each slot one of its places among those."""
        rows = []
        for last in self.last_segments:
            rows.append(torch.cat([self._slots(segment) for segment in ancestry(self.segments, last)]))
        slots = pad_sequence(rows, batch_first=True)
        places = torch.empty(self.starts[-1], dtype=torch.long)
        for number, row in enumerate(rows):
            places[row] = number * slots.shape[1] + torch.arange(len(row))
        return slots, places


def _note_rule(mask_function: Rule, device: torch.device, **_: object) -> Tensor:
    """Stands in for a mask. It is empty, and its last size says which of the pack's rules it stands for."""
    pack = _current.get()
    assert pack is not None
    pack.rules.append(mask_function)
    return torch.empty(0, 0, 0, len(pack.rules), dtype=torch.bool, device=device)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **keywords: Any
) -> tuple[Tensor, None]:
    pack = _current.get()
    if pack is None or attention_mask is None or attention_mask.numel():
        raise ValueError(f"{type(module).__name__} does not take its mask from transformers' mask functions")
    rule = attention_mask.shape[-1] - 1
    is_plain = keywords.get("softcap") is None and keywords.get("s_aux") is None and query.shape[3] == value.shape[3]
    if is_plain and pack.rules[rule] is causal_mask_function:
        scale = keywords.get("scaling") or query.shape[3] ** -0.5
        return attend(query, key, value, pack.cu_seqlens, pack.kernel, scale, keywords.get("dropout", 0.0)), None

    lengths = [segment.length for segment in pack.segments]
    keys, values, outputs = key.split(lengths, 2), value.split(lengths, 2), []
    for segment, queries in enumerate(query.split(lengths, 2)):
        chain = ancestry(pack.segments, segment)
        seen_keys = torch.cat([keys[each] for each in chain], 2)
        seen_values = torch.cat([values[each] for each in chain], 2)
        mask, kernel = pack.mask(rule, segment, query.device), sdpa_attention_forward
        if pack.kernel == "eager":
            kernel = sys.modules[type(module).__module__].eager_attention_forward
            mask = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
        outputs.append(kernel(module, queries, seen_keys, seen_values, mask, **keywords)[0])
    return torch.cat(outputs, 1), None


class _Layer(nn.Module):
    """Takes the pack along as an argument, so that it is in force again when checkpointing recomputes the layer."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if pack := _current.get():
            keywords["swift_ext_pack"] = pack
        return super().__call__(*arguments, **keywords)

    def forward(self, *arguments: Any, swift_ext_pack: Pack | None = None, **keywords: Any) -> Any:
        if swift_ext_pack is None:
            return super().forward(*arguments, **keywords)
        with swift_ext_pack.in_force():
            return super().forward(*arguments, **keywords)


class _Mixer(nn.Module):
    """A causal module that mixes tokens without attention. It computes a shared prefix once for each row."""

    def forward(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        pack = _current.get()
        if pack is None:
            return super().forward(hidden_states, *arguments, **keywords)
        slots, places = (each.to(hidden_states.device) for each in pack.side_by_side)
        if "attention_mask" in keywords:
            keywords["attention_mask"] = None
        mixed = super().forward(hidden_states[0][slots], *arguments, **keywords)
        return mixed.flatten(0, 1)[places][None]


def prepare_decoder(decoder: nn.Module) -> None:
    """Let a transformers decoder compute packs. Outside `Pack.in_force` it works as it always does."""
    for module in decoder.modules():
        if isinstance(module, GradientCheckpointingLayer):
            mix_in(module, _Layer)
        elif any(isinstance(child, nn.Conv1d) for child in module.children()):
            mix_in(module, _Mixer)


AttentionInterface.register(ROUTE, _attention)
AttentionMaskInterface.register(ROUTE, _note_rule)
