"""Which rows go into a pack together."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

WINDOW = 1000
"""Groups are fitted into packs this many at a time, so that a pack stays a random sample."""


@dataclass(frozen=True, slots=True)
class Group:
    """A prefix tree: rows whose common starts are computed once. A row alone is a group of one."""

    rows: tuple[int, ...]
    shared: tuple[int, ...] = ()
    """For each row but the first, how many tokens it begins with in common with the row before."""

    @property
    def saved(self) -> int:
        return sum(self.shared)

    def cost(self, lengths: Sequence[int]) -> int:
        return sum(lengths[row] for row in self.rows) - self.saved

    def only(self, wanted: Callable[[int], bool]) -> Group:
        """The tree of the rows that are `wanted`."""
        places = [place for place, row in enumerate(self.rows) if wanted(row)]
        shared = tuple(min(self.shared[before:place]) for before, place in pairwise(places))
        return Group(tuple(self.rows[place] for place in places), shared)


Pack = list[Group]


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
                pack = [pack[0].only(set(pack[0].rows[half::2]).__contains__) for half in (0, 1)]
            packs[index : index + 1] = [pack[0::2], pack[1::2]]
    return packs
