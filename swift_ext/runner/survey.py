"""Maps a function over every row before the first step, with the work spread over ranks and worker processes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Generic, TypeVar

import datasets
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from swift_ext.data.records import Record
from swift_ext.data.skipped import SkippedRows
from swift_ext.errors import RowError, SetupError

CHUNK_ROWS = 64

T = TypeVar("T")


@dataclass(frozen=True)
class _Chunks(Dataset[list[tuple[int, T | RowError]] | SetupError], Generic[T]):
    """One rank's rows, a chunk at a time."""

    rows: datasets.Dataset
    examine: Callable[[Record], T]
    starts: range
    size: int

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chunk: int) -> list[tuple[int, T | RowError]] | SetupError:
        """A `SetupError` is returned, since torch would put a worker's traceback into its message."""
        indices = list(range(len(self.rows))[self.starts[chunk] :][: self.size])
        rows = self.rows.__getitems__(indices) if indices else []
        try:
            return [(index, self._outcome(row)) for index, row in zip(indices, rows, strict=True)]
        except SetupError as error:
            return error

    def _outcome(self, row: Record) -> T | RowError:
        try:
            return self.examine(row)
        except RowError as error:
            return error


def map_rows(
    rows: datasets.Dataset, examine: Callable[[Record], T], processes: int = 1, start_method: str | None = None
) -> Iterator[tuple[int, T | RowError]]:
    """The index of each row, in order, and what `examine` makes of it or the error that it raises.

    Each rank examines a share, in `processes` processes, and learns the whole.
    """
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    size = min(CHUNK_ROWS, len(rows) // (ranks * processes) + 1)
    # Every rank gets as many chunks, since they exchange each one. The last may be empty.
    starts = range(rank * size, len(rows) + rank * size, ranks * size)
    work = _Chunks(rows, examine, starts, size)
    if processes > 1:
        chunks = DataLoader(
            work, None, collate_fn=_unchanged, num_workers=processes, multiprocessing_context=start_method
        )
    else:
        chunks = DataLoader(work, None, collate_fn=_unchanged)
    for chunk in tqdm(chunks, desc="Planning rows", unit="chunk", delay=2, disable=rank > 0):
        if isinstance(chunk, SetupError):
            raise chunk
        yield from from_all_ranks(chunk)


def _unchanged(chunk: T) -> T:
    return chunk


@dataclass(frozen=True)
class Survey:
    """Goes through a dataset's rows and leaves out those that fail. All ranks drop the same rows or stop at one."""

    skipped: SkippedRows
    processes: int = 1

    def usable(self, rows: datasets.Dataset, examine: Callable[[Record], T]) -> Iterator[tuple[int, T]]:
        """The index of each usable row, in order, and what `examine` makes of it."""
        for index, outcome in map_rows(rows, examine, self.processes):
            if isinstance(outcome, RowError):
                self.skipped.skip(outcome)
            else:
                yield index, outcome
        self.skipped.check_share(len(rows))


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def from_all_ranks(own: list[T]) -> list[T]:
    """Every rank's list, joined in the order of the ranks."""
    if not dist.is_initialized():
        return own
    lists: list[list[T]] = [[]] * dist.get_world_size()
    dist.all_gather_object(lists, own)
    return list(chain.from_iterable(lists))
