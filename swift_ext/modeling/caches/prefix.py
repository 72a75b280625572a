"""What earlier turns computed: key-value caches with the tokens and media that they cover, and tower outputs.

Nothing here knows a conversation. A prompt is matched by its content alone, and a kept cache is never written
to, so no request can change what another one finds.
"""

from __future__ import annotations

import copy
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer

MOST_ENTRIES = 1024
"""Every lookup reads them all, however small they are."""
ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
"""What decides the output of a peft layer besides its weights."""


class MediaSpan(NamedTuple):
    """The tokens of one image or clip, and the hash of what the tower saw."""

    start: int
    end: int
    identity: str


@dataclass(frozen=True, eq=False)
class Tokens:
    """Ids and the media that they stand for. Positions follow from these two, so they need no comparing."""

    ids: np.ndarray
    spans: tuple[MediaSpan, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def first(self, most: int) -> Tokens:
        """The longest start of at most `most` tokens that cuts no span."""
        end = min((span.start for span in self.spans if span.start < most < span.end), default=most)
        return Tokens(self.ids[:end], tuple(span for span in self.spans if span.end <= end))

    def common(self, other: Tokens) -> int:
        """How many tokens both begin with. Equal pad tokens count only if they stand for the same media."""
        length = min(len(self), len(other))
        differing = np.flatnonzero(self.ids[:length] != other.ids[:length])[:1].tolist()
        unmatched = [span.start for span in set(self.spans) ^ set(other.spans)]
        return len(self.first(min([length, *differing, *unmatched])))


@dataclass(frozen=True, eq=False)
class _Covered:
    """A cache that holds exactly `tokens`, of which the first `asked` were a prompt and the rest its reply."""

    adapter: Hashable
    tokens: Tokens
    asked: int


@dataclass(frozen=True)
class _Seen:
    adapter: Hashable
    identity: str


class PrefixCache:
    """Holds at most `capacity` bytes, and drops what was used longest ago. Threads may share it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[_Covered | _Seen, tuple[Any, int]] = OrderedDict()
        self._weights: object = None
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """A copy, such as a loader's worker gets with the template, starts empty."""
        return type(self), (self.capacity,)

    @property
    def size(self) -> int:
        with self._lock:
            return sum(size for _, size in self._entries.values())

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def follow(self, model: nn.Module) -> None:
        """Forget everything unless `model` is as it was at the last call."""
        weights = _state_of(model)
        with self._lock:
            if weights != self._weights:
                self._entries.clear()
            self._weights = weights

    def knows(self, identity: str) -> bool:
        """Whether this media has been through the tower, so that its pixels will hardly be needed."""
        with self._lock:
            return any(
                key.identity == identity
                if isinstance(key, _Seen)
                else any(span.identity == identity for span in key.tokens.spans)
                for key in self._entries
            )

    def resume(self, adapter: Hashable, prompt: Tokens) -> Any:
        """A cache for the longest known start of `prompt`, or None. It leaves a token to predict the reply from."""
        wanted = prompt.first(len(prompt) - 1)
        with self._lock:
            found = [(key.tokens.common(wanted), key) for key in self._caches(adapter)]
            length, best = max(reversed(found), key=lambda each: each[0], default=(0, None))
            return _cropped(self._get(best), length) if length and best else None

    def keep(self, adapter: Hashable, prompt: Tokens, sequence: Tensor, cache: Any) -> None:
        """Take over the `cache` that generating `sequence`, which begins with `prompt`, has left.

        The cache says how much it covers: never the last token, which was not fed to the model.
        """
        if any(type(layer) is not DynamicLayer for layer in cache.layers):
            # A sliding window has dropped the start that a later prompt would need.
            return
        length = cache.get_seq_length()
        per_token = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) // length
        tokens = Tokens(sequence.cpu().numpy().copy(), prompt.spans).first(min(length, self.capacity // per_token))
        if not len(tokens):
            return
        if len(tokens) < length:
            cache = _cropped(cache, len(tokens))
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        with self._lock:
            # The conversation has moved on from its earlier turns, even where it holds their replies otherwise.
            for key in self._caches(adapter):
                if key.tokens.common(tokens) >= key.asked:
                    del self._entries[key]
            self._put(_Covered(adapter, tokens, min(len(prompt), len(tokens))), cache, len(tokens) * per_token)

    def features(self, adapter: Hashable) -> TowerOutputs:
        return TowerOutputs(self, adapter)

    def _caches(self, adapter: Hashable) -> list[_Covered]:
        return [key for key in self._entries if isinstance(key, _Covered) and key.adapter == adapter]

    def _get(self, key: _Covered | _Seen) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def _put(self, key: _Covered | _Seen, value: Any, size: int) -> None:
        with self._lock:
            self._entries[key] = value, size
            excess = self.size - self.capacity
            while excess > 0 or len(self._entries) > MOST_ENTRIES:
                excess -= self._entries.popitem(last=False)[1][1]


@dataclass(frozen=True)
class TowerOutputs:
    """The vision stage's store under one adapter. It spares the tower when the text before an image changes."""

    prefix_cache: PrefixCache
    adapter: Hashable

    def has(self, key: str | None) -> bool:
        return key is not None and self.get(key) is not None

    def get(self, key: str) -> Tensor | None:
        return self.prefix_cache._get(_Seen(self.adapter, key))

    def put(self, features: dict[str, Tensor]) -> None:
        for key, output in features.items():
            if output.nbytes <= self.prefix_cache.capacity:
                # A view would keep the whole batch's output alive.
                self.prefix_cache._put(_Seen(self.adapter, key), output.clone(), output.nbytes)


def _cropped(cache: Any, length: int) -> Any:
    """It shares the tensors of `cache`, which is safe because a dynamic layer grows by making new ones."""
    other = copy.copy(cache)
    other.layers = [copy.copy(layer) for layer in cache.layers]
    other.crop(length - cache.get_seq_length())
    return other


def _state_of(model: nn.Module) -> list[Any]:
    """Differs once a weight is replaced or written to, or an adapter is added, switched, scaled or merged.

    torch counts no write through `.data`, as in merging and in DeepSpeed, so a few values of each weight are read too.
    """
    state: list[Any] = []
    samples = defaultdict(list)
    for module in model.modules():
        attributes = vars(module)
        state += [repr(attributes[name]) for name in ADAPTER_SWITCHES if name in attributes]
        for parameter in module._parameters.values():
            if parameter is None:
                continue
            state.append((id(parameter), 0 if parameter.is_inference() else parameter._version))
            values = parameter.data
            if type(values) is Tensor and not values.is_meta:
                middle = values.numel() // 2
                samples[values.device, values.dtype].append(values.flatten()[middle : middle + 64])
    return state + [torch.cat(each).cpu().view(torch.uint8).numpy().tobytes() for each in samples.values()]
