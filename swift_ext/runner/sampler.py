"""Gives each row to one rank once in an epoch, and loads its batches.

Ranks compute in step. One that has no row for a round gets a *filler*: a batch that runs but counts for nothing.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler
from transformers import TrainingArguments
from transformers.trainer_pt_utils import get_length_grouped_indices

from swift_ext.geometry.packing import Pack
from swift_ext.runner.rows import Rows
from swift_ext.runner.template import Item

ENOUGH_TO_BALANCE = 16
"""With this many packs or rows for each rank, one step can be balanced within itself."""
STRETCH = 64
"""Otherwise they move between as many steps as give each rank this many."""


@dataclass(frozen=True)
class Dealing:
    """Deals packs, or single rows, in rounds. In a round each rank gets one batch, which in the last may be empty."""

    batch_size: int
    ranks: int = 1
    drop_last: bool = False

    def rounds(self, count: int) -> list[range]:
        """The places in an order of `count` packs that each round takes. Rank r takes `round[r::ranks]`."""
        size = self.batch_size * self.ranks
        borders = list(range(0, count + 1, size))
        if count % size and not self.drop_last:
            borders.append(count)
        return [range(start, end) for start, end in pairwise(borders)]

    def balanced(self, order: Sequence[int], work: Sequence[float], accumulation: int, seed: int) -> list[int]:
        """`order`, rearranged so that in each round the ranks get about equal `work`, which `order` indexes.

        Each stretch of the order is sorted by work and cut into rounds, which are dealt to and fro and then shuffled.
        A stretch is one optimiser step if that has enough to choose from, so the step keeps its rows.
        """
        size, each = self.batch_size * self.ranks, self.batch_size * accumulation
        stretch = size * accumulation * (1 if each >= ENOUGH_TO_BALANCE else math.ceil(STRETCH / each))
        whole, rng, dealt = len(order) // size * size, random.Random(seed), []
        for start in range(0, whole, stretch):
            ranked = sorted(order[start : min(start + stretch, whole)], key=work.__getitem__, reverse=True)
            turns = [ranked[at : at + self.ranks] for at in range(0, len(ranked), self.ranks)]
            turns = [turn[::-1] if number % 2 else turn for number, turn in enumerate(turns)]
            rounds = [turns[at : at + self.batch_size] for at in range(0, len(turns), self.batch_size)]
            rng.shuffle(rounds)
            dealt += [item for round_ in rounds for turn in round_ for item in turn]
        return [*dealt, *order[whole:]]


class EpochSampler(Sampler[list[Pack]]):
    """One rank's batches. Without `args` the order is the dataset's, and otherwise the one that ms-swift would draw.

    With each item's `work`, that order is then balanced between the ranks.
    """

    def __init__(
        self, rows: Rows, dealing: Dealing, rank: int, args: TrainingArguments | None = None, work: Sequence[float] = ()
    ) -> None:
        self.rows, self.dealing, self.rank, self.args, self.work = rows, dealing, rank, args, work
        self.start(0)

    def start(self, epoch: int, done: np.ndarray | None = None) -> None:
        """Go on with `epoch`, without the entries that are `done`."""
        self.done = np.zeros(len(self.rows.entries), bool) if done is None else done
        self.order = self._order(epoch)
        if self.done.any():
            self.order = [index for index in self.order if self._rest(index)]
        self.rounds = self.dealing.rounds(len(self.order))

    def _order(self, epoch: int) -> list[int]:
        args = self.args
        if args is None or not (args.train_dataloader_shuffle or args.group_by_length):
            return list(range(len(self.rows)))
        seed = (args.data_seed or 0) + epoch
        generator = torch.Generator().manual_seed(seed)
        if args.group_by_length:
            size = self.dealing.batch_size * self.dealing.ranks
            return list(get_length_grouped_indices(self.rows.packed_length, size, generator=generator))
        order = torch.randperm(len(self.rows), generator=generator).tolist()
        return self.dealing.balanced(order, self.work, args.gradient_accumulation_steps, seed) if self.work else order

    def _rest(self, index: int) -> Pack:
        """The pack without the entries that are done."""
        groups = (group.only(lambda row: not self.done[row]) for group in self.rows.pack(index))
        return [group for group in groups if group.rows]

    def __len__(self) -> int:
        return len(self.rounds)

    def __iter__(self) -> Iterator[list[Pack]]:
        for places in self.rounds:
            yield [self._rest(self.order[place]) for place in places[self.rank :: self.dealing.ranks]]

    def done_after(self, rounds: int) -> np.ndarray:
        """For each entry, whether the epoch has dealt it once that many rounds are over."""
        done = self.done.copy()
        dealt = self.order[: sum(map(len, self.rounds[:rounds]))]
        done[[row for index in dealt for group in self.rows.pack(index) for row in group.rows]] = True
        return done


@dataclass(frozen=True)
class Batches(Dataset[Item | list[Item]]):
    """Loads a batch without the rows that fail."""

    rows: Rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, packs: list[Pack]) -> list[Item | list[Item]]:
        items = [self.rows.fetch(pack) for pack in packs]
        return [item for item in items if item] or [self._filler()]

    def _filler(self) -> Item:
        """A preference or embedding loss needs a whole row, so there any one is repeated."""
        item = self.rows.template.filler() if self.rows.options.generative else self.rows.first_from(0)
        return {**(item[0] if isinstance(item, list) else item), "filler": True}
