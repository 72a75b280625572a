"""Finds the rows that begin alike, and cuts them into prefix trees."""

from __future__ import annotations

import hashlib
import random
from array import array
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from swift_ext.geometry.packing import Group
from swift_ext.runner.prefixes import Tokens, common_length

LEAST_TEXT = 64
"""The least text that is worth a branch of its own. A continuation needs a masked kernel, which is slower."""


def find_groups(rows: Sequence[Tokens], lengths: Sequence[int], most: int, capacity: int, seed: int) -> list[Group]:
    """Trees of up to `most` rows and `capacity` tokens, in an order drawn from `seed`.

    `rows` holds the part of each row that it may share. They are sorted so that those which begin alike lie together,
    and that order is cut where the least is computed twice.
    """
    order, shared = _sort_by_prefix(rows, lengths, seed)
    sizes = _best_sizes(shared, [lengths[row] for row in order], most, capacity)
    groups, end = [], len(order)
    while end:
        start = end - sizes[end]
        members = tuple(order[start:end].tolist())
        groups.append(Group(members, tuple(shared[start + 1 : end])))
        end = start
    random.Random(seed).shuffle(groups)
    return groups


def groups_by_row(
    tokens: Sequence[Tokens], lengths: Sequence[int], counts: Sequence[int], capacity: int
) -> list[Group]:
    """A tree for each row, whose sequences follow each other, `counts` at a time. One past `capacity` is cut."""
    groups, end = [], 0
    for count in counts:
        start, end = end, end + count
        shared: list[int] = []
        cost = lengths[start]
        for place in range(start + 1, end):
            link = common_length(tokens[place - 1], tokens[place])
            cost += lengths[place] - link
            if cost > capacity:
                groups.append(Group(tuple(range(start, place)), tuple(shared)))
                start, shared, cost = place, [], lengths[place]
            else:
                shared.append(link)
        groups.append(Group(tuple(range(start, end)), tuple(shared)))
    return groups


def _sort_by_prefix(rows: Sequence[Tokens], lengths: Sequence[int], seed: int) -> tuple[np.ndarray, Sequence[int]]:
    """The rows in the order of a walk through their tree, and how many tokens each shares with the one before.

    Each stretch of the order is a node. Its rows are sorted by a hash of what follows their common start, so the
    branches of a node come in random order.
    """
    order, shared = np.arange(len(rows)), array("q", [0]) * len(rows)
    nodes = [(0, len(rows))] if len(rows) > 1 else []
    while nodes:
        start, end = nodes.pop()
        members, first = order[start:end], rows[order[start]]
        depth = min(common_length(first, rows[row]) for row in members[1:])
        branches = np.fromiter((_branch(rows[row], depth, row, seed) for row in members), np.int64)
        ranked = np.argsort(branches, kind="stable")
        order[start:end], branches = members[ranked], branches[ranked]

        has_media = bool(first.spans) and first.spans[0].end <= depth
        for place in range(start + 1, end):
            longer = max(lengths[order[place - 1]], lengths[order[place]])
            shared[place] = depth if has_media or depth >= max(LEAST_TEXT, longer // 4) else 0

        borders = [start, *(start + 1 + np.flatnonzero(branches[1:] != branches[:-1])).tolist(), end]
        nodes += [(low, high) for low, high in pairwise(borders) if high - low > 1]
    return order, shared


def _branch(tokens: Tokens, depth: int, row: int, seed: int) -> int:
    """A hash of what follows the first `depth` tokens: the next image or clip, or else `LEAST_TEXT` tokens.

    A row that has too little left for either is a branch of its own.
    """
    span = next((span for span in tokens.spans if depth <= span.start < depth + LEAST_TEXT), None)
    if span:
        following = tokens.ids[depth : span.end].tobytes() + span.key.encode()
    elif len(tokens) >= depth + LEAST_TEXT:
        following = tokens.ids[depth : depth + LEAST_TEXT].tobytes()
    else:
        following = b"row %d" % row
    digest = hashlib.blake2b(following, digest_size=8, key=b"%d" % seed).digest()
    return int.from_bytes(digest, "little", signed=True)


def _best_sizes(shared: Sequence[int], lengths: Sequence[int], most: int, capacity: int) -> Sequence[int]:
    """For each count of first rows, the size of the last tree in the cut that saves the most tokens."""
    saved, sizes = array("q", [0]), array("q", [0])
    for end in range(1, len(lengths) + 1):
        best_saved, best_size = saved[end - 1], 1
        cost, spared = lengths[end - 1], 0
        for start in range(end - 2, max(end - most, 0) - 1, -1):
            link = shared[start + 1]
            cost += lengths[start] - link
            spared += link
            if not link or cost > capacity:
                break
            if saved[start] + spared > best_saved:
                best_saved, best_size = saved[start] + spared, end - start
        saved.append(best_saved)
        sizes.append(best_size)
    return sizes


def sharing_summary(rows: Sequence[Tokens], lengths: Sequence[int], saved: int, most: int) -> str:
    """What sharing saves, and whether putting the media first would save more."""
    total = max(1, sum(lengths))
    summary = f"Sharing prefixes among up to {most} rows saves {saved:,} of {total:,} tokens ({saved / total:.1%})."
    if more := saved_by_media_first(rows, most):
        summary += (
            f" Rows about the same media differ before it: putting the image or video first would save about "
            f"{more:,} more ({more / total:.1%})."
        )
    return summary


def saved_by_media_first(rows: Sequence[Tokens], most: int) -> int:
    """The media tokens that are computed again only because different text stands before them."""
    as_written, media_first = array("q"), array("q")
    for row in rows:
        if row.spans:
            keys = tuple(span.key for span in row.spans)
            tokens = sum(span.end - span.start for span in row.spans)
            as_written.extend((hash((keys, row.ids[: row.spans[-1].end].tobytes())), tokens))
            media_first.extend((hash(keys), tokens))
    return _computed(as_written, most) - _computed(media_first, most)


def _computed(hashes_and_tokens: Sequence[int], most: int) -> int:
    """The tokens that are computed if up to `most` rows with one hash compute theirs once."""
    kinds, counts = np.unique(np.reshape(hashes_and_tokens, (-1, 2)), axis=0, return_counts=True)
    trees = -(-counts // most)
    return int(kinds[:, 1] @ trees)
