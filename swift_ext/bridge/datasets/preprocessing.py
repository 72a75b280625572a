"""Takes rows through ms-swift's preprocessors with their origins, and names each one that does not come out.

A preprocessor's `map` writes one serialised record for each outcome, failures included. So Arrow never sees a row's
shape, and a warm cache names the same rows as a cold one.
"""

from __future__ import annotations

import copy
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

from datasets import Dataset, IterableDataset
from swift.dataset import AlpacaPreprocessor, MessagesPreprocessor, ResponsePreprocessor, RowPreprocessor
from swift.utils import get_logger, is_master, safe_ddp_context

from swift_ext.bridge.datasets.joining import Table
from swift_ext.bridge.datasets.skipping import FILTERED, READING, Skip
from swift_ext.data import arrow_column, layouts, parts, records, rules, unused
from swift_ext.data.messages import before_swift
from swift_ext.data.options import with_span_columns
from swift_ext.data.records import KEPT_SOLUTION, NOTES_KEY, FileError, Record
from swift_ext.errors import ORIGIN_KEY, SOURCE_KEY, Origin, RowError, SetupError

Batch = dict[str, list[Any]]
BoxCounts = dict[str, rules.BoxCount]
"""By file."""

CACHE_FORMAT = 4
"""Raise it when a file's stored rows would differ."""
ROW, COLUMNS, FAULT = "swift_ext_row", "swift_ext_columns", "swift_ext_fault"
BOXES = "swift_ext_boxes"
"""A row's file and its boxes as they were given, before ms-swift puts their corners in order."""
HIDDEN_SOLUTION = "SOLUTION"
"""ms-swift would let Arrow guess the type of `KEPT_SOLUTION`. So the loader makes that copy itself, and spells the
original in capitals, under which ms-swift copies nothing and still takes it for the reply."""
TEXT_COLUMNS = ("query", "response", "system", "instruction", "input", "output", "label")
BATCH_ROWS = 100
"""A batch is held in memory with its embedded media."""
STOCK = (MessagesPreprocessor, AlpacaPreprocessor, ResponsePreprocessor)
"""The preprocessors that ms-swift chooses by itself. Any other knows its own layout."""
_MESSAGES = MessagesPreprocessor()


def unseal_rows(original: Callable[..., Table], self: RowPreprocessor, dataset: Table, **options: Any) -> Table:
    """Run a preprocessor over a dataset whose rows have origins."""
    reading = READING.get()
    if reading is None or ORIGIN_KEY not in (dataset.features or ()):
        return original(self, dataset, **options)
    skip = reading.skip
    if options.get("num_proc", 1) == 1:
        # For 1, `datasets` starts a pool of one process, and replaces `os.environ` with a copy.
        options["num_proc"] = None
    if type(self) in STOCK and isinstance(dataset, Dataset):
        options.setdefault("batch_size", BATCH_ROWS)
    serialising = copy.copy(self)
    serialising.batched_preprocess = partial(
        _serialise, self, options.get("enable_auto_mapping", False), cache_format=CACHE_FORMAT
    )
    if type(self) in STOCK:
        # ms-swift would rename whole columns. Here each row decides, and needs their own names for that.
        options["enable_auto_mapping"] = False
    serialised = original(serialising, dataset, **options)
    if isinstance(serialised, IterableDataset):
        # A stream's columns must be declared before any row is seen.
        names = ("solution" if name in (HIDDEN_SOLUTION, KEPT_SOLUTION) else name for name in dataset.features)
        columns = list(dict.fromkeys([*RowPreprocessor.standard_keys, *names, "answers", SOURCE_KEY, NOTES_KEY]))
        given = {"serialised": serialised, "columns": tuple(columns), "skip": skip}
        return IterableDataset.from_generator(_stream, arrow_column.features(columns), given)
    errors = [_error(fault) for fault in (serialised.unique(FAULT) if len(serialised) else ()) if fault]
    for error in errors:
        skip(error)
    columns = list(
        dict.fromkeys(chain.from_iterable(map(json.loads, serialised.unique(COLUMNS) if len(serialised) else ())))
    )
    if not columns and len(dataset):
        origin = Origin.of(dataset.select_columns(ORIGIN_KEY)[0])
        raise FileError("no_rows", "No row of the dataset is usable.", errors[0].message if errors else "", origin)
    counts = _count_boxes(serialised.select_columns(BOXES).to_dict()[BOXES] if len(serialised) else (), {})
    if counts and NOTES_KEY not in columns:
        columns.append(NOTES_KEY)
    with safe_ddp_context(None, True):
        return serialised.map(
            _deserialise,
            fn_kwargs={"columns": columns, "counts": counts},
            batched=True,
            batch_size=BATCH_ROWS,
            remove_columns=serialised.column_names,
            features=arrow_column.features(columns),
            load_from_cache_file=options.get("load_from_cache_file", True) or not is_master(),
            desc="Storing rows",
        )


def _deserialise(batch: Batch, columns: list[str], counts: BoxCounts) -> Batch:
    rows = [_row(cell, boxes, counts) for cell, boxes in zip(batch[ROW], batch[BOXES], strict=True) if cell]
    return {name: [arrow_column.encode(row.get(name)) for row in rows] for name in columns}


def _stream(serialised: IterableDataset, columns: tuple[str, ...], skip: Skip) -> Iterator[Record]:
    """Reads a batch ahead, so that the first rows' boxes are not judged alone."""
    waiting = iter(serialised)
    counts: BoxCounts = {}
    while batch := list(islice(waiting, BATCH_ROWS)):
        _count_boxes((each[BOXES] for each in batch), counts)
        for each in batch:
            if each[FAULT]:
                skip(_error(each[FAULT]))
            else:
                row = _row(each[ROW], each[BOXES], counts)
                yield {name: row.get(name) for name in columns}


def _count_boxes(cells: Iterable[str], counts: BoxCounts) -> BoxCounts:
    for file, boxes in map(json.loads, filter(None, cells)):
        counts.setdefault(file, rules.BoxCount()).add(boxes)
    return counts


def _row(cell: str, boxes_cell: str, counts: BoxCounts) -> Record:
    row: Record = arrow_column.decode(cell)
    if boxes_cell:
        file, boxes = json.loads(boxes_cell)
        if any(len(box) == 4 for box in boxes):
            records.add_fault(row, counts[file].faults())
    return row


def _error(fault: str) -> RowError:
    cause, detail, remedy, origin = json.loads(fault)
    return RowError(cause, detail, remedy, Origin.of({ORIGIN_KEY: origin}))


def _serialise(
    preprocessor: RowPreprocessor, auto_mapping: bool, batched_row: Batch, *, cache_format: int, **options: Any
) -> Batch:
    """`cache_format` is only part of the cache's key."""
    batch = {name.removeprefix("__@"): values for name, values in dict(batched_row).items()}
    if KEPT_SOLUTION in batch and HIDDEN_SOLUTION in batch:
        batch["solution"] = batch.pop(HIDDEN_SOLUTION)
    outcomes: list[tuple[str, Record | RowError]]
    if type(preprocessor).batched_preprocess is not RowPreprocessor.batched_preprocess:
        # It needs whole batches, as KTO's does. Unless it passes the origins on, their order is all there is to go by.
        rows = preprocessor.batched_to_rows(preprocessor.batched_preprocess(dict(batch), **options))
        origins = batch[ORIGIN_KEY] if len(rows) == len(batch[ORIGIN_KEY]) else [""] * len(rows)
        outcomes = list(zip(origins, rows, strict=True))
    else:
        with _without_advice():
            outcomes = list(_row_by_row(preprocessor, auto_mapping, batch, options))
    cells = [_cells(origin, outcome) for origin, outcome in outcomes]
    return {name: [each[index] for each in cells] for index, name in enumerate((ROW, COLUMNS, FAULT, BOXES))}


def _cells(origin: str, outcome: Record | RowError) -> tuple[str, str, str, str]:
    if isinstance(outcome, RowError):
        return "", "[]", json.dumps([outcome.cause, outcome.detail, outcome.remedy, origin]), ""
    row = {ORIGIN_KEY: origin, **records.without_nulls(outcome)}
    boxes = row.pop(BOXES, None)
    of_file = json.dumps([origin.rpartition(":")[0], boxes], default=float) if boxes else ""
    return arrow_column.encode(row) or "", json.dumps(list(row)), "", of_file


def _row_by_row(
    preprocessor: RowPreprocessor, auto_mapping: bool, batch: Batch, options: Record
) -> Iterator[tuple[str, Record | RowError]]:
    """Our steps go between the preprocessor's own and ms-swift's checks, which drop keys and reorder boxes."""
    checking = copy.copy(preprocessor)
    checking.preprocess = partial(_convert, preprocessor, _aliases(preprocessor) if auto_mapping else {})
    for row in preprocessor.batched_to_rows(batch):
        origin = row[ORIGIN_KEY]
        try:
            one = {name: [value] for name, value in row.items()}
            results = preprocessor.batched_to_rows(checking.batched_preprocess(one, **{**options, "strict": True}))
        except SetupError:
            raise
        except Exception as error:
            yield origin, error if isinstance(error, RowError) else _in_words(error, preprocessor, row)
        else:
            filtered = RowError(FILTERED, f"{type(preprocessor).__name__} returned nothing for the row.")
            yield from ((origin, result) for result in results or [filtered])


def _aliases(preprocessor: RowPreprocessor) -> dict[str, str]:
    """Alpaca joins its instruction and its input, so neither stands for the query."""
    aliases = {name.lower(): target for name, target in {**_MESSAGES.columns, **preprocessor.columns}.items()}
    if isinstance(preprocessor, AlpacaPreprocessor):
        return {name: target for name, target in aliases.items() if target != "query"}
    return aliases


def _convert(preprocessor: RowPreprocessor, aliases: dict[str, str], given: Record) -> list[Record]:
    """The rows that one record gives, in ms-swift's standard layout."""
    if type(preprocessor) in STOCK:
        row = layouts.convert(given, aliases)
        if isinstance(preprocessor, MessagesPreprocessor) and "messages" not in row:
            raise layouts.unknown(given)
        if "messages" in row and not isinstance(preprocessor, MessagesPreprocessor):
            preprocessor = _MESSAGES
    else:
        row = layouts.parse_cells(given)
        # The column is there for every row as soon as one has it, and ms-swift takes a null for a fault.
        if row.get("rejected_response") is None:
            row.pop("rejected_response", None)
    had_messages = bool(row.get("messages"))
    results = preprocessor.preprocess(before_swift(row) if isinstance(preprocessor, MessagesPreprocessor) else row)
    results = [results] if isinstance(results, dict) else results or []
    lacks_messages = not results and not had_messages and isinstance(preprocessor, MessagesPreprocessor)
    if lacks_messages or any("messages" in result and not result["messages"] for result in results):
        raise layouts.unknown(given)
    finished = [_finished(result) if "messages" in result else result for result in results]
    return [_with_source(row, given, aliases) for row in finished]


def _with_source(row: Record, given: Record, aliases: dict[str, str]) -> Record:
    """Keep the columns that became messages, which rewards and scores know by their own names."""
    source = {}
    for name, value in given.items():
        is_text = aliases.get(name.lower(), name) in TEXT_COLUMNS and not parts.is_conversation(value)
        if is_text and name not in row:
            source[name] = value
    return {**row, SOURCE_KEY: source} if source and not row.get(SOURCE_KEY) else row


def _finished(result: Record) -> Record:
    row = with_span_columns(parts.flatten(result))
    records.add_fault(row, unused.faults(row, RowPreprocessor.standard_keys))
    records.add_notes(row, unused.missing_reply(row, RowPreprocessor.standard_keys))
    if row.get("objects") is not None:
        row["objects"] = rules.with_boxes(row["objects"])
        row[BOXES] = copy.deepcopy(row["objects"]["bbox"])
    return row


def _in_words(error: Exception, preprocessor: RowPreprocessor, row: Record) -> RowError:
    """An exception's text is shown only where it comes from the user's own code."""
    text = str(error)[:300]
    if isinstance(error, AssertionError) and text.startswith("message: "):
        detail = f"A message has no content, or an unknown role: {text.removeprefix('message: ')}."
        return RowError("malformed_row", detail, f"Give it text and one of the roles {rules.ROLES}.")
    if text.startswith("rejected_response: "):
        return layouts.same_replies()
    if type(preprocessor) in STOCK:
        return layouts.unknown(row, "The row's messages are in no layout that can be read.")
    detail = f"{type(preprocessor).__name__} fails on the row ({type(error).__name__}: {text})."
    return RowError("malformed_row", layouts.unknown(row, detail).detail, "Mend the row or the preprocessor.")


@contextmanager
def _without_advice() -> Iterator[None]:
    """ms-swift advises `strict=False` with each error that it is asked to raise."""

    def wanted(record: logging.LogRecord) -> bool:
        return "strict=False" not in str(record.msg)

    get_logger().addFilter(wanted)
    try:
        yield
    finally:
        get_logger().removeFilter(wanted)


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
