"""Turns records into ms-swift's standard rows with one of its preprocessors, and says why a record gives none."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from swift.dataset import AlpacaPreprocessor, MessagesPreprocessor, ResponsePreprocessor, RowPreprocessor
from swift.utils import get_logger

from swift_ext.bridge.patches import is_refusal
from swift_ext.data import layouts, parts, records, rules, unused
from swift_ext.data.form import check_form
from swift_ext.data.messages import before_swift
from swift_ext.data.options import with_span_columns
from swift_ext.data.records import Record
from swift_ext.errors import FILTERED, ORIGIN_KEY, SOURCE_KEY, RowError, SetupError

ColumnBatch = dict[str, list[Any]]
Outcome = tuple[str, Record | RowError]
"""A record's origin, and a row that it gives or else its error."""

GIVEN_BOXES = "swift_ext_boxes"
"""The key of a row's boxes as they were given, before ms-swift puts their corners in order."""
TEXT_COLUMNS = ("query", "response", "system", "instruction", "input", "output", "label")
STOCK = (MessagesPreprocessor, AlpacaPreprocessor, ResponsePreprocessor)
"""The preprocessors that ms-swift chooses by itself. Any other knows its own layout."""
_MESSAGES = MessagesPreprocessor()


def convert_batch(
    preprocessor: RowPreprocessor, auto_mapping: bool, batch: ColumnBatch, options: Record
) -> list[Outcome]:
    """What becomes of each record. With `auto_mapping`, columns such as `question` stand for ms-swift's own."""
    if type(preprocessor).batched_preprocess is RowPreprocessor.batched_preprocess:
        with _without_advice():
            return list(_row_by_row(preprocessor, auto_mapping, batch, options))
    # It needs whole batches, as KTO's does. Unless it passes the origins on, their order is all there is to go by.
    rows = preprocessor.batched_to_rows(preprocessor.batched_preprocess(dict(batch), **options))
    origins = batch[ORIGIN_KEY] if len(rows) == len(batch[ORIGIN_KEY]) else [""] * len(rows)
    return list(zip(origins, rows, strict=True))


def _row_by_row(
    preprocessor: RowPreprocessor, auto_mapping: bool, batch: ColumnBatch, options: Record
) -> Iterator[Outcome]:
    """Our steps go between the preprocessor's own and ms-swift's checks, which drop keys and reorder boxes."""
    checking = copy.copy(preprocessor)
    checking.preprocess = partial(_convert, preprocessor, _aliases(preprocessor) if auto_mapping else {})
    for row in preprocessor.batched_to_rows(batch):
        origin = row[ORIGIN_KEY]
        try:
            one = {name: [value] for name, value in row.items()}
            results = preprocessor.batched_to_rows(checking.batched_preprocess(one, **{**options, "strict": True}))
        except RowError as error:
            yield origin, error
        except (AssertionError, ValueError) as error:
            if not is_refusal(error):
                raise
            yield origin, _in_words(error, preprocessor, row)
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
    if isinstance(preprocessor, MessagesPreprocessor):
        row = before_swift(row)
    try:
        results = preprocessor.preprocess(row)
    except (RowError, SetupError):
        raise
    except Exception as error:
        # None of this code is ours, and it meets the row before its form can be checked.
        raise _in_words(error, preprocessor, given) from error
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
    check_form(result)
    row = with_span_columns(parts.flatten(result))
    records.add_fault(row, unused.faults(row, RowPreprocessor.standard_keys))
    records.add_notes(row, unused.missing_reply(row, RowPreprocessor.standard_keys))
    if row.get("objects") is not None:
        row["objects"] = rules.with_boxes(row["objects"])
        row[GIVEN_BOXES] = copy.deepcopy(row["objects"]["bbox"])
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
