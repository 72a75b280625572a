"""Encodes a stream, packed or not, so that each row left out is named and an unfit one never stops the run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import datasets
from swift.arguments import SftArguments
from swift.dataset import IterablePackingDataset
from torch.utils.data import IterableDataset

from swift_ext.bridge.datasets.skipping import Skip, skipped_on_all_ranks
from swift_ext.bridge.templates.encoded import Encoded
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.records import Record
from swift_ext.errors import Origin, RowError


@dataclass(frozen=True)
class _Encoder:
    """Stands in for the template. A row becomes its pieces, and a row that is left out becomes none."""

    template: MediaTemplate
    skip: Skip

    def encode(self, row: Record, return_length: bool = True) -> list[Encoded]:
        try:
            encoded = self.template.encode(row, return_length=return_length)
        except RowError as error:
            self.skip(error)
            return []
        return [{**piece, "origin": Origin.of(row)} for piece in (encoded if isinstance(encoded, list) else [encoded])]


class _Stream(IterableDataset[Encoded]):
    def __init__(self, encoder: _Encoder, rows: datasets.IterableDataset) -> None:
        self.encoder, self.rows = encoder, rows

    def __iter__(self) -> Iterator[Encoded]:
        return (piece for row in self.rows for piece in self.encoder.encode(row))

    def set_epoch(self, epoch: int) -> None:
        self.rows.set_epoch(epoch)


class _PackedStream(IterablePackingDataset):
    def __init__(self, encoder: _Encoder, rows: datasets.IterableDataset, args: SftArguments) -> None:
        self.encoder = encoder
        super().__init__(
            encoder.template,
            rows,
            num_proc=args.dataset_num_proc,
            packing_length=args.packing_length,
            packing_strategy=args.packing_strategy,
            strict=args.strict,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )

    def _worker_jobs(self) -> list[tuple[object, ...]]:
        return [tuple(self.encoder if arg is self.template else arg for arg in job) for job in super()._worker_jobs()]


def encoded_stream(template: MediaTemplate, rows: datasets.IterableDataset, args: SftArguments) -> IterableDataset:
    """The rows as the trainer takes them: encoded as they are read, and packed if the flags say so."""
    encoder = _Encoder(template, skipped_on_all_ranks(args).skip)
    return _PackedStream(encoder, rows, args) if args.packing else _Stream(encoder, rows)
