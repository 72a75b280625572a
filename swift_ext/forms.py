"""The form that a reply must have: one of some choices, JSON by a schema, a pattern, or tool calls.

Each becomes a grammar in llguidance's Lark notation, which both backends hold a model to.
"""

from __future__ import annotations

import argparse
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from llguidance import LLMatcher, regex_to_lark

from swift_ext.errors import RowError, SetupError
from swift_ext.json_files import JsonObject
from swift_ext.nesting import parse_nested

MOST_CHOICES = 1000
MOST_GRAMMAR_BYTES = 1_000_000
WHITESPACE = r"[ \n\t]{1,40}"
"""Between JSON's tokens. It leaves room for indentation, and none for a model that would write blanks for ever."""
END_OF_REASONING = "</think>"
MARKERS = {"call_start": "<tool_call>", "call_end": "</tool_call>"}
"""Rules that a form may use. Each is one token in some vocabularies, and text in others."""

TokenOf = Callable[[str], int | None]
"""The id of a text that is a single token."""


@dataclass(frozen=True)
class ReplyForm:
    """Either `choices`, which are scored, or Lark `rules` that define `answer`. With neither, only reasoning fits."""

    rules: str = ""
    choices: tuple[str, ...] = ()

    @classmethod
    def of_flags(cls, choices: Sequence[str], schema: str | Path | None) -> ReplyForm | None:
        """The form that `--choices` or `--schema` asks for."""
        if choices and schema:
            raise SetupError("Give --choices or --schema, and not both.")
        if schema:
            return cls.of_schema(read_schema(schema), f"--schema {schema}")
        return cls.of_choices(choices) if choices else None

    @classmethod
    def of_choices(cls, choices: Sequence[str]) -> ReplyForm:
        texts = tuple(choice.strip() for choice in choices)
        if not 2 <= len(texts) <= MOST_CHOICES or not all(texts):
            raise SetupError(f"--choices takes from 2 to {MOST_CHOICES:,} answers, with spaces between and none empty.")
        text, count = Counter(texts).most_common(1)[0]
        if count > 1:
            raise SetupError(f"--choices has {text!r} {count} times. Give each answer once.")
        return cls(choices=texts)

    @classmethod
    def of_schema(cls, schema: JsonObject, name: str) -> ReplyForm:
        """`name` is what an error calls the schema."""
        return cls.of_rules(f"answer: {json_rule(schema)}", name)

    @classmethod
    def of_regex(cls, pattern: str) -> ReplyForm:
        return cls.of_rules(f"answer: /{regex_to_lark(pattern, '')}/", "structured_outputs_regex")

    @classmethod
    def of_rules(cls, rules: str, name: str) -> ReplyForm:
        """Raises a `SetupError` if the rules cannot be compiled."""
        if len(rules) > MOST_GRAMMAR_BYTES:
            raise SetupError(f"{name} is longer than {MOST_GRAMMAR_BYTES:,} bytes. Shorten it.")
        form = cls(rules)
        if fault := _fault_in(form.grammar("", reasons=False, token_of=lambda _: None)):
            raise SetupError(f"{name} cannot be compiled: {fault}. Remove or change that part.")
        return form

    def grammar(self, opening: str, reasons: bool, token_of: TokenOf) -> str:
        """The whole reply: the rest of its reasoning, or else the chat format's `opening`, and then the answer."""

        def spelled(marker: str) -> str:
            token = token_of(marker)
            return literal(marker) if token is None else f"<[{token}]>"

        lines = [self.rules, *(f"{rule}: {spelled(marker)}" for rule, marker in MARKERS.items())]
        if not reasons:
            return "\n".join([f"start: {literal(opening) if opening else ''} answer", *lines])
        if token_of(END_OF_REASONING) is None:
            lines.append(f"reasoning[lazy]: /(?s:.*){regex_to_lark(END_OF_REASONING)}/")
        else:
            lines.append(f"reasoning: /(?s:.*)/ {spelled(END_OF_REASONING)}")
        return "\n".join([r'start: reasoning "\n\n" answer' if self.rules else "start: reasoning", *lines])


def literal(text: str) -> str:
    """`text` in a grammar."""
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: JsonObject) -> str:
    """What matches the JSON that `schema` allows. No option of the schema's own can make that less strict."""
    return f"%json {json.dumps({**schema, 'x-guidance': {'whitespace_pattern': WHITESPACE}})}"


@lru_cache(maxsize=16)
def _fault_in(grammar: str) -> str:
    """llguidance's message, without its quotes of a grammar that the user never saw."""
    message = re.split(r"\n +\d+ \| ", LLMatcher.validate_grammar(grammar))[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message).split())[:500]


def read_schema(path: str | Path) -> JsonObject:
    """The JSON Schema in a file, which may be wrapped as OpenAI's `response_format` has it."""
    try:
        with open(path, "rb") as file:
            content = file.read(MOST_GRAMMAR_BYTES + 1)
        if len(content) > MOST_GRAMMAR_BYTES:
            raise ValueError(f"it is longer than {MOST_GRAMMAR_BYTES:,} bytes")
        schema = parse_nested(json.loads, content)
    except RowError as error:
        raise SetupError(f"--schema {path}: {error.message}") from error
    except (OSError, ValueError) as error:
        raise SetupError(f"--schema {path} cannot be read as JSON: {error}.") from error
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    keywords = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
    if not isinstance(schema, dict) or not keywords & schema.keys():
        example = '{"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}'
        raise SetupError(f"--schema {path} is no JSON Schema, and would allow any JSON. Write one like {example}.")
    return schema


def add_form_flags(parser: argparse.ArgumentParser) -> None:
    """Give a command `--choices` and `--schema`."""
    text = "the only answers; each is scored, and the likeliest is the reply"
    parser.add_argument("--choices", nargs="+", action="extend", default=[], metavar="ANSWER", help=text)
    parser.add_argument("--schema", metavar="FILE", help="a JSON Schema that every reply obeys")
