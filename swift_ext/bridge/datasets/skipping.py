"""Tells ms-swift's dataset loaders what to do with a row that they cannot read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from swift.arguments import BaseArguments
from swift.utils import is_master

from swift_ext.data.skipped import FILTERED, SkippedRows
from swift_ext.errors import RowError

__all__ = ["FILTERED", "SKIP", "Skip", "reading", "skipped_on_all_ranks"]

Skip = Callable[[RowError], None]

SKIP: ContextVar[Skip | None] = ContextVar("swift_ext_skip", default=None)
"""Set while ms-swift loads datasets for one of our models. Its loaders are not told which model they serve."""


def skipped_on_all_ranks(args: BaseArguments) -> SkippedRows:
    """The record for rows that every rank meets, or that only the first does. The first names them."""
    return SkippedRows(getattr(args, "output_dir", None), args.strict, quiet=not is_master())


@contextmanager
def reading(skip: Skip) -> Iterator[None]:
    """Within the block, datasets load with their rows' origins, and `skip` gets each row that does not."""
    token = SKIP.set(skip)
    try:
        yield
    finally:
        SKIP.reset(token)
