"""How an epoch's packs are dealt to the ranks, and the record of which rows it has trained so far."""

from __future__ import annotations

import base64
import math
import os
import random
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from swift_ext.errors import SetupError
from swift_ext.json_files import read_json, write_json

PROGRESS_FILE = "swift_ext_progress.json"
PROGRESS_FORMAT = 1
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
    even: bool = False
    """Whether the batches of a round must be of one size, an empty one counting as a single row."""

    def rounds(self, count: int) -> list[range]:
        """The places in an order of `count` packs that each round takes. Rank r takes `round[r::ranks]`."""
        size = self.batch_size * self.ranks
        borders = list(range(0, count + 1, size))
        if count % size and not self.drop_last:
            if self.even and count % size > self.ranks and count % self.ranks:
                borders.append(count - count % self.ranks)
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


@dataclass(frozen=True)
class Progress:
    """Where training stands in its data. It names rows, so it holds for any ranks, batch size and packs."""

    epoch: int
    """Counted from 0."""
    done: np.ndarray
    """For each row, whether this epoch has trained it."""
    data: str
    """A hash of the rows in their order."""
    packing: dict[str, object]
    """The settings that decide the packs, under the names that the user sets them by."""

    def save(self, checkpoint: str | os.PathLike[str]) -> None:
        done = base64.b64encode(zlib.compress(np.packbits(self.done).tobytes())).decode()
        content = {"format": PROGRESS_FORMAT, **vars(self), "rows": len(self.done), "done": done}
        Path(checkpoint).mkdir(parents=True, exist_ok=True)
        write_json(Path(checkpoint, PROGRESS_FILE), content)

    @classmethod
    def load(cls, checkpoint: str | os.PathLike[str]) -> Progress | None:
        """What `save` wrote, or None if the checkpoint has no such record."""
        path = Path(checkpoint, PROGRESS_FILE)
        if not path.is_file():
            return None
        saved = read_json(path)
        if saved.get("format") != PROGRESS_FORMAT:
            raise SetupError(
                f"{path} is not in format {PROGRESS_FORMAT}, which this swift_ext reads. "
                "Upgrade swift_ext, or start the epoch again with --ignore_data_skip true."
            )
        bits = np.frombuffer(zlib.decompress(base64.b64decode(saved["done"])), np.uint8)
        done = np.unpackbits(bits, count=saved["rows"]).astype(bool)
        return cls(saved["epoch"], done, saved["data"], saved["packing"])
