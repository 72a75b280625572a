"""The loader that gives each row to one rank once in an epoch, and the note of which rows a batch holds.

Ranks compute in step. One that has no row for a round gets a *filler*: a batch that runs but counts for nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from swift.dataloader import DataLoaderShard
from swift.utils import seed_worker
from torch.utils.data import Dataset, Sampler
from transformers import TrainingArguments
from transformers.trainer_pt_utils import get_length_grouped_indices

from swift_ext.bridge.datasets.planned import Rows
from swift_ext.bridge.templates.encoded import Encoded, as_encoded
from swift_ext.errors import Origin
from swift_ext.geometry.packing import Pack
from swift_ext.geometry.plan import IGNORE, RowPlan
from swift_ext.runner.epochs import Dealing

NOTE = "swift_ext_rows"
"""The key of a batch's `Note`."""

Item = Encoded | list[Encoded]
"""A row, or a pack of rows."""
Batch = dict[str, Any]
"""A model's keyword arguments, and the note."""


@dataclass(frozen=True)
class Note:
    """What a batch holds."""

    origins: tuple[Origin, ...] = ()
    items: int = 0
    filler: bool = False


@dataclass(frozen=True)
class NotingCollator:
    """Collates with ms-swift's collator, and adds the batch's `Note`."""

    collate: Callable[[list[Item]], Batch]

    def __call__(self, items: list[Item]) -> Batch:
        batch = self.collate(items)
        if not isinstance(batch, dict):
            # A trainer that generates its own replies takes its rows as they are.
            return batch
        rows = [row for item in items for row in _rows(item)]
        origins = tuple(row["origin"] for row in rows if row.get("origin"))
        note = Note(filler=True) if rows[0].get("filler") else Note(origins, len(items))
        return {**batch, NOTE: note}


def _rows(item: Item) -> list[Encoded]:
    return item if isinstance(item, list) else [item]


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
        groups = ((group, [row for row in group.rows if not self.done[row]]) for group in self.rows.pack(index))
        return [replace(group, rows=tuple(rows)) for group, rows in groups if rows]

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
class _Batches(Dataset[Item]):
    """Loads a batch without the rows that fail, unless it must keep its size."""

    rows: Rows
    even: bool

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, packs: list[Pack]) -> list[Item]:
        refill = self.even and len(packs) > 1 and not self.rows.options.packing
        action = "replaced by another" if refill else "skipped"
        items = [self.rows.fetch(pack, action) for pack in packs]
        if refill:
            return [item or self.rows.first_from(pack[0].rows[0]) for item, pack in zip(items, packs, strict=True)]
        return [item for item in items if item] or [self._filler()]

    def _filler(self) -> Encoded:
        """Two tokens. A preference or embedding loss needs a whole row, so there any one is repeated."""
        if self.rows.options.generative:
            end = self.rows.template.tokenizer.eos_token_id
            return {**as_encoded(RowPlan([end, end], [IGNORE, end])), "filler": True}
        return {**_rows(self.rows.first_from(0))[0], "filler": True}


def loader(sampler: EpochSampler, collate: Callable[[list[Item]], Batch], args: TrainingArguments) -> DataLoaderShard:
    """A loader of the sampler's batches, with the `--dataloader_*` flags."""
    workers, training = args.dataloader_num_workers, sampler.args is not None
    return DataLoaderShard(
        _Batches(sampler.rows, sampler.dealing.even),
        device=args.device,
        batch_sampler=sampler,
        collate_fn=collate,
        num_workers=workers,
        pin_memory=args.dataloader_pin_memory,
        persistent_workers=args.dataloader_persistent_workers and training,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=args.dataloader_multiprocessing_context if workers else None,
        worker_init_fn=partial(seed_worker, num_workers=workers, rank=args.process_index),
    )
