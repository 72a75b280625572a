"""Prefix reuse for decoders with recurrent layers, such as linear attention.

A recurrent layer holds one state for all the tokens so far, and overwrites it, so its cache cannot be cut back. A
later prompt can go on only from a place where a copy of the state was taken.
"""

from __future__ import annotations

import copy

from transformers import Cache, PreTrainedConfig
from transformers.cache_utils import LinearAttentionLayer

Snapshot = dict[int, LinearAttentionLayer]
"""Copies of a cache's recurrent layers, by their index."""


def is_recurrent(config: PreTrainedConfig) -> bool:
    """Whether a decoder with this configuration has recurrent layers."""
    return "linear_attention" in (getattr(config, "layer_types", None) or ())


def snapshot(cache: Cache) -> Snapshot:
    """The recurrent layers as they are now. Empty for a cache that has none."""
    layers = {index: layer for index, layer in enumerate(cache.layers) if type(layer) is LinearAttentionLayer}
    return copy.deepcopy(layers)


def snapshot_bytes(layers: Snapshot) -> int:
    states = (each for layer in layers.values() for each in (layer.conv_states, layer.recurrent_states))
    return sum(tensor.nbytes for state in states for tensor in state.values())
