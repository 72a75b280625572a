"""ms-swift's data loader over the runner's sampler, and the note of which rows a batch holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from swift.dataloader import DataLoaderShard
from swift.utils import seed_worker
from transformers import TrainingArguments

from swift_ext.bridge.templates.encoded import Encoded
from swift_ext.errors import Origin
from swift_ext.runner.sampler import Batches, EpochSampler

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


def loader(sampler: EpochSampler, collate: Callable[[list[Item]], Batch], args: TrainingArguments) -> DataLoaderShard:
    """A loader of the sampler's batches, with the `--dataloader_*` flags."""
    workers, training = args.dataloader_num_workers, sampler.args is not None
    return DataLoaderShard(
        Batches(sampler.rows, sampler.dealing.even),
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
