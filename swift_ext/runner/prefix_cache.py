"""What earlier turns computed: key-value caches with the tokens and media that they cover, and tower outputs.

Nothing here knows a conversation. A prompt is matched by its content alone, and a kept cache is never written
to, so no request can change what another one finds.
"""

from __future__ import annotations

import copy
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer

from swift_ext.runner.prefixes import Tokens, common_length
from swift_ext.runner.prompts import Prompt
from swift_ext.runner.recurrent import Snapshot, snapshot, snapshot_bytes

MOST_ENTRIES = 1024
"""Every lookup reads them all, however small they are."""
ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
"""What decides the output of a peft layer besides its weights."""


@dataclass(frozen=True, eq=False)
class _Covered:
    """A cache that holds exactly `tokens`, of which the first `asked` were a prompt and the rest its reply."""

    adapter: Hashable
    tokens: Tokens
    asked: int
    snapshots: Mapping[int, Snapshot]
    """Empty unless the cache has recurrent layers."""

    def reusable(self, wanted: Tokens) -> int:
        """How many of the first tokens of `wanted` need not be computed again."""
        common = common_length(self.tokens, wanted)
        return max((length for length in self.snapshots if length <= common), default=0) if self.snapshots else common


@dataclass(frozen=True)
class _Seen:
    adapter: Hashable
    identity: str


class PrefixCache:
    """Holds at most `capacity` bytes, and drops what was used longest ago. Threads may share it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[_Covered | _Seen, tuple[Cache | Tensor, int]] = OrderedDict()
        self._weights: object = None
        self._lock = threading.RLock()

    @property
    def size(self) -> int:
        with self._lock:
            return sum(size for _, size in self._entries.values())

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def clear_if_changed(self, model: nn.Module) -> None:
        """Forget everything unless `model` is as it was at the last call."""
        weights = _state_of(model)
        with self._lock:
            if weights != self._weights:
                self._entries.clear()
            self._weights = weights

    def knows(self, identity: str) -> bool:
        """Whether this media has been through the tower, so that its pixels will hardly be needed."""
        with self._lock:
            for key in self._entries:
                known = [key.identity] if isinstance(key, _Seen) else [span.key for span in key.tokens.spans]
                if identity in known:
                    return True
        return False

    def resume(self, adapter: Hashable, prompt: Tokens) -> Cache | None:
        """A cache for the longest known start of `prompt`, or None. It leaves a token to predict the reply from."""
        wanted = prompt.shareable()
        with self._lock:
            found = [(key.reusable(wanted), key) for key in self._caches(adapter)]
            length, best = max(reversed(found), key=lambda each: each[0], default=(0, None))
            return _cropped(self._get(best), length, best.snapshots.get(length, {})) if length and best else None

    def snapshots(self, adapter: Hashable, prompt: Tokens) -> dict[int, Snapshot]:
        """The known states of the recurrent layers within `prompt`, by the number of tokens before each."""
        with self._lock:
            shared = [(common_length(key.tokens, prompt), key.snapshots) for key in self._caches(adapter)]
        return {length: state for common, states in shared for length, state in states.items() if length <= common}

    def keep(
        self,
        adapter: Hashable,
        prompt: Tokens,
        sequence: Tensor,
        cache: Cache,
        snapshots: Mapping[int, Snapshot] | None = None,
    ) -> None:
        """Take over the `cache` that generating `sequence`, which begins with `prompt`, has left.

        The cache says how much it covers: never the last token, which was not fed to the model. If it has recurrent
        layers, it can be resumed only at its end and at `snapshots`.
        """
        if any(type(layer) not in (DynamicLayer, LinearAttentionLayer) for layer in cache.layers):
            # A sliding window has dropped the start that a later prompt would need.
            return
        length, asked = cache.get_seq_length(), max(snapshots or [len(prompt)])
        states = {**(snapshots or {}), length: last} if (last := snapshot(cache)) else {}
        fixed = sum(map(snapshot_bytes, states.values()))
        per_token = sum(layer.keys.nbytes + layer.values.nbytes for layer in _growing(cache)) // length
        room = max(0, self.capacity - fixed) // per_token
        tokens = Tokens(sequence.cpu().numpy().copy(), prompt.spans).first(min(length, room))
        if not len(tokens):
            return
        cache = _cropped(cache, len(tokens), {})
        if len(tokens) < length:
            for layer in _growing(cache):
                layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        for index, layer in last.items():
            cache.layers[index] = layer
        with self._lock:
            # The conversation has moved on from its earlier turns, even where it holds their replies otherwise.
            for key in self._caches(adapter):
                if common_length(key.tokens, tokens) >= key.asked:
                    del self._entries[key]
            covered = _Covered(adapter, tokens, min(asked, len(tokens)), states)
            self._put(covered, cache, fixed + len(tokens) * per_token)

    def tower_outputs(self, adapter: Hashable, prompts: Sequence[Prompt]) -> dict[str, Tensor]:
        """The known outputs for the prompts' media. They spare the tower when the text before an image changes."""
        found = {key: self._get(_Seen(adapter, key)) for prompt in prompts for key in prompt.media_keys}
        return {key: output for key, output in found.items() if output is not None}

    def keep_tower_outputs(self, adapter: Hashable, outputs: Mapping[str, Tensor]) -> None:
        for key, output in outputs.items():
            if output.nbytes <= self.capacity and _Seen(adapter, key) not in self._entries:
                # A view would keep the whole batch's output alive.
                self._put(_Seen(adapter, key), output.clone(), output.nbytes)

    def _caches(self, adapter: Hashable) -> list[_Covered]:
        return [key for key in self._entries if isinstance(key, _Covered) and key.adapter == adapter]

    def _get(self, key: _Covered | _Seen) -> Cache | Tensor | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def _put(self, key: _Covered | _Seen, value: Cache | Tensor, size: int) -> None:
        with self._lock:
            self._entries[key] = value, size
            excess = self.size - self.capacity
            while excess > 0 or len(self._entries) > MOST_ENTRIES:
                excess -= self._entries.popitem(last=False)[1][1]


def _growing(cache: Cache) -> list[DynamicLayer]:
    """The layers that hold keys and values for each token."""
    return [layer for layer in cache.layers if type(layer) is DynamicLayer]


def _cropped(cache: Cache, length: int, state: Snapshot) -> Cache:
    """The first `length` tokens, with a copy of `state` in the recurrent layers.

    It shares the keys and values of `cache`, which is safe because a dynamic layer grows by making new ones.
    """
    other, own = copy.copy(cache), copy.deepcopy(state)
    other.layers = [own[index] if index in own else copy.copy(layer) for index, layer in enumerate(cache.layers)]
    for layer in _growing(other):
        layer.crop(length - layer.get_seq_length())
    return other


def _state_of(model: nn.Module) -> list[object]:
    """Differs once a weight is replaced or written to, or an adapter is added, switched, scaled or merged.

    torch counts no write through `.data`, as in merging and in DeepSpeed, so a few values of each weight are read too.
    """
    state: list[object] = []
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
