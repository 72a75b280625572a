"""Finds the rows that begin alike, and cuts them into prefix trees.

The order that a seed gives is a stored format: a checkpoint with no record of its rows resumes by counting packs.
"""

from __future__ import annotations

import random
from array import array
from collections.abc import Sequence
from itertools import groupby, pairwise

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
    rng = random.Random(seed)
    order = array("q", range(len(rows)))
    rng.shuffle(order)
    forks = _sort_by_prefix(order, rows)

    # For each place: how many tokens its row and the one before have in common, and where their branches fork.
    common = array("q", [0])
    for place, (before, row) in enumerate(pairwise(order), 1):
        tokens, longer = rows[row], max(lengths[before], lengths[row])
        common.append(worth_sharing(common_length(rows[before], tokens), tokens, longer))
        forks[place] = worth_sharing(forks[place], tokens, longer)

    sizes = _best_sizes(common, forks, [lengths[row] for row in order], most, capacity)
    groups, end = [], len(order)
    while end:
        start = end - sizes[end]
        trunk = min(common[start + 1 : end], default=0)
        groups.append(Group(tuple(order[start:end]), tuple(max(trunk, fork) for fork in forks[start + 1 : end])))
        end = start
    rng.shuffle(groups)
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


def worth_sharing(count: int, tokens: Tokens, row_length: int) -> int:
    """`count` if the first `count` of `tokens` hold media or a good part of a row's text, and otherwise 0."""
    has_media = bool(tokens.spans) and tokens.spans[0].end <= count
    return count if has_media or count >= max(LEAST_TEXT, row_length // 4) else 0


def _sort_by_prefix(order: array[int], rows: Sequence[Tokens]) -> array[int]:
    """Sort `order` into a walk through the rows' tree. Returns where each row's branch leaves that of the one before.

    Each stretch of the order is a node: rows with a common start, which are sorted by what follows it.
    """
    forks = array("q", [0]) * len(order)
    nodes = [(0, len(order))] if len(order) > 1 else []
    while nodes:
        start, end = nodes.pop()
        members, first = order[start:end], rows[order[start]]
        depth = min(common_length(first, rows[row]) for row in members[1:])
        forks[start + 1 : end] = array("q", [depth]) * (end - start - 1)

        endings: dict[bytes, int] = {}
        branches = [_branch(rows[row], depth, place, endings) for place, row in enumerate(members)]
        ranked = sorted(range(len(members)), key=branches.__getitem__)
        order[start:end] = array("q", (members[place] for place in ranked))
        for _, branch in groupby(ranked, branches.__getitem__):
            size = sum(1 for _ in branch)
            if size > 1:
                nodes.append((start, start + size))
            start += size
    return forks


def _branch(tokens: Tokens, depth: int, place: int, endings: dict[bytes, int]) -> bytes:
    """A sort key that is equal for rows which go on alike after `depth` tokens: with one image, or `LEAST_TEXT` tokens.

    Past their last media, rows keep their random `place`, so that a tree holds a random draw of an image's questions.
    There `endings` has the first place at which each stretch of text was seen.
    """
    text = tokens.ids[depth : depth + LEAST_TEXT]
    following = next((span for span in tokens.spans if span.start >= depth), None)
    if following and following.start < depth + LEAST_TEXT:
        return b"1" + text[: following.start - depth].tobytes() + _sorted_as(following.key)
    if following or (len(text) and not tokens.spans):
        return b"1" + text.tobytes()
    if len(text) == LEAST_TEXT:
        place = endings.setdefault(text.tobytes(), place)
    return b"0" + place.to_bytes(8, "big")


def _sorted_as(media_key: str) -> bytes:
    """Media sorts among the ids as a negative number that is drawn from its key."""
    return np.int64(-1 - int(media_key[:15], 16)).tobytes() + media_key.encode()


def _best_sizes(
    common: Sequence[int], forks: Sequence[int], lengths: Sequence[int], most: int, capacity: int
) -> Sequence[int]:
    """For each count of first rows, the size of the last tree in the cut that saves the most tokens."""
    saved, sizes = array("q", [0]), array("q", [0])
    for end in range(1, len(lengths) + 1):
        best_saved, best_size = saved[end - 1], 1
        trunk = total = lengths[end - 1]
        by_forks = 0
        for start in range(end - 2, max(end - most, 0) - 1, -1):
            trunk = min(trunk, common[start + 1])
            total += lengths[start]
            by_forks += forks[start + 1]
            spared = max(by_forks, trunk * (end - start - 1))
            if not trunk or total - spared > capacity:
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
