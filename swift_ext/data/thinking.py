"""Decides from a job's rows whether the model is to reason, where it can do either and no flag says."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from itertools import islice

from datasets import Dataset, IterableDataset

from swift_ext.data import turns
from swift_ext.data.records import Record

logger = logging.getLogger("swift_ext")

MOST_ROWS = 2000
"""How many rows are read: evenly spread over a dataset, and a tenth as many from the start of a stream."""


def rows_reason(rows: Dataset | IterableDataset) -> bool | None:
    """Whether at least half of the rows with a reply reason, which is logged. None if no row has a reply."""
    conversations = [row["messages"] for row in _sample(rows) if turns.turns_of(row["messages"])]
    if not conversations:
        return None
    count = sum(map(turns.has_reasoning, conversations))
    reasons = 2 * count >= len(conversations)
    logger.info(
        "Thinking is %s, since %d of %d rows read have reasoning. The checkpoint remembers it. "
        "--enable_thinking %s changes it.",
        *("on" if reasons else "off", count, len(conversations), "false" if reasons else "true"),
    )
    return reasons


def _sample(rows: Dataset | IterableDataset) -> Iterable[Record]:
    if isinstance(rows, IterableDataset):
        return islice(rows, MOST_ROWS // 10)
    count = min(len(rows), MOST_ROWS)
    places = [number * len(rows) // count for number in range(count)]
    return rows.select_columns("messages").select(places)
