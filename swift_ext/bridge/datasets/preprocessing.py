"""Takes rows through ms-swift's preprocessors with their origins, and names each one that does not come out.

A preprocessor's `map` writes one serialised record for each outcome, failures included. So Arrow never sees a row's
shape, and a warm cache names the same rows as a cold one.
"""

from __future__ import annotations

import ast
import copy
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

from datasets import IterableDataset
from swift.dataset import MessagesPreprocessor, RowPreprocessor
from swift.utils import get_logger, is_master, safe_ddp_context

from swift_ext.bridge.datasets.skipping import FILTERED, SKIP, Skip
from swift_ext.data import arrow_column
from swift_ext.data.records import FileError, Record
from swift_ext.errors import ORIGIN_KEY, Origin, RowError, SetupError

Batch = dict[str, list[Any]]

ROW, COLUMNS, FAULT = "swift_ext_row", "swift_ext_columns", "swift_ext_fault"
STRUCTURED = ("messages", "images", "videos", "audios", "objects", "tools", "chat_template_kwargs")
"""Endings of the columns that hold lists or objects, which a CSV cell can only spell out."""
ROLES = "system, user, assistant, tool_call and tool_response"
REMEDY = "Compare it with the row shapes in docs/data.md, or map your columns with --columns."


def unseal_rows(original: Callable[..., Any], self: Any, dataset: Any, **options: Any) -> Any:
    skip = SKIP.get()
    if skip is None or ORIGIN_KEY not in (dataset.features or ()):
        return original(self, dataset, **options)
    if options.get("num_proc", 1) == 1:
        # For 1, `datasets` starts a pool of one process, and replaces `os.environ` with a copy.
        options["num_proc"] = None
    serialising = copy.copy(self)
    serialising.batched_preprocess = partial(_serialise, self)
    serialised = original(serialising, dataset, **options)
    if isinstance(serialised, IterableDataset):
        # A stream's columns must be declared before any row is seen.
        columns = list(dict.fromkeys([*RowPreprocessor.standard_keys, *dataset.features]))
        given = {"serialised": serialised, "columns": tuple(columns), "skip": skip}
        return IterableDataset.from_generator(_stream, arrow_column.features(columns), given)
    for fault in filter(None, serialised.unique(FAULT) if len(serialised) else ()):
        skip(_error(fault))
    columns = list(
        dict.fromkeys(chain.from_iterable(map(json.loads, serialised.unique(COLUMNS) if len(serialised) else ())))
    )
    if not columns and len(dataset):
        origin = Origin.of(dataset.select_columns(ORIGIN_KEY)[0])
        raise FileError("no_rows", "No row of the dataset is usable.", REMEDY, origin)
    with safe_ddp_context(None, True):
        return serialised.map(
            _deserialise,
            fn_kwargs={"columns": columns},
            batched=True,
            remove_columns=serialised.column_names,
            features=arrow_column.features(columns),
            load_from_cache_file=options.get("load_from_cache_file", True) or not is_master(),
            desc="Storing rows",
        )


def _deserialise(batch: Batch, columns: list[str]) -> Batch:
    rows = [arrow_column.decode(row) for row in batch[ROW] if row]
    return {name: [arrow_column.encode(row.get(name)) for row in rows] for name in columns}


def _stream(serialised: Any, columns: tuple[str, ...], skip: Skip) -> Iterator[Record]:
    for each in serialised:
        if each[FAULT]:
            skip(_error(each[FAULT]))
        else:
            row = arrow_column.decode(each[ROW])
            yield {name: row.get(name) for name in columns}


def _error(fault: str) -> RowError:
    cause, detail, remedy, origin = json.loads(fault)
    return RowError(cause, detail, remedy, Origin.of({ORIGIN_KEY: origin}))


def _serialise(preprocessor: Any, batched_row: Batch, **options: Any) -> Batch:
    batch = {name.removeprefix("__@"): values for name, values in dict(batched_row).items()}
    outcomes: list[tuple[str, str, str]] = []

    def keep(row: Record, origin: str) -> None:
        row = {ORIGIN_KEY: origin, **{name: value for name, value in row.items() if value is not None}}
        outcomes.append((arrow_column.encode(row) or "", json.dumps(list(row)), ""))

    if type(preprocessor).batched_preprocess is not RowPreprocessor.batched_preprocess:
        # It needs whole batches, as KTO's does. Unless it passes the origins on, their order is all there is to go by.
        rows = preprocessor.batched_to_rows(preprocessor.batched_preprocess(dict(batch), **options))
        origins = batch[ORIGIN_KEY] if len(rows) == len(batch[ORIGIN_KEY]) else [""] * len(rows)
        for row, origin in zip(rows, origins, strict=True):
            keep(row, origin)
    else:
        run = partial(preprocessor.batched_preprocess, **{**options, "strict": True})
        with _without_advice():
            for row, origin in zip(preprocessor.batched_to_rows(batch), batch[ORIGIN_KEY], strict=True):
                try:
                    for result in _preprocess(run, preprocessor, row):
                        keep(result, origin)
                except RowError as error:
                    outcomes.append(("", "[]", json.dumps([error.cause, error.detail, error.remedy, origin])))
    return {name: [outcome[index] for outcome in outcomes] for index, name in enumerate((ROW, COLUMNS, FAULT))}


def _preprocess(run: Any, preprocessor: Any, row: Record) -> list[Record]:
    given = [name for name, value in row.items() if value is not None and name != ORIGIN_KEY]
    # The column is there for every row as soon as one has it, and ms-swift takes a null for a fault.
    if row.get("rejected_response") is None:
        row.pop("rejected_response", None)
    row = {name: _parsed(name, value) for name, value in row.items()}
    try:
        results = preprocessor.batched_to_rows(run({name: [value] for name, value in row.items()}))
    except (RowError, SetupError):
        raise
    except Exception as error:
        found = f"{type(error).__name__}: {str(error)[:300]}"
        if found.startswith("AssertionError: message: "):
            detail = f"A message has no content, or an unknown role: {found.partition('message: ')[2]}."
            raise RowError("malformed_row", detail, f"Give it text and one of the roles {ROLES}.") from error
        detail = f"{type(preprocessor).__name__} fails on the row ({found}). Its columns: {', '.join(given)}."
        raise RowError("malformed_row", detail, REMEDY) from error
    if not results and isinstance(preprocessor, MessagesPreprocessor) and not row.get("messages"):
        raise RowError("malformed_row", f"The row has no messages. Its columns: {', '.join(given)}.", REMEDY)
    if not results:
        raise RowError(FILTERED, f"{type(preprocessor).__name__} returned nothing for the row.")
    return list(results)


def _parsed(name: str, value: Any) -> Any:
    """Lists, objects and a KTO label, where they are given as text. Python's spelling is what pandas writes."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if name == "label":
        return {"true": True, "1": True, "false": False, "0": False, "": None}.get(text.lower(), value)
    if not name.endswith(STRUCTURED):
        return value
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return text or None
    try:
        return json.loads(text)
    except ValueError as error:
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError):
            detail = f"The column {name} is not JSON ({error})."
            raise RowError("bad_json", detail, "Write it as JSON, with double quotes.") from error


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


def keep_origin(original: Callable[..., Any], dataset: Any) -> Any:
    if ORIGIN_KEY not in (dataset.features or ()):
        return original(dataset)
    kept = [name for name in (*RowPreprocessor.standard_keys, ORIGIN_KEY) if name in dataset.features]
    return dataset.select_columns(kept)
