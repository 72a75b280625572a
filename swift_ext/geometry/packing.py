"""Which rows share a prefix, and which go into a pack together."""

from __future__ import annotations

import bisect
import heapq
import random
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from swift_ext.geometry.plan import MediaPlan, RowPlan

SIGNATURE_SYMBOLS = 1024
"""A shared prefix holds at most this many text tokens, which bounds the space that grouping takes."""
LEAST_TEXT_PREFIX = 64
SORT_BYTES = 128
"""Rows are sorted by this much of their signatures at a time, so that no more need be in memory."""
WINDOW = 1000
"""Groups are fitted into packs this many at a time, so that a pack stays a random sample."""


@dataclass(frozen=True)
class Signature:
    """How a row begins: one symbol for each text token, and one negative symbol for each whole span."""

    symbols: bytes
    spans: tuple[tuple[int, int], ...]
    """The index of each span's symbol, and the span's length in tokens."""

    @classmethod
    def of(cls, row: RowPlan, identify: Callable[[MediaPlan], str]) -> Signature:
        """`identify` gives a hex hash that two media share only if the tower sees the same pixels."""
        symbols: list[int] = []
        spans, done = [], 0
        for span in row.spans:
            symbols += row.ids[done : span.start]
            spans.append((len(symbols), span.length))
            symbols.append(-1 - int(identify(span.media)[:15], 16))
            done = span.end
        symbols += row.ids[done:]
        # The last symbol stays the row's own, so that no continuation is empty.
        kept = min(len(symbols) - 1, SIGNATURE_SYMBOLS)
        return cls(np.array(symbols[:kept], dtype=np.int64).tobytes(), tuple(s for s in spans if s[0] < kept))

    @property
    def head(self) -> bytes:
        """The symbols up to the last media, or all of them for text."""
        return self.symbols[: 8 * (self.spans[-1][0] + 1)] if self.spans else self.symbols

    def common(self, other: Signature) -> tuple[int, bool]:
        """How many tokens both rows begin with, and whether media is among them."""
        count = min(len(self.symbols), len(other.symbols)) // 8
        ours, theirs = (np.frombuffer(each.symbols, dtype=np.int64, count=count) for each in (self, other))
        differences = np.flatnonzero(ours != theirs)
        count = int(differences[0]) if len(differences) else count
        lengths = [length for index, length in self.spans if index < count]
        return count + sum(lengths) - len(lengths), bool(lengths)


@dataclass(frozen=True, slots=True)
class Group:
    """Rows whose first `prefix` tokens are computed once. A row alone is a group of one."""

    rows: tuple[int, ...]
    prefix: int = 0

    @property
    def saved(self) -> int:
        return self.prefix * (len(self.rows) - 1)

    def cost(self, lengths: Sequence[int]) -> int:
        return sum(lengths[row] for row in self.rows) - self.saved


Pack = list[Group]


def find_groups(
    signatures: Sequence[Signature], lengths: Sequence[int], most: int, capacity: int, seed: int
) -> list[Group]:
    """Groups of up to `most` rows and `capacity` tokens, in an order drawn from `seed`.

    Sorting brings rows that begin alike together, in random order where they have all their media in
    common. That order is then cut where it saves the most tokens.
    """
    rng = random.Random(seed)
    order = list(range(len(lengths)))
    rng.shuffle(order)
    order = _sorted_by_head(order, signatures)
    links = [_worth_sharing(signatures, lengths, a, b) for a, b in zip(order, order[1:], strict=False)]

    best = [(0, 0, 0)]  # For the first i rows: tokens saved, and the last group's size and prefix.
    for end in range(1, len(order) + 1):
        choice = (best[end - 1][0], 1, 0)
        prefix = total = lengths[order[end - 1]]
        for size in range(2, min(most, end) + 1):
            prefix = min(prefix, links[end - size])
            total += lengths[order[end - size]]
            if not prefix or total - prefix * (size - 1) > capacity:
                break
            saved = best[end - size][0] + prefix * (size - 1)
            if saved > choice[0]:
                choice = (saved, size, prefix)
        best.append(choice)

    groups, end = [], len(order)
    while end:
        _, size, prefix = best[end]
        groups.append(Group(tuple(order[end - size : end]), prefix))
        end -= size
    rng.shuffle(groups)
    return groups


def _sorted_by_head(rows: list[int], signatures: Sequence[Signature], start: int = 0) -> list[int]:
    """A stable sort of rows whose heads agree before byte `start`."""
    keys = [signatures[row].head[start : start + SORT_BYTES] for row in rows]
    places = sorted(range(len(rows)), key=keys.__getitem__)
    ordered, ties, done = [rows[place] for place in places], [], 0
    for key, run in groupby(places, keys.__getitem__):
        count = sum(1 for _ in run)
        if count > 1 and len(key) == SORT_BYTES:
            ties.append(slice(done, done + count))
        done += count
    del keys, places
    for tie in ties:
        ordered[tie] = _sorted_by_head(ordered[tie], signatures, start + SORT_BYTES)
    return ordered


def _worth_sharing(signatures: Sequence[Signature], lengths: Sequence[int], a: int, b: int) -> int:
    """A continuation needs a masked kernel, which costs more than a short stretch of text saves."""
    tokens, has_media = signatures[a].common(signatures[b])
    return tokens if has_media or tokens >= max(LEAST_TEXT_PREFIX, lengths[a] // 4, lengths[b] // 4) else 0


def fill_packs(groups: Sequence[Group], lengths: Sequence[int], capacity: int, in_order: bool = False) -> list[Pack]:
    """Put every group into one pack of at most `capacity` tokens. A longer group gets a pack to itself."""
    packs: list[Pack] = []
    if in_order:
        room = -1
        for group in groups:
            if group.cost(lengths) > room:
                packs.append([])
                room = capacity
            packs[-1].append(group)
            room -= group.cost(lengths)
        return packs
    for start in range(0, len(groups), WINDOW):
        rooms: list[tuple[int, int]] = []
        for group in sorted(groups[start : start + WINDOW], key=lambda group: -group.cost(lengths)):
            cost = group.cost(lengths)
            tightest = bisect.bisect_left(rooms, (cost, 0))
            if tightest == len(rooms):
                rooms.append((capacity, len(packs)))
                packs.append([])
            room, pack = rooms.pop(tightest)
            packs[pack].append(group)
            bisect.insort(rooms, (room - cost, pack))
    return packs


def divisible(packs: list[Pack], lengths: Sequence[int], ranks: int) -> list[Pack]:
    """Halve the fullest packs until every rank gets as many, so that none is left idle.

    The count stays uneven only if there are too few rows to even it.
    """
    packs = list(packs)
    for _ in range(-len(packs) % ranks):
        candidates = (index for index, pack in enumerate(packs) if len(pack) > 1 or len(pack[0].rows) > 1)
        # Parting a group computes its prefix twice, so packs of several groups go first.
        for index in heapq.nlargest(
            1, candidates, key=lambda i: (len(packs[i]) > 1, sum(group.cost(lengths) for group in packs[i]))
        ):
            pack = packs[index]
            if len(pack) == 1:
                pack = [Group(pack[0].rows[half::2], pack[0].prefix) for half in (0, 1)]
            packs[index : index + 1] = [pack[0::2], pack[1::2]]
    return packs


def sharing_summary(signatures: Sequence[Signature], lengths: Sequence[int], saved: int, most: int) -> str:
    """What sharing saves, and whether putting the media first would save more."""
    total = max(1, sum(lengths))
    summary = f"Sharing prefixes among up to {most} rows saves {saved:,} of {total:,} tokens ({saved / total:.1%})."
    if more := saved_by_media_first(signatures, most):
        summary += (
            f" Rows about the same media differ before it: putting the image or video first would save about "
            f"{more:,} more ({more / total:.1%})."
        )
    return summary


def saved_by_media_first(signatures: Sequence[Signature], most: int) -> int:
    """The media tokens that are computed again only because different text stands before them."""
    by_head, by_media = array("q"), array("q")
    for each in (each for each in signatures if each.spans):
        tokens = sum(length for _, length in each.spans)
        by_head.extend((hash(each.head), tokens))
        by_media.extend((hash(b"".join(each.symbols[8 * index : 8 * index + 8] for index, _ in each.spans)), tokens))

    def computed(keys_and_tokens: Sequence[int]) -> int:
        kinds, rows = np.unique(np.reshape(keys_and_tokens, (-1, 2)), axis=0, return_counts=True)
        return int(kinds[:, 1] @ -(-rows // most))

    return computed(by_head) - computed(by_media)
