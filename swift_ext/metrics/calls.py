"""Reads tool calls in any family's notation, and compares them by name and arguments."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from swift_ext.metrics.boxes import HIT, Target, centre, overlaps
from swift_ext.metrics.documents import Json, documents
from swift_ext.metrics.fields import same_value
from swift_ext.metrics.places import PLACE_KEY, Box, Corners, Places
from swift_ext.metrics.tally import MAIN, Share, Tally
from swift_ext.nesting import parse_nested

ARGUMENT = "argument "
"""Begins the name of the part for one argument."""

_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
_PARAMETER = re.compile(r"<parameter=([^<>]*)>((?:(?!<parameter=).)*?)</parameter>", re.DOTALL)
_KEY_AND_VALUE = re.compile(r"([^<>]*)</arg_key>\s*<arg_value>(.*)</arg_value>", re.DOTALL)
_ON_SCREEN = re.compile("click|tap|press|touch|swipe|drag|hover|mouse|computer|mobile", re.IGNORECASE)
_X_AND_Y = "x, y"


class Untyped(str):
    """An argument in a notation that writes every value as text, so that `7` may be a number or a string."""


@dataclass(frozen=True)
class Call:
    """One call of a tool."""

    name: str
    arguments: dict[str, Json]
    targets: dict[str, Target] = field(default_factory=dict, compare=False)
    """For a true call: the arguments that are places on the image."""

    def __str__(self) -> str:
        """The same text whichever notation the call was read from."""
        values = []
        for key, value in sorted(self.arguments.items()):
            typed = _typed(value)
            values.append(f"{key}={typed if isinstance(typed, str) else json.dumps(typed, ensure_ascii=False)}")
        return f"{self.name}({', '.join(values)})"


def read_calls(text: str) -> list[Call]:
    """Return the calls in `text`: JSON with or without tags, Qwen3.5's or GLM's XML, or ReAct's `Action:`."""
    for notation in (_xml_calls, _react_calls, _json_calls):
        if calls := list(notation(text)):
            return calls
    return []


def _json_calls(text: str) -> Iterator[Call]:
    tagged = "<tool_call>" in text
    for value, _, _ in documents(text):
        if isinstance(value, dict):
            value = value.get("tool_calls", value)
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict) and (call := _json_call(each.get("function", each), tagged)):
                yield call


def _json_call(given: Json, tagged: bool) -> Call | None:
    if not isinstance(given, dict) or not isinstance(name := given.get("name"), str) or given.keys() - _CALL_KEYS:
        return None
    arguments = given.get("arguments", given.get("parameters", {} if tagged else None))
    if isinstance(arguments, str):
        arguments = _parsed(arguments or "{}")
    return Call(name.strip(), arguments) if isinstance(arguments, dict) else None


def _xml_calls(text: str) -> Iterator[Call]:
    for piece in text.split("<function=")[1:]:
        body, closed, _ = piece.rpartition("</function>")
        name, _, body = body.partition(">")
        if closed:
            yield Call(name.strip(), {key.strip(): Untyped(value.strip()) for key, value in _PARAMETER.findall(body)})
    for piece in text.split("<tool_call>")[1:]:
        name, *pairs = piece.rpartition("</tool_call>")[0].split("<arg_key>")
        if re.fullmatch(r"[\w.-]+", name.strip()):
            found = filter(None, map(_KEY_AND_VALUE.match, pairs))
            yield Call(name.strip(), {pair[1].strip(): Untyped(pair[2].strip()) for pair in found})


def _react_calls(text: str) -> Iterator[Call]:
    for piece in f"\n{text}".split("\nAction:")[1:]:
        name, _, rest = piece.partition("\nAction Input:")
        arguments = _parsed(rest.partition("\nObservation:")[0].strip())
        if isinstance(arguments, dict):
            yield Call(name.strip(), arguments)


def _parsed(text: str) -> Json:
    """Return the value that `text` spells in JSON or in Python, or else `text`."""
    with suppress(ValueError):
        return parse_nested(json.loads, text)
    if text in ("True", "False", "None") or text.startswith(("{", "[", "(")):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return json.loads(json.dumps(parse_nested(ast.literal_eval, text)))
    return text


def _typed(value: Json) -> Json:
    return _parsed(value) if isinstance(value, Untyped) else value


def with_targets(call: Call, target_of: Callable[[Corners, bool], Target | None], has_images: bool) -> Call:
    """Return the true `call` with its places.

    `target_of` gets an argument's numbers and whether its key makes them a place. `add(x=1, y=2)` is no click.
    """
    on_screen = has_images or _ON_SCREEN.search(f"{call.name} {call.arguments.get('action')}")
    targets = {}
    for key, value in _joined(call.arguments).items():
        by_key = bool(on_screen and (key == _X_AND_Y or PLACE_KEY.search(key)))
        if (corners := _corners(value)) and (target := target_of(corners, by_key)):
            targets[key] = target
    return Call(call.name, call.arguments, targets)


def _joined(arguments: dict[str, Json]) -> dict[str, Json]:
    """Make one argument of `x` and `y`."""
    if "x" not in arguments or "y" not in arguments:
        return arguments
    others = {key: value for key, value in arguments.items() if key not in ("x", "y")}
    return {**others, _X_AND_Y: [_typed(arguments["x"]), _typed(arguments["y"])]}


def _corners(value: Json) -> Corners:
    """Return the one box or point that an argument is, if any."""
    typed = _typed(value)
    places = Places(typed if isinstance(typed, str) else json.dumps(typed)).all
    return places[0].corners if len(places) == 1 else ()


def compare_calls(found: Sequence[Call], wanted: Sequence[Call]) -> Tally:
    """Whether all calls are right and none is spare, with the shares of right names and arguments."""
    right: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    named, all_right = 0, len(found) == len(wanted)
    for given, true in _pairs(found, wanted):
        verdicts = _verdicts(given, true)
        named += given.name == true.name
        all_right = all_right and _is_right(given, true)
        right.update(key for key, verdict in verdicts.items() if verdict)
        totals.update(verdicts.keys())
    return {
        MAIN: Share(all_right),
        "name": Share(named, max(len(found), len(wanted))),
        "arguments": Share(right.total(), totals.total()),
        "unparsable": Share(not found),
        **{ARGUMENT + key: Share(right[key], total) for key, total in totals.items()},
    }


def _pairs(found: Sequence[Call], wanted: Sequence[Call]) -> Iterator[tuple[Call, Call]]:
    """Give each true call one of the reply's. Steps on a screen keep their order, and other calls need not."""
    free = list(found[: len(wanted)])
    free += [Call("", {})] * (len(wanted) - len(free))
    if any(call.targets for call in wanted):
        yield from zip(free, wanted, strict=True)
        return
    waiting = list(wanted)
    for fits in (_is_right, lambda given, true: given.name == true.name, lambda given, true: True):
        unpaired = []
        for true in waiting:
            index = next((index for index, given in enumerate(free) if fits(given, true)), None)
            if index is None:
                unpaired.append(true)
            else:
                yield free.pop(index), true
        waiting = unpaired


def _is_right(given: Call, true: Call) -> bool:
    if given.name != true.name or given.arguments.keys() != true.arguments.keys():
        return False
    return all(_verdicts(given, true).values())


def _verdicts(given: Call, true: Call) -> dict[str, bool]:
    """Whether each argument of `true` is right. A spare one is wrong too."""
    found, wanted = given.arguments, true.arguments
    if _X_AND_Y in true.targets:
        found, wanted = _joined(found), _joined(wanted)
    verdicts = {}
    for key in {**wanted, **found}:
        if key not in found or key not in wanted:
            verdicts[key] = False
        elif key in true.targets:
            verdicts[key] = _hits(_corners(found[key]), true.targets[key])
        else:
            verdicts[key] = _same(found[key], wanted[key])
    return verdicts


def _hits(corners: Corners, target: Target) -> bool:
    if len(corners) == 4 and not target.place.is_point:
        return bool(overlaps([Box(corners)], [target.place]).round(9).item() >= HIT)
    return bool(corners) and target.holds(centre(corners))


def _same(given: Json, wanted: Json) -> bool:
    """Text without a type is taken for what the other side is."""
    if isinstance(given, str) and isinstance(wanted, str):
        both_untyped = isinstance(given, Untyped) and isinstance(wanted, Untyped)
        return same_value(given, wanted) or (both_untyped and same_value(_typed(given), _typed(wanted)))
    return same_value(_typed(given), _typed(wanted))
