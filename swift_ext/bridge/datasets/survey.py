"""Plans every row before the first step, with the work spread over ranks and worker processes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Generic, TypeVar

import datasets
import torch.distributed as dist
from swift.arguments import SftArguments
from swift.utils import is_local_master
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from swift_ext.bridge.datasets.skipping import skipped_on_all_ranks
from swift_ext.data.records import Record
from swift_ext.errors import RowError

CHUNK_ROWS = 64

T = TypeVar("T")


@dataclass(frozen=True)
class _Chunks(Dataset[list[tuple[int, T | RowError]]], Generic[T]):
    """One rank's rows, a chunk at a time."""

    rows: datasets.Dataset
    examine: Callable[[Record], T]
    starts: range
    size: int

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chunk: int) -> list[tuple[int, T | RowError]]:
        indices = list(range(len(self.rows))[self.starts[chunk] :][: self.size])
        rows = self.rows.__getitems__(indices) if indices else []
        return [(index, self._outcome(row)) for index, row in zip(indices, rows, strict=True)]

    def _outcome(self, row: Record) -> T | RowError:
        try:
            return self.examine(row)
        except RowError as error:
            return error


def survey(
    rows: datasets.Dataset, examine: Callable[[Record], T], args: SftArguments, split: str = ""
) -> Iterator[tuple[int, T]]:
    """The index of each usable row, in order, and what `examine` makes of it. A row for which it raises is skipped.

    Each rank examines a share and learns the whole, so all drop the same rows or stop at the same one.
    """
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    workers = args.dataset_num_proc if (args.dataset_num_proc or 1) > 1 else 0
    size = min(CHUNK_ROWS, len(rows) // (ranks * max(workers, 1)) + 1)
    # Every rank gets as many chunks, since they exchange each one. The last may be empty.
    starts = range(rank * size, len(rows) + rank * size, ranks * size)
    chunks = DataLoader(_Chunks(rows, examine, starts, size), None, num_workers=workers, collate_fn=list)
    shown = tqdm(chunks, desc="Planning rows", unit="chunk", delay=2, disable=not is_local_master())
    skipped = skipped_on_all_ranks(args, split)
    for index, outcome in chain.from_iterable(map(from_all_ranks, shown)):
        if isinstance(outcome, RowError):
            skipped.skip(outcome)
        else:
            yield index, outcome
    skipped.check_share(len(rows))


def from_all_ranks(own: list[T]) -> list[T]:
    """Every rank's list, joined in the order of the ranks."""
    if not dist.is_initialized():
        return own
    lists: list[list[T]] = [[]] * dist.get_world_size()
    dist.all_gather_object(lists, own)
    return list(chain.from_iterable(lists))
