"""Turns the columns that other tools write into those that ms-swift's preprocessors read.

ms-swift decides by a file's columns, and gives up on a name that two of them claim. Here each row decides.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from swift_ext.data import entries, reviewed, unused
from swift_ext.data.answers import as_votes, commonest_first, is_list_of_texts, listed_in_cell
from swift_ext.data.pages import take_page_column
from swift_ext.data.parts import is_conversation
from swift_ext.data.records import KEPT_SOLUTION, Message, Record, add_fault, describe, own_columns, without_nulls
from swift_ext.errors import ORIGIN_KEY, RowError
from swift_ext.nesting import parse_nested

STRUCTURED = {
    f"{side}{name}"
    for side in ("", "rejected_", "positive_", "negative_", "teacher_")
    for name in ("messages", "images", "videos", "audios", "objects", "tools", "chat_template_kwargs")
}
"""The columns that hold lists or objects, which a CSV cell can only spell out."""
REMEDY = (
    'Write each row as {"messages": [{"role": "user", "content": ...}, ...], "images": [...]}, or name your columns: '
    '--columns \'{"COLUMN": "query", "OTHER": "response", "THIRD": "images"}\'.'
)
_FROM_TABLE = re.compile(r"\.[ct]sv(\.gz)?:\d+$", re.IGNORECASE)
_EXCHANGE = ("user", "assistant")
_QUESTION_COLUMNS = ("query", "instruction", "input", "history")
_ANSWER_COLUMNS = ("answers", "answer", "solution", KEPT_SOLUTION, "label")
_TURN_COLUMNS = (
    *("query", "prompt", "question", "response", "completion", "answer", "output"),
    *("chosen", "rejected", "rejected_response", "texts"),
)
"""These hold text or messages. Only in CSV can text be the spelling of messages."""


def parse_cells(row: Record) -> Record:
    """The row with lists and objects in place of their spelling. Python's spelling is what pandas writes."""
    return {name: _parsed(name, value) if name in STRUCTURED else value for name, value in row.items()}


def parse_table_cells(given: Record) -> Record:
    """The row with the answers and messages that its CSV cells spell. In any other format, such a text is text."""
    row = dict(given)
    if _FROM_TABLE.search(row.get(ORIGIN_KEY) or ""):
        if reviewed.is_reviewed(row):
            return reviewed.without_guards(row)
        for name, cell in given.items():
            if name in _TURN_COLUMNS and _spells_turns(cell):
                row[name] = _parsed(name, cell)
            elif name in _ANSWER_COLUMNS:
                row[name] = listed_in_cell(cell, json_too=name == "answers")
    return row


def _parsed(name: str, value: object) -> Any:
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return text or None
    try:
        return parse_nested(json.loads, text)
    except json.JSONDecodeError as error:
        try:
            return parse_nested(ast.literal_eval, text)
        except RowError:
            raise
        except (ValueError, SyntaxError, TypeError, MemoryError):
            detail = f"The column {name} is not JSON ({error})."
            raise RowError("bad_json", detail, "Write it as JSON, with double quotes.") from error


def convert(given: Record, aliases: Mapping[str, str]) -> Record:
    """The row with `messages`, or else in ms-swift's Alpaca or query and response layout.

    `aliases` gives ms-swift's name for each column that it knows by another, such as "images" for "image".
    """
    row = parse_table_cells(given)
    if reviewed.is_reviewed(row):
        row = reviewed.as_row(row)
    row = without_nulls(parse_cells(row))
    if "__key__" in row:
        _unpack_sample(row)
    _list_answers(row)
    is_caption = any(name.lower() in ("text", "content") for name in row)
    _take_aliases(row, aliases)
    row = parse_table_cells(row)
    _take_exchanges(row)
    take_page_column(row)
    reply = row.get("response")
    if isinstance(reply, list | dict) and reply == row.get(KEPT_SOLUTION) and not is_list_of_texts(reply):
        # A solution such as a box is for a reward function, and is no reply.
        del row["response"]
    if "messages" not in row:
        _choose_reply(row)
        if "response" in row and not any(row.get(name) is not None for name in _QUESTION_COLUMNS):
            add_fault(row, unused.missing_question(row, [*STRUCTURED, *aliases], is_caption))
    if _is_pair(row):
        _join_pair(row)
    elif "messages" not in row and _has_structure(row):
        reply = row.pop("response", None)
        row["messages"] = _prompt(row) + _turns(reply[0] if is_list_of_texts(reply) else reply, "assistant")
    _share_system(row)
    return row


def _unpack_sample(row: Record) -> None:
    """A WebDataset record has a column for each file, named by its extension."""
    for kind, extensions in entries.EXTENSIONS.items():
        names = [name for name in row if name.rpartition(".")[2] in extensions]
        if names and f"{kind}s" not in row:
            # By length first, so that 10.jpg follows 9.jpg.
            row[f"{kind}s"] = [row.pop(name) for name in sorted(names, key=lambda name: (len(name), name))]
    if "response" in row or "messages" in row:
        return
    if is_conversation(row.get("json")):
        row["messages"] = row.pop("json")
    elif isinstance(row.get("json"), dict):
        row.update({name: value for name, value in without_nulls(row.pop("json")).items() if name not in row})
    if "txt" in row:
        row["response"] = row.pop("txt")


def _list_answers(row: Record) -> None:
    """Make a list of texts of each column that holds several right answers."""
    if "answers" in row:
        row["answers"] = as_votes(row["answers"])


def _choose_reply(row: Record) -> None:
    """ms-swift trains on the first of several answers. That becomes the commonest, and scoring keeps them all."""
    if "response" not in row and is_list_of_texts(row.get("label")):
        # ChartQA's name for them.
        row["response"] = row.pop("label")
    if is_list_of_texts(row.get("response")):
        row.setdefault("answers", row["response"])
        row["response"] = commonest_first(row["response"])


def _take_exchanges(row: Record) -> None:
    """The Cauldron's `texts` lists the questions about one image, each with its reply. They are one conversation."""
    exchanges = row.get("texts")
    if "messages" in row or not isinstance(exchanges, list) or not exchanges:
        return
    if all(isinstance(each, dict) and {"user", "assistant"} <= each.keys() for each in exchanges):
        del row["texts"]
        row["messages"] = [{"role": role, "content": each[role]} for each in exchanges for role in _EXCHANGE]


def _spells_turns(cell: object) -> bool:
    return isinstance(cell, str) and bool(re.match(r"""\s*\[\s*\{\s*["'](role|content|from|user)["']""", cell))


def _take_aliases(row: Record, aliases: Mapping[str, str]) -> None:
    claims: dict[str, list[str]] = {}
    for column in row:
        if (name := aliases.get(column.lower(), column)) != column:
            claims.setdefault(name, []).append(column)
    for name, others in claims.items():
        _take_alias(row, name, others)


def _take_alias(row: Record, name: str, others: list[str]) -> None:
    """Give `name` the value of the column among `others` that stands for it."""
    if row.get(name) not in (None, []):
        return
    alone = len(others) == 1
    if name == "response" and {"answer", "answers"} == set(others):
        others = ["answer"]
    others = [each for each in others if is_conversation(row[each])] or others
    if all(row[each] == row[others[0]] for each in others):
        row[name] = _parsed(name, row[others[0]]) if name in STRUCTURED else row[others[0]]
        # Where several columns claim a name, text also stays under its own, where a reward function may look for it.
        if name in STRUCTURED or alone:
            del row[others[0]]
    elif name != "response" and "messages" not in row:
        detail = f"The columns {' and '.join(others)} differ, and each could be the row's {name}."
        raise RowError("malformed_row", detail, f"Choose one: {unused.columns_flag({others[0]: name})}.")


def _has_structure(row: Record) -> bool:
    """Whether the prompt or the reply is messages or parts, where ms-swift expects text."""
    reply = row.get("response")
    if isinstance(reply, list) and not is_list_of_texts(reply) and not all(isinstance(each, dict) for each in reply):
        raise unknown(row, "The reply is a list, but not of texts, messages or parts. For a reward, call it solution.")
    return is_conversation(row.get("query")) or (isinstance(reply, list | dict) and not is_list_of_texts(reply))


def _is_pair(row: Record) -> bool:
    """Whether `chosen` and `rejected` hold replies. Beside another reply they are only remarks, such as model names."""
    if "chosen" not in row or "rejected" not in row or "rejected_response" in row or "rejected_messages" in row:
        return False
    reply = row.get("response")
    if is_conversation(row.get("messages")) and _role(row["messages"][-1]) in ("assistant", "gpt"):
        reply = _content(row["messages"][-1])
    return reply is None or reply == _content(_turns(row["chosen"], "assistant")[-1])


def _join_pair(row: Record) -> None:
    """Each side is a reply to the row's prompt, or else a whole conversation."""
    row.pop("response", None)
    prompt = _prompt(row)
    if prompt and _role(prompt[-1]) in ("assistant", "gpt"):
        prompt = prompt[:-1]
    for side, name in (("chosen", "messages"), ("rejected", "rejected_messages")):
        turns = _turns(row.pop(side), "assistant")
        is_whole = any(_role(turn) in ("user", "human") for turn in turns)
        row[name] = turns if is_whole else [*map(dict, prompt), *turns]
    if row["messages"] == row["rejected_messages"]:
        raise same_replies()


def same_replies() -> RowError:
    return RowError(
        "malformed_row", "The chosen and the rejected reply are the same.", "Change one, or remove the row."
    )


def _prompt(row: Record) -> list[Message]:
    """Take the turns before the reply out of the row's columns."""
    if "messages" in row:
        return _turns(row.pop("messages"), "user")
    query = row.pop("query", None)
    if query is None and "instruction" in row:
        query = "\n".join(filter(None, [row.pop("instruction"), row.pop("input", None)]))
    history = _parsed("history", row.pop("history", None)) or []
    earlier = [turn for asked, answered in history for turn in _turns(asked, "user") + _turns(answered, "assistant")]
    return earlier + _turns(query, "user")


def _turns(value: object, role: str) -> list[Message]:
    """`value` as messages: it is some, or one, or the content of one in `role`."""
    if value is None:
        return []
    for each in (value, [value]):
        if isinstance(each, list) and is_conversation(each):
            return each
    return [{"role": role, "content": value}]


def _role(message: Message) -> object:
    return message.get("role", message.get("from"))


def _content(message: Message) -> object:
    return message.get("content", message.get("value"))


def _share_system(row: Record) -> None:
    """ms-swift puts the `system` column in front of the chosen side alone."""
    rejected = row.get("rejected_messages")
    if "system" in row and isinstance(rejected, list) and is_conversation(rejected) and _role(rejected[0]) != "system":
        row["rejected_messages"] = [{"role": "system", "content": row["system"]}, *rejected]


def unknown(row: Record, fault: str = "The row has no messages.") -> RowError:
    """The error for a row in a layout that cannot be read, which says what the row holds."""
    columns = own_columns(without_nulls(row))
    if {"images", "annotations", "categories"} <= set(columns):
        return RowError(
            "malformed_row", "This is a COCO annotation file.", "Make rows of it with `swift-ext convert coco`."
        )
    if {"data", "annotations"} <= set(columns):
        remedy = "Make rows of it with `swift-ext convert label-studio`."
        return RowError("malformed_row", "This is a Label Studio export.", remedy)
    held = "; ".join(f"{name}: {describe(value)}" for name, value in columns.items() if not name.startswith("__"))
    return RowError("malformed_row", f"{fault} Its columns are {held[:400] or 'all empty'}.", REMEDY)
