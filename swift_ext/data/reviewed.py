"""Reads the table that `swift-ext label` writes, with the corrections that a person has made in it."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from swift_ext.data.cells import from_cell
from swift_ext.data.file_tree import kind_of
from swift_ext.data.records import Record
from swift_ext.errors import FILTERED, RowError
from swift_ext.metrics.documents import Document, documents
from swift_ext.nesting import parse_nested

COLUMNS = ("file", "question", "answer", "confidence", "review")
"""Every table has these first."""
OPTIONAL_COLUMNS = ("page", "error", "source", "prompt", "probabilities", "model_answer")
"""`prompt` is the whole row, where a file and a question are not all of it. `model_answer` shows what was corrected."""
PROMPT_KEYS = ("messages", "images", "videos", "tools", "objects", "chat_template_kwargs")
CONFIDENCE = "_confidence"
"""Follows the name of a field's column in that of its confidence."""
RESERVED = (*COLUMNS, *OPTIONAL_COLUMNS, *PROMPT_KEYS, "audios", "system", "solution")

FieldPath = tuple[str, ...]
_ABSENT = object()


def is_reviewed(row: Record) -> bool:
    """Whether the row is a line of such a table."""
    names = {_plain(name) for name, value in row.items() if value is not None}
    has_ours = {"file", "question", "answer"} <= names and bool({"confidence", "review"} & names)
    return has_ours and not names & {"messages", "images", "videos"}


def _plain(name: str) -> str:
    """A column's name, whether it is written as shop_name or as Shop Name."""
    return re.sub(r"[ _-]", "_", name.lower())


def without_guards(row: Record) -> Record:
    """A CSV line with the text of its cells, and of its columns' names."""
    return {from_cell(name): from_cell(cell) if isinstance(cell, str) else cell for name, cell in row.items()}


def object_in(answer: str) -> Document | None:
    """The JSON object that an answer consists of, bar a code fence."""
    found = next(documents(answer), None)
    around = answer[: found.start] + answer[found.end :] if found else ""
    is_all = "".join(around.split()) in ("", "``````", "```json```")
    return found if found and isinstance(found.value, dict) and is_all else None


def column_of(path: FieldPath) -> str:
    """The name of a field's column: its keys with dots between, after `answer.` if the name is taken."""
    name = ".".join(path)
    is_taken = (
        _plain(name) in RESERVED or _plain(name).endswith(CONFIDENCE) or name.startswith(("answer.", "swift_ext_"))
    )
    return f"answer.{name}" if is_taken or not name or name != name.strip() else name


def fields_of(value: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Each field of an object that is no object with fields itself. A list is one field."""
    for key, each in value.items():
        if isinstance(each, dict) and each:
            yield from fields_of(each, (*path, key))
        else:
            yield (*path, key), each


def as_row(given: Record) -> Record:
    """The line as a row with `messages`. Columns that the person has added stay."""
    line = {_plain(name) if _plain(name) in RESERVED else name: value for name, value in given.items()}
    original = object_in(_text(line.get("model_answer") or line.get("answer")))
    before = {column_of(path): (path, value) for path, value in fields_of(original.value)} if original else {}
    spellings, names = {_plain(column): column for column in before}, set(map(_plain, line))
    cells = {}
    for name in list(line):
        if _plain(name) in spellings or _plain(name) + CONFIDENCE in names:
            cells[name if name in before else spellings.get(_plain(name), name)] = line.pop(name)
    ours = {*COLUMNS, *OPTIONAL_COLUMNS, *(name for name in line if _plain(name).endswith(CONFIDENCE))}
    answer = _corrected(line, before, cells) if original else _text(line.get("answer"))
    if not answer.strip() and line.get("error"):
        raise RowError(FILTERED, f"The line has no answer, since labelling failed: {line['error']}", "Write one.")
    row = _prompt(line)
    row["messages"] = [*row["messages"], {"role": "assistant", "content": answer}]
    return {**{name: value for name, value in line.items() if name not in ours}, **row}


def _prompt(line: Record) -> Record:
    if prompt := line.get("prompt"):
        row = _as_json(prompt) if isinstance(prompt, str) else prompt
        if not isinstance(row, dict) or not isinstance(row.get("messages"), list):
            raise RowError("bad_json", "The column prompt is not as `swift-ext label` wrote it.", "Restore the cell.")
        return dict(row)
    if not (question := _text(line.get("question"))).strip():
        raise RowError("no_question", "The line has no question.", "Restore it, or remove the line.")
    row = {"messages": [{"role": "user", "content": question}]}
    if file := _text(line.get("file")):
        entry = {"path": file, "page": line["page"]} if line.get("page") else file
        row["videos" if kind_of(file) == "video" else "images"] = [entry]
    return row


def _corrected(line: Record, before: Mapping[str, tuple[FieldPath, object]], cells: Record) -> str:
    """The answer, with each field that was corrected in its own cell. `before` has the model's fields, by column."""
    answer = _text(line.get("answer"))
    written = object_in(answer)
    now = dict(fields_of(written.value)) if written else {}
    document: Any = copy.deepcopy(written.value) if written else {}
    for column, cell in cells.items():
        path, old = before.get(column, (tuple(column.removeprefix("answer.").split(".")), _ABSENT))
        new = _value(column, cell, old)
        if new == old or new == now.get(path, _ABSENT):
            continue
        if not written or not line.get("model_answer") or now.get(path, _ABSENT) != old:
            detail = f"The column {column} says {new!r:.80}, and the column answer says otherwise."
            raise RowError("conflicting_correction", detail, "Make the two agree.")
        holder = document
        for key in path[:-1]:
            if not isinstance(holder.get(key), dict):
                holder[key] = {}
            holder = holder[key]
        holder[path[-1]] = new
    if not written or document == written.value:
        return answer
    return (
        answer[: written.start] + _written_like(answer[written.start : written.end], document) + answer[written.end :]
    )


def _value(column: str, cell: object, old: object) -> object:
    """What a field's cell says, in the type that the field had."""
    if cell is None or cell == "":
        return old if old is _ABSENT else "" if isinstance(old, str) else None
    if not isinstance(cell, str) or isinstance(old, str):
        return cell
    value = _as_json(cell.lower() if cell.lower() in ("true", "false") else cell)
    if value is not _ABSENT:
        return value
    if old is None or old is _ABSENT:
        return cell
    detail = f"The column {column} says {cell!r:.80}, where the model had {json.dumps(old)[:80]}."
    raise RowError(
        "bad_json", detail, "Write it as JSON, with a point in a number. For text, correct the column answer."
    )


def _written_like(original: str, document: object) -> str:
    """JSON in the layout of `original`, so that corrected rows teach the same form as the others."""
    second_line = original.partition("\n")[2]
    if indent := second_line[: len(second_line) - len(second_line.lstrip(" \t"))]:
        return json.dumps(document, ensure_ascii=False, indent=indent)
    return json.dumps(document, ensure_ascii=False, separators=None if '": ' in original else (",", ":"))


def _as_json(text: str) -> Any:
    try:
        return parse_nested(json.loads, text)
    except json.JSONDecodeError:
        return _ABSENT


def _text(cell: object) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    return json.dumps(cell, ensure_ascii=False)
