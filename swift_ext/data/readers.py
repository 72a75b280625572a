"""Reads the records of a JSONL, JSON, CSV, Parquet or WebDataset file as people save it, each with its origin.

No type is inferred: a value is what the file says, and every CSV cell is text.
"""

from __future__ import annotations

import csv
import gzip
import json
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterable
from itertools import chain, groupby, islice
from typing import Any, TextIO

from swift_ext.data.records import FORMATS, INDEXED_SUFFIX, TAR_SUFFIXES, FileError, Outcomes, Record
from swift_ext.errors import ORIGIN_KEY, Origin, RowError
from swift_ext.nesting import check_nesting, too_deep

DELIMITERS = ",;\t|"
_SIGNATURES = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"version https://git-lfs": "a Git LFS pointer",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_MEMBER = re.compile(r"((?:.*/)?[^./]+)\.[^/]+")
"""A file in a shard, and its record's key. Hidden files, such as macOS adds, do not match."""
_SPACE = " \t\r\n\ufeff\x1a\0"
"""Also the byte-order mark of a file that was appended, and the end marks of old tools."""


def read(path: str) -> Outcomes:
    """Each record, with its origin under `ORIGIN_KEY`, or the error of one that is broken."""
    try:
        yield from _by_format(path)
    except (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError) as error:
        raise _unreadable(path, f"The archive is damaged or cut short ({error}).", "Copy or make it again.") from error
    except (OSError, UnicodeError) as error:
        raise _unreadable(path, f"The file cannot be read ({error}).", "Save it again, as UTF-8.") from error


def _by_format(path: str) -> Outcomes:
    with open(path, "rb") as file:
        opener = gzip.open if file.read(2) == b"\x1f\x8b" else open
    with opener(path, "rb") as file:
        start = file.read(32)
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            raise _unreadable(path, f"The file is {kind}.", f"Give the data itself as {FORMATS}.")
    name = path.lower()
    if name.endswith(TAR_SUFFIXES):
        yield from _shard(path)
    elif start.startswith(b"PAR1") or name.endswith(".parquet"):
        yield from _parquet(path)
    else:
        with opener(path, "rt", encoding=json.detect_encoding(start), errors="surrogateescape") as text:
            yield from (_table if name.removesuffix(".gz").endswith((".csv", ".tsv")) else _json)(path, text)


def _unreadable(path: str, detail: str, remedy: str, line: int = 1) -> FileError:
    return FileError("unreadable_dataset", detail, remedy, Origin(path, line))


def _not_utf8(text: str, origin: Origin) -> RowError | None:
    if not (found := _UNDECODED.search(text)):
        return None
    detail = f"The byte 0x{ord(found[0]) & 0xFF:02X} is not UTF-8."
    return RowError("bad_encoding", detail, "Save the file as UTF-8 (in Excel: CSV UTF-8).", origin)


def _record(value: Any, origin: Origin) -> Record | RowError:
    try:
        check_nesting(value)
    except RowError:
        return too_deep(origin)
    if not isinstance(value, dict):
        detail = f"The record is {json.dumps(value)[:60]}, which is no JSON object."
        return RowError("malformed_row", detail, 'Write each row as {"messages": [...]}.', origin)
    # pandas writes NaN for a missing value, and only NaN differs from itself.
    return {**{key: None if each != each else each for key, each in value.items()}, ORIGIN_KEY: str(origin)}


def _json(path: str, text: TextIO) -> Outcomes:
    """The content decides between lines and one document, since people mix up the two extensions."""
    first, second = islice(chain(filter(None, (line.strip(_SPACE) for line in text)), ("", "")), 2)
    text.seek(0)
    if first.startswith("["):
        is_document = not second or not first.endswith("]")
    else:
        is_document = first.startswith("{") and not first.endswith("}") and not second.startswith("{")
    return _document(path, text.read()) if is_document and (second or first[0] == "[") else _lines(path, text)


def _lines(path: str, lines: Iterable[str]) -> Outcomes:
    for number, line in enumerate(lines, 0 if path.endswith(INDEXED_SUFFIX) else 1):
        if not (line := line.strip(_SPACE)):
            continue
        origin = Origin(path, number)
        try:
            yield _not_utf8(line, origin) or _record(json.loads(line), origin)
        except RecursionError:
            yield too_deep(origin)
        except ValueError as error:
            remedy = "Write one whole JSON object on each line, with double quotes and no trailing comma."
            yield RowError("bad_json", f"The line {_start(line)} is not JSON ({_where(error)}).", remedy, origin)


def _start(line: str) -> str:
    return repr(line if len(line) <= 30 else f"{line[:27]}...")


def _where(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    return f"{error.msg.removesuffix(' at')} at column {error.colno}"


def _document(path: str, text: str) -> Outcomes:
    """An array of objects, or objects that each take several lines."""
    decoder, gap, number = json.JSONDecoder(), re.compile(f"[{_SPACE},]*"), 0
    text = text.rstrip(_SPACE)
    place, end = len(text) - len(text.lstrip(_SPACE)), len(text)
    if is_array := text[place] == "[":
        place, end = place + 1, end - text.endswith("]")
    while (found := gap.match(text, place)) and (start := found.end()) < end:
        number += 1
        try:
            value, place = decoder.raw_decode(text, start)
        except RecursionError:
            deep = too_deep()
            raise FileError(deep.cause, deep.detail, deep.remedy, Origin(path, number)) from None
        except ValueError as error:
            line = getattr(error, "lineno", text.count("\n", 0, start) + 1)
            detail = f"Line {line} of the file is not JSON ({_where(error)}), so no later record can be read."
            raise FileError("bad_json", detail, "Mend it, or save as JSONL.", Origin(path, number)) from error
        yield _not_utf8(text[start:place], Origin(path, number)) or _record(value, Origin(path, number))
    if is_array and end == len(text):
        detail = "The file ends before its array does."
        raise FileError("bad_json", detail, "Copy or save it again.", Origin(path, number + 1))


def _table(path: str, text: TextIO) -> Outcomes:
    csv.field_size_limit(2**31 - 1)
    head = next((line for line in text if line.strip(_SPACE + DELIMITERS)), "").lstrip("\ufeff")
    if declared := re.fullmatch(r"sep=(.)\n", head):
        delimiter, head = declared[1], ""
    else:
        delimiter = max(DELIMITERS, key=re.sub(r'"[^"]*"', "", head).count)
    spaced = f"{delimiter} " in head
    parsed = csv.reader(chain([head], text), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    # In a table of one column, `""` is how an empty cell is written.
    empty_cell = [""] if delimiter not in head and not declared else None
    rows = (cells for cells in parsed if "".join(cells).strip(_SPACE) or (head and cells == empty_cell))
    number = 0
    try:
        names = [name.strip() for name in next(rows, [])]
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise _unreadable(path, f"The header names the column {repeated[0]!r} twice.", "Rename or remove one.")
        for number, cells in enumerate(rows, 1):
            yield _not_utf8("".join(cells), Origin(path, number)) or _cells(names, cells, Origin(path, number))
    except csv.Error as error:
        detail = f"The quotes in this record do not pair up ({error}), so no later record can be read."
        remedy = 'Put the cell in quotes, and double each quote within it: "a ""b"" c".'
        raise FileError("bad_csv", detail, remedy, Origin(path, number + 1)) from error


def _cells(names: list[str], cells: list[str], origin: Origin) -> Record | RowError:
    if "".join(cells[len(names) :]).strip(_SPACE):
        detail = f"The record has {len(cells)} cells, and the header has {len(names)}: {', '.join(names)[:200]}."
        return RowError("bad_csv", detail, "Put the header first, and quote cells that hold the delimiter.", origin)
    # Only the first column may have no name: pandas writes its index there.
    if any(cell.strip() and not name for name, cell in zip(names[1:], cells[1:], strict=False)):
        detail = f"The record has a cell in a column that the header does not name: {', '.join(names)[:200]}."
        return RowError("bad_csv", detail, "Name every column in the first row, with no title above it.", origin)
    if [cell.strip(" \ufeff") for cell in cells] == names:
        return RowError("bad_csv", "The record repeats the header.", "Remove it.", origin)
    # A blank cell gives no system prompt, where an empty string would switch the default one off.
    given = {name: cell for name, cell in zip(names, cells, strict=False) if name and (cell or name != "system")}
    return _record(given, origin)


def _parquet(path: str) -> Outcomes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def plain(value: Any, kind: Any) -> Any:
        """Arrow gives every struct the fields of all the others, as nulls."""
        if value is None:
            return None
        if isinstance(kind, pa.JsonType):
            return json.loads(value)
        if pa.types.is_struct(kind):
            return {each.name: plain(value[each.name], each.type) for each in kind if value[each.name] is not None}
        if pa.types.is_map(kind):
            return {key: plain(each, kind.item_type) for key, each in value}
        return [plain(each, kind.value_type) for each in value] if isinstance(value, list) else value

    try:
        with pq.ParquetFile(path) as file:
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(batch_size=64))
            kinds = {each.name: each.type for each in file.schema_arrow}
            for number, row in enumerate(rows, 1):
                origin = Origin(path, number)
                try:
                    yield _record({name: plain(row[name], kind) for name, kind in kinds.items()}, origin)
                except RecursionError:
                    yield too_deep(origin)
    except (pa.ArrowException, ValueError) as error:
        raise _unreadable(path, f"The file is not whole Parquet ({error}).", "Copy or save it again.") from error


def _shard(path: str) -> Outcomes:
    """A WebDataset shard: neighbouring files that share a name up to its first dot are one record.

    `datasets` refuses a shard whose records differ in their files, and stops at the first file that it cannot parse.
    """
    with tarfile.open(path) as archive:
        members = (each for each in archive if each.isfile() and _MEMBER.fullmatch(each.name))
        for number, (key, files) in enumerate(groupby(members, lambda each: _MEMBER.sub(r"\1", each.name)), 1):
            origin = Origin(path, number)
            record: Record = {"__key__": key}
            try:
                for member in files:
                    content = archive.extractfile(member)
                    record[member.name[len(key) + 1 :].lower()] = _member(
                        member.name, content.read() if content else b""
                    )
            except UnicodeError:
                yield RowError("bad_encoding", f"{member.name} is not UTF-8.", "Save it as UTF-8.", origin)
            except RecursionError:
                yield too_deep(origin)
            except ValueError as error:
                yield RowError("bad_json", f"{member.name} is not JSON ({_where(error)}).", "Mend it.", origin)
            else:
                yield _record(record, origin)
        # tarfile takes a header that is cut or damaged for the end of the archive.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("no end mark")


def _member(name: str, data: bytes) -> object:
    extension = name.rpartition(".")[2].lower()
    if extension == "json":
        return json.loads(data)
    if extension in ("txt", "text", "cls"):
        return data.decode(json.detect_encoding(data))
    return {"bytes": data, "path": name}
