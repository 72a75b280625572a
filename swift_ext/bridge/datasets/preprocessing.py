"""Runs one of ms-swift's preprocessors over a dataset, and names each row that does not come out.

It takes two passes. The first is ms-swift's own `map`, in which each outcome becomes a `Cells` of plain text, failures
included. So Arrow never sees a row's shape, and a warm cache names the same rows as a cold one. The second leaves out
the failures, and spreads the rows over columns again. What becomes of one record is decided in `converting`.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from datasets import Dataset, IterableDataset
from swift.dataset import RowPreprocessor
from swift.utils import is_master, safe_ddp_context

from swift_ext.bridge.datasets.converting import GIVEN_BOXES, STOCK, ColumnBatch, convert_batch
from swift_ext.bridge.datasets.joining import Table
from swift_ext.bridge.datasets.skipping import READING, Skip
from swift_ext.data import arrow_column, records, rules
from swift_ext.data.records import KEPT_SOLUTION, NOTES_KEY, FileError, Record
from swift_ext.errors import ORIGIN_KEY, SOURCE_KEY, Origin, RowError

BoxCounts = dict[str, rules.BoxCount]
"""By file."""

CACHE_FORMAT = 5
"""Raise it when a file's stored rows would differ."""
HIDDEN_SOLUTION = "SOLUTION"
"""ms-swift would let Arrow guess the type of `KEPT_SOLUTION`. So the loader makes that copy itself, and spells the
original in capitals, under which ms-swift copies nothing and still takes it for the reply."""
BATCH_ROWS = 100
"""A batch is held in memory with its embedded media."""


class Cells(NamedTuple):
    """One outcome between the two passes. Each field is a column of text."""

    stored_row: str = ""
    column_names: str = "[]"
    given_boxes: str = ""
    """The row's file and its boxes, if it has any."""
    failure: str = ""

    @classmethod
    def of(cls, origin: str, outcome: Record | RowError) -> Cells:
        if isinstance(outcome, RowError):
            return cls(failure=json.dumps([outcome.cause, outcome.detail, outcome.remedy, origin]))
        row = {ORIGIN_KEY: origin, **records.without_nulls(outcome)}
        boxes = row.pop(GIVEN_BOXES, None)
        of_file = json.dumps([origin.rpartition(":")[0], boxes], default=float) if boxes else ""
        return cls(arrow_column.encode(row) or "", json.dumps(list(row)), of_file)

    def row(self, counts: BoxCounts) -> Record:
        """The row, with a fault if its file's boxes are no corners."""
        row: Record = arrow_column.decode(self.stored_row)
        if self.given_boxes:
            file, boxes = json.loads(self.given_boxes)
            if any(len(box) == 4 for box in boxes):
                records.add_fault(row, counts[file].faults())
        return row


def run_preprocessor(original: Callable[..., Table], self: RowPreprocessor, dataset: Table, **options: Any) -> Table:
    """Run a preprocessor over a dataset whose rows have origins."""
    reading = READING.get()
    if reading is None or ORIGIN_KEY not in (dataset.features or ()):
        return original(self, dataset, **options)
    outcomes = _first_pass(original, self, dataset, options)
    if isinstance(outcomes, IterableDataset):
        return _streamed(outcomes, dataset.features, reading.skip)
    return _stored(outcomes, dataset, reading.skip, options.get("load_from_cache_file", True))


def _first_pass(call: Callable[..., Table], preprocessor: RowPreprocessor, dataset: Table, options: Record) -> Table:
    options = dict(options)
    auto_mapping = options.get("enable_auto_mapping", False)
    if options.get("num_proc", 1) == 1:
        # For 1, `datasets` starts a pool of one process, and replaces `os.environ` with a copy.
        options["num_proc"] = None
    if type(preprocessor) in STOCK:
        # ms-swift would rename whole columns. Here each row decides, and needs their own names for that.
        options["enable_auto_mapping"] = False
        if isinstance(dataset, Dataset):
            options.setdefault("batch_size", BATCH_ROWS)
    writing = copy.copy(preprocessor)
    writing.batched_preprocess = partial(_as_cells, preprocessor, auto_mapping, CACHE_FORMAT)
    return call(writing, dataset, **options)


def _as_cells(
    preprocessor: RowPreprocessor, auto_mapping: bool, version: int, given: ColumnBatch, **options: Any
) -> ColumnBatch:
    """`version` is only part of the cache's key."""
    batch = {name.removeprefix("__@"): values for name, values in dict(given).items()}
    if KEPT_SOLUTION in batch and HIDDEN_SOLUTION in batch:
        batch["solution"] = batch.pop(HIDDEN_SOLUTION)
    cells = [Cells.of(*outcome) for outcome in convert_batch(preprocessor, auto_mapping, batch, options)]
    return {name: [getattr(each, name) for each in cells] for name in Cells._fields}


def _stored(outcomes: Dataset, given: Dataset, skip: Skip, use_cache: bool) -> Dataset:
    """The second pass over a whole dataset."""
    errors = [_error(failure) for failure in _filled(outcomes, "failure")]
    for error in errors:
        skip(error)
    columns: dict[str, None] = {}
    for names in dict.fromkeys(_filled(outcomes, "column_names")):
        columns.update(dict.fromkeys(json.loads(names)))
    if not columns and len(given):
        origin = Origin.of(given.select_columns(ORIGIN_KEY)[0])
        raise FileError("no_rows", "No row of the dataset is usable.", errors[0].message if errors else "", origin)
    counts: BoxCounts = {}
    _count_boxes(_filled(outcomes, "given_boxes"), counts)
    if counts:
        columns[NOTES_KEY] = None
    with safe_ddp_context(None, True):
        return outcomes.map(
            _as_columns,
            fn_kwargs={"columns": list(columns), "counts": counts},
            batched=True,
            batch_size=BATCH_ROWS,
            remove_columns=outcomes.column_names,
            features=arrow_column.features(columns),
            load_from_cache_file=use_cache or not is_master(),
            desc="Storing rows",
        )


def _filled(outcomes: Dataset, column: str) -> Iterator[str]:
    """The cells of a column that are not empty."""
    for batch in outcomes.select_columns(column).iter(10_000) if len(outcomes) else ():
        yield from filter(None, batch[column])


def _as_columns(batch: ColumnBatch, columns: list[str], counts: BoxCounts) -> ColumnBatch:
    outcomes = map(Cells, *(batch[name] for name in Cells._fields))
    rows = [cells.row(counts) for cells in outcomes if not cells.failure]
    return {name: [arrow_column.encode(row.get(name)) for row in rows] for name in columns}


def _streamed(outcomes: IterableDataset, given_columns: Iterable[str], skip: Skip) -> IterableDataset:
    """The second pass over a stream, whose columns must be declared before any row is seen."""
    names = ("solution" if name in (HIDDEN_SOLUTION, KEPT_SOLUTION) else name for name in given_columns)
    columns = tuple(dict.fromkeys([*RowPreprocessor.standard_keys, *names, "answers", SOURCE_KEY, NOTES_KEY]))
    arguments = {"outcomes": outcomes, "columns": columns, "skip": skip}
    return IterableDataset.from_generator(_stream_rows, arrow_column.features(columns), arguments)


def _stream_rows(outcomes: IterableDataset, columns: tuple[str, ...], skip: Skip) -> Iterator[Record]:
    """Reads a batch ahead, so that the first rows' boxes are not judged alone."""
    waiting = (Cells(*(each[name] for name in Cells._fields)) for each in outcomes)
    counts: BoxCounts = {}
    while batch := list(islice(waiting, BATCH_ROWS)):
        _count_boxes((cells.given_boxes for cells in batch if cells.given_boxes), counts)
        for cells in batch:
            if cells.failure:
                skip(_error(cells.failure))
            else:
                row = cells.row(counts)
                yield {name: row.get(name) for name in columns}


def _count_boxes(cells: Iterable[str], counts: BoxCounts) -> None:
    for file, boxes in map(json.loads, cells):
        counts.setdefault(file, rules.BoxCount()).add(boxes)


def _error(failure: str) -> RowError:
    cause, detail, remedy, origin = json.loads(failure)
    return RowError(cause, detail, remedy, Origin.of({ORIGIN_KEY: origin}))


def keep_origin(original: Callable[[Table], Table], dataset: Table) -> Table:
    """Keep our own columns where ms-swift removes those that it does not know."""
    if ORIGIN_KEY not in (dataset.features or ()):
        return original(dataset)
    kept = [name for name in (*RowPreprocessor.standard_keys, ORIGIN_KEY, NOTES_KEY) if name in dataset.features]
    return dataset.select_columns(kept)


class _KtoLabels(RowPreprocessor):
    def preprocess(self, row: Record) -> Record:
        label = rules.kto_label(row.get("label"))
        if row["messages"][-1]["role"] != "assistant":
            raise RowError(
                "malformed_row", "The row does not end with a reply.", "Add the reply that the label is for."
            )
        return {**row, "label": label}


def with_kto_labels(dataset: Table | None) -> Table | None:
    """The rows with true or false for a label. ms-swift adds the labels up before any row is planned."""
    return None if dataset is None else _KtoLabels()(dataset, load_from_cache_file=False)
