"""Tells ms-swift's dataset loaders what to do with a row that they cannot read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from swift.utils import is_master

from swift_ext.data.groups import Splitter
from swift_ext.data.skipped import SkippedRows
from swift_ext.errors import RowError
from swift_ext.job import Job

__all__ = ["READING", "Skip", "reading", "skipped_on_all_ranks"]

Skip = Callable[[RowError], None]


@dataclass(frozen=True)
class Reading:
    """What our loaders need of the job. ms-swift tells them neither this nor which model they serve."""

    skip: Skip
    shuffle_seed: int | None
    """None where the files are to be read one after another."""
    splitter: Splitter = field(default_factory=Splitter)


READING: ContextVar[Reading | None] = ContextVar("swift_ext_reading", default=None)
"""Set while ms-swift loads datasets for one of our models."""


def skipped_on_all_ranks(job: Job, split: str = "") -> SkippedRows:
    """The record for rows that every rank meets, or that only the first does. The first names them."""
    return SkippedRows(job.output_dir, job.strict, quiet=not is_master(), split=split)


@contextmanager
def reading(skip: Skip, shuffle_seed: int | None = None) -> Iterator[None]:
    """Within the block, datasets load with their rows' origins, and `skip` gets each row that does not."""
    token = READING.set(Reading(skip, shuffle_seed))
    try:
        yield
    finally:
        READING.reset(token)
