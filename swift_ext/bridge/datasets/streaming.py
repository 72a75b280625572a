"""Encodes a stream, packed or not, so that each row left out is named and an unfit one never stops the run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from swift_ext.bridge.datasets.skipping import SKIP, Skip
from swift_ext.bridge.templates.encoded import Encoded
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.errors import RowError


@dataclass(frozen=True)
class _Encoder:
    """Stands in for the template. A row becomes its pieces, and a row that is left out becomes none."""

    template: MediaTemplate
    skip: Skip

    def encode(self, row: dict[str, Any], return_length: bool = True) -> list[Encoded]:
        try:
            encoded = self.template.encode(row, return_length=return_length)
        except RowError as error:
            self.skip(error)
            return []
        return encoded if isinstance(encoded, list) else [encoded]


class _EncodedStream(IterableDataset[Encoded]):
    def __init__(self, rows: Any, encoder: _Encoder) -> None:
        self.rows, self.encoder = rows, encoder

    def __iter__(self) -> Any:
        return (piece for row in self.rows for piece in self.encoder.encode(row))

    def set_epoch(self, epoch: int) -> None:
        self.rows.set_epoch(epoch)


def encode_stream(original: Callable[..., Any], self: Any, dataset: Any, **options: Any) -> Any:
    skip = SKIP.get()
    if skip is None or not isinstance(dataset, IterableDataset):
        return original(self, dataset, **options)
    return _EncodedStream(dataset, _Encoder(self.template, skip))


def name_rows_in_workers(original: Callable[..., Any], self: Any) -> Any:
    skip = SKIP.get()
    if skip is None:
        return original(self)
    encoder = _Encoder(self.template, skip)
    return [tuple(encoder if each is self.template else each for each in job) for job in original(self)]
