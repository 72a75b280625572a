"""Qwen3.5's linear attention over packed rows and shared prefixes.

Such a layer (a gated delta net) is a short causal convolution and then a recurrent state for each head, so no mask can
keep rows apart. Here each segment starts from nothing, and a continuation from where its prefix ended.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from swift_ext.modeling.attention import CuSeqLens
from swift_ext.modeling.devices import send
from swift_ext.modeling.scan import scan


class SegmentDeltaNet(Qwen3_5GatedDeltaNet):
    """Takes `cu_seqlens=`. Each of its modules then runs once, however many segments a rank has."""

    def forward(self, hidden_states: Tensor, cu_seqlens: CuSeqLens | None = None, **keywords: object) -> Tensor:
        if cu_seqlens is None:
            return super().forward(hidden_states, **keywords)
        hidden = hidden_states.flatten(0, 1)
        mixed, gate = self.in_proj_qkv(hidden), self.in_proj_z(hidden)
        beta = self.in_proj_b(hidden).sigmoid()
        decay = -self.A_log.float().exp() * F.softplus(self.in_proj_a(hidden).float() + self.dt_bias)
        query, key, value = self._convolve(mixed, cu_seqlens).split([self.key_dim, self.key_dim, self.value_dim], 1)
        query, key = (
            each.unflatten(1, (self.num_k_heads, -1)).repeat_interleave(self.num_v_heads // self.num_k_heads, dim=1)
            for each in (query, key)
        )
        read = scan([query, key, value.unflatten(1, (self.num_v_heads, -1)), decay, beta], cu_seqlens)
        normalised = self.norm(read.reshape(-1, self.head_v_dim), gate.reshape(-1, self.head_v_dim))
        return self.out_proj(normalised.view(*hidden_states.shape[:2], -1))

    def _convolve(self, mixed: Tensor, cu_seqlens: CuSeqLens) -> Tensor:
        """The convolution of `[tokens, channels]`, with each segment's own past put in front of it."""
        with_past, own = _past_index(cu_seqlens, self.conv_kernel_size - 1, mixed.device)
        spaced = F.pad(mixed, (0, 0, 0, 1)).index_select(0, with_past)
        return ACT2FN[self.activation](self.conv1d(spaced.T[None])[0].T.index_select(0, own))


@lru_cache(maxsize=1)
def _past_index(cu_seqlens: CuSeqLens, reach: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The index that puts `reach` tokens before each segment, and the one that takes the segments out again.

    They are the last of the segment's prefix. Where it has none or too few, the index points one past the end.
    """
    segments = cu_seqlens.segments
    starts = [0, *accumulate(segment.length for segment in segments)]
    with_past, own = [], []
    tails: list[list[int]] = []
    for index, segment in enumerate(segments):
        past = [starts[-1]] * reach if segment.parent is None else tails[segment.parent]
        tokens = torch.arange(starts[index], starts[index + 1])
        tails.append([*past, *tokens[-reach:].tolist()][-reach:])
        with_past += [torch.tensor(past), tokens]
        own.append(tokens + reach * (index + 1))
    return send(torch.cat(with_past), device), send(torch.cat(own), device)
