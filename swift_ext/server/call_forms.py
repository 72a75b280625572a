"""The form of a reply that calls tools, in the notation that the model was trained on."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from swift_ext.data.records import Record
from swift_ext.errors import SetupError
from swift_ext.forms import ReplyForm, json_rule, literal
from swift_ext.nesting import parse_nested

PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
OF_TEXT = {"type", "enum", "minLength", "maxLength", "title", "description", "default", "examples"}
"""The keywords that a text between tags can be held to."""


def form_of_calls(
    functions: Sequence[Record], notation: str | None, several: bool, otherwise: ReplyForm | None = None
) -> ReplyForm:
    """One call of any of `functions`, or `several`, or `otherwise` an answer. `notation` is the agent template."""
    if notation not in WRITERS:
        raise SetupError(f"A tool call cannot be required under --agent_template {notation}. Leave out tool_choice.")
    names = [f"function_{number}" for number in range(len(functions))]
    rules = [
        r'calls: call ("\n" call)*' if several else "calls: call",
        f"call: call_start ({' | '.join(names)}) call_end",
        f"answer: calls | other\n{otherwise.rules.replace('answer', 'other', 1)}" if otherwise else "answer: calls",
    ]
    for name, function in zip(names, functions, strict=True):
        rules += WRITERS[notation](name, function["name"], function.get("parameters") or NO_ARGUMENTS)
    return ReplyForm.of_rules("\n".join(rules), "A tool's parameters")


def _as_json(rule: str, function: str, parameters: Record) -> Iterator[str]:
    opening = literal(f'\n{{"name": {literal(function)}, "arguments": ')
    yield rf'{rule}: {opening} {rule}_arguments "}}\n"'
    yield f"{rule}_arguments: {json_rule({'type': 'object', **parameters})}"


def _as_tags(rule: str, function: str, parameters: Record) -> Iterator[str]:
    """Each argument stands between tags: a text as it is, and anything else as JSON."""
    definitions: Record = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
    pieces = [literal(f"\n<function={function}>\n")]
    for number, (name, schema) in enumerate((parameters.get("properties") or {}).items()):
        opening = literal(f"<parameter={name}>\n")
        pieces.append(f"({opening} {rule}_{number})" + "?" * (name not in parameters.get("required", ())))
        yield from _tagged_value(f"{rule}_{number}", name, schema if isinstance(schema, dict) else {}, definitions)
    yield rf'{rule}: {" ".join(pieces)} "</function>\n"'


def _tagged_value(rule: str, name: str, schema: Record, definitions: Record) -> Iterator[str]:
    closing = r'"\n</parameter>\n"'
    if "enum" in schema and all(isinstance(each, str) for each in schema["enum"]):
        yield f"{rule}: ({' | '.join(map(literal, schema['enum']))}) {closing}"
    elif schema.get("type") == "boolean":
        yield f'{rule}: ("true" | "false" | "True" | "False") {closing}'
    elif schema.get("type") == "string":
        if others := schema.keys() - OF_TEXT:
            raise SetupError(f"This model cannot be held to the {min(others)} of the argument {name}. Leave it out.")
        length = f"{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"
        yield rf"{rule}[lazy]: /(?s:.{length})\n<\/parameter>\n/"
    else:
        yield f"{rule}: {rule}_value {closing}"
        yield f"{rule}_value: {json_rule({**definitions, **schema})}"


WRITERS = {"hermes": _as_json, "qwen3_5": _as_tags, "qwen3_coder": _as_tags}


def with_typed_arguments(call: Record, tools: Sequence[Record], notation: str | None) -> Record:
    """The call with each argument in its schema's type. Between tags all are text, and ms-swift leaves them so."""
    if WRITERS.get(notation or "") is not _as_tags:
        return call
    functions = {function["name"]: function for function in (tool.get("function", tool) for tool in tools)}
    parameters = functions.get(call["function"]["name"], {}).get("parameters") or {}
    arguments = {}
    with suppress(ValueError, AttributeError):
        for name, text in json.loads(call["function"]["arguments"]).items():
            arguments[name] = _typed(text, (parameters.get("properties") or {}).get(name))
        return {**call, "function": {**call["function"], "arguments": json.dumps(arguments, ensure_ascii=False)}}
    return call


def _typed(text: str, schema: object) -> object:
    if not isinstance(schema, dict) or schema.get("type") == "string" or text in schema.get("enum", ()):
        return text
    try:
        return parse_nested(json.loads, PYTHON_LITERALS.get(text, text))
    except ValueError:
        return text
