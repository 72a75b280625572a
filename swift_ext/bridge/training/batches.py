"""ms-swift's data loaders for training and validation, whose batches say what they hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from swift.dataloader import DataLoaderShard
from swift.utils import seed_worker
from torch.utils.data import DataLoader, Dataset
from transformers import TrainingArguments

from swift_ext.bridge.templates.encoded import Encoded
from swift_ext.geometry.plan import IGNORE
from swift_ext.runner.collate import Batch
from swift_ext.runner.rows import Rows
from swift_ext.runner.sampler import Batches, Dealing, EpochSampler
from swift_ext.training.batch_info import FILLER, INFO, BatchInfo
from swift_ext.training.validation import OwnShare

Item = Encoded | list[Encoded]
"""A row, or a pack of rows."""


@dataclass(frozen=True)
class InfoCollator:
    """Collates with ms-swift's collator, and adds the batch's `BatchInfo`."""

    collate: Callable[[Sequence[Item]], Batch]

    def __call__(self, items: Sequence[Item]) -> Batch:
        batch = self.collate(items)
        if not isinstance(batch, dict):
            # A trainer that generates its own replies takes its rows as they are.
            return batch
        return {**batch, INFO: _info(rows_of(items))}


def rows_of(items: Sequence[Item]) -> list[Encoded]:
    """The rows of a batch, out of their packs."""
    rows: list[Encoded] = []
    for item in items:
        rows += item if isinstance(item, list) else [item]
    return rows


def _info(rows: Sequence[Encoded]) -> BatchInfo:
    if rows[0].get("filler"):
        return FILLER
    origins = tuple(row["origin"] for row in rows if row.get("origin"))
    targets = 0
    for row in rows:
        labels = row.get("chosen_labels") or row.get("labels") or []
        targets += sum(label != IGNORE for label in labels[1:])
    return BatchInfo(origins, len(rows), targets)


def rows_loader(sampler: EpochSampler, collate: Callable[..., Batch], args: TrainingArguments) -> DataLoader:
    """A loader of the sampler's batches, with the `--dataloader_*` flags."""
    workers, training = args.dataloader_num_workers, sampler.args is not None
    return DataLoaderShard(
        Batches(sampler.rows),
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


def validation_loader(rows: Dataset, collate: Callable[..., Batch], args: TrainingArguments) -> DataLoader:
    """Batches that hold each row once. transformers would fill the ranks' last ones with rows that it has had."""
    size, rank, ranks = args.eval_batch_size, args.process_index, args.world_size
    if isinstance(rows, Rows):
        return rows_loader(EpochSampler(rows, Dealing(size, ranks), rank), collate, args)
    # A stream, or rows whose replies are to be generated. Every rank reads all of them.
    workers = args.dataloader_num_workers
    return DataLoaderShard(
        rows,
        device=args.device,
        batch_size=size * ranks,
        collate_fn=OwnShare(collate, rank, ranks),
        num_workers=workers,
        multiprocessing_context=args.dataloader_multiprocessing_context if workers else None,
    )
