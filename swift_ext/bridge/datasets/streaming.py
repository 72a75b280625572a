"""Encodes a stream, packed or not, so that each row left out is named and counted."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import datasets
from swift.arguments import SftArguments
from swift.dataset import IterablePackingDataset
from torch.utils.data import IterableDataset

from swift_ext.bridge.datasets.joining import CountedStream
from swift_ext.bridge.datasets.skipping import skipped_on_all_ranks
from swift_ext.bridge.job import job_of
from swift_ext.bridge.templates.encoded import Encoded
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.records import Record
from swift_ext.data.skipped import SkippedRows
from swift_ext.errors import Origin, RowError
from swift_ext.runner.media import MediaLoader

Sized = tuple[Encoded, int]
"""A piece of a row, and its length."""

FEWEST_JUDGED = 1000
"""In a stream of unknown length, the share of unfit rows is taken of no fewer rows than this, until it ends."""
FAULT = "swift_ext_fault"


def check_stream(skipped: SkippedRows, rows: datasets.IterableDataset, read: int, ended: bool = False) -> None:
    """Stop the job if too many of a stream's rows are unfit, once `read` of them have been seen."""
    if isinstance(rows, CountedStream):
        skipped.check_share(sum(rows.rows.values()))
    elif read:
        skipped.check_share(read if ended else max(read, FEWEST_JUDGED))


@dataclass(frozen=True)
class _Encoder:
    """Stands in for the template. A row becomes its pieces, and one that fails an empty piece with its error.

    Packing encodes in processes of its own, where an error that is raised would be lost.
    """

    template: MediaTemplate
    media: MediaLoader

    def encode(self, row: Record, return_length: bool = True) -> list[Encoded]:
        try:
            with self.template.adding_origin(row):
                pieces = [self.template.loaded(example, self.media) for example in self.template.examples(row)]
        except RowError as error:
            return [{"input_ids": [], FAULT: error}]
        return [{**piece, "origin": Origin.of(row)} for piece in pieces]


def _is_usable(piece: Encoded, skipped: SkippedRows) -> bool:
    if FAULT in piece:
        skipped.skip(piece[FAULT])
    return FAULT not in piece


class _Stream(IterableDataset[Encoded]):
    def __init__(self, encoder: _Encoder, rows: datasets.IterableDataset, skipped: SkippedRows) -> None:
        self.encoder, self.rows, self.skipped, self.media = encoder, rows, skipped, encoder.media

    def __iter__(self) -> Iterator[Encoded]:
        read = 0
        for read, row in enumerate(self.rows, 1):
            yield from (piece for piece in self.encoder.encode(row) if _is_usable(piece, self.skipped))
            check_stream(self.skipped, self.rows, read)
        check_stream(self.skipped, self.rows, read, ended=True)

    def set_epoch(self, epoch: int) -> None:
        self.rows.set_epoch(epoch)


class _PackedStream(IterablePackingDataset):
    def __init__(
        self, encoder: _Encoder, rows: datasets.IterableDataset, skipped: SkippedRows, args: SftArguments
    ) -> None:
        self.encoder, self.skipped, self.media, self._read = encoder, skipped, encoder.media, 0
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

    def _fetch_data_out_queue(self, last_res: list[Sized], num_samples: int) -> list[Sized]:
        pieces = super()._fetch_data_out_queue(last_res, num_samples)
        usable = [(piece, length) for piece, length in pieces if _is_usable(piece, self.skipped)]
        self._read += num_samples
        check_stream(self.skipped, self.dataset, self._read, ended=num_samples < self.packing_interval)
        if num_samples < self.packing_interval:
            self._read = 0
        return usable


def encoded_stream(
    template: MediaTemplate, rows: datasets.IterableDataset, args: SftArguments, split: str, media: MediaLoader
) -> IterableDataset:
    """The rows as the trainer takes them: encoded as they are read, and packed if the flags say so."""
    encoder, skipped = _Encoder(template, media), skipped_on_all_ranks(job_of(args), split)
    return _PackedStream(encoder, rows, skipped, args) if args.packing else _Stream(encoder, rows, skipped)
