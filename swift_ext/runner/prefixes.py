"""The one rule for how much two sequences have in common. Packs, preference pairs, groups and chat all use it."""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from swift_ext.families.spec import media_key
from swift_ext.geometry.plan import MediaPlan, RowPlan


class MediaSpan(NamedTuple):
    """The tokens of one image or clip, and the hash of what the tower sees."""

    start: int
    end: int
    key: str


@dataclass(frozen=True, eq=False)
class Tokens:
    """Ids and the media that they stand for. Positions follow from these two, so they need no comparing."""

    ids: np.ndarray
    spans: tuple[MediaSpan, ...] = ()

    @classmethod
    def of(cls, row: RowPlan, identify: Callable[[MediaPlan], str] = media_key) -> Tokens:
        """`identify` gives a hash that two media share only if the tower sees the same pixels."""
        spans = tuple(MediaSpan(span.start, span.end, identify(span.media)) for span in row.spans)
        return cls(np.array(row.ids, dtype=np.int32), spans)

    def __len__(self) -> int:
        return len(self.ids)

    def border(self, most: int) -> int:
        """The last place up to `most` that lies inside no span."""
        for span in self.spans:
            if span.start < most < span.end:
                return span.start
        return most

    def first(self, most: int) -> Tokens:
        """The longest start of at most `most` tokens that cuts no span."""
        end = self.border(most)
        return Tokens(self.ids[:end], tuple(span for span in self.spans if span.end <= end))

    def shareable(self) -> Tokens:
        """All but the last token, which stays the sequence's own so that it has something to compute."""
        return self.first(len(self) - 1)


def common_length(first: Tokens, second: Tokens) -> int:
    """How many tokens both begin with. Equal pad tokens count only if they stand for the same media."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first.ids[:length] != second.ids[:length])
    if len(differing):
        length = int(differing[0])
    for unmatched in set(first.spans) ^ set(second.spans):
        length = min(length, unmatched.start)
    return first.border(length)


def common_start(sequences: Sequence[Tokens]) -> int:
    """How many tokens all of `sequences` begin with. Each keeps at least one of its own."""
    starts = [sequence.shareable() for sequence in sequences]
    return min((common_length(*pair) for pair in pairwise(starts)), default=len(starts[0]))


class TokensFile(Sequence[Tokens]):
    """A list of `Tokens` in a temporary file, since a dataset may have millions. Each takes 8 bytes of memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("q", [0])
        weakref.finalize(self, self._file.close)

    def append(self, tokens: Tokens) -> None:
        # Most of the ids are pad tokens, which compress to nothing.
        ids = zlib.compress(tokens.ids.astype(np.int32).tobytes(), level=1)
        written = self._file.write(pickle.dumps((ids, list(map(tuple, tokens.spans)))))
        self._offsets.append(self._offsets[-1] + written)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, row: int) -> Tokens:  # type: ignore[override]
        start, end = self._offsets[row], self._offsets[row + 1]
        self._file.flush()
        ids, spans = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return Tokens(np.frombuffer(zlib.decompress(ids), np.int32), tuple(map(MediaSpan._make, spans)))
