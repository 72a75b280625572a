"""Reads the boxes and points of a text, with their names, in any family's notation and in one pass."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from swift_ext.metrics.replies import composed

Corners = tuple[float, ...]

NAME_KEYS = (
    *("label", "name", "class_name", "category_name", "object_name", "category", "class", "cls", "object"),
    *("ref", "tag", "text_content", "text", "type", "category_id", "class_id"),
)
"""The keys under which a JSON object names its box, the likeliest first."""
PLACE_KEY = re.compile(
    r"(?<![a-z])(b?box|bounding_?box|bound|rect|rectangle|region|roi|point|coord|coordinate|position|xy|xyxy)"
    r"(e?s)?(?![a-z])",
    re.IGNORECASE,
)
_NO_NAME_KEY = re.compile(r"(answer|area|data|detection|location|object|output|result|solution|target|value)s?")
_CORNER_KEYS = (
    ("x1", "y1", "x2", "y2"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x_min", "y_min", "x_max", "y_max"),
    ("left", "top", "right", "bottom"),
)

NUMBER = r"-?(?:\d{1,9}(?:\.\d{0,20})?|\.\d{1,20})"
_AND_NUMBER = rf"(?:\s*[,，]\s*|\s+){NUMBER}"
_OPEN = r"(?:[(\[]|<(?:b?box|point)>|<\|(?:box|point)_start\|>)\s*"
_CLOSE = r"\s*(?:[)\]]|(?=<[/|]))"
_PAIR = rf"{_OPEN}{NUMBER}{_AND_NUMBER}{_CLOSE}"
_TOKEN = re.compile(
    rf"(?P<box>{_OPEN}{NUMBER}(?:{_AND_NUMBER}){{3}}{_CLOSE}|\A{NUMBER}(?:{_AND_NUMBER}){{3}}\Z)"
    rf"|(?P<pairs>{_PAIR}(?:\s*,\s*{_PAIR})*|\A{NUMBER}, +{NUMBER}\Z|\bx ?= ?{NUMBER},? ?y ?= ?{NUMBER})"
    r"|(?P<element><points? [^<>]*>)"
    r"""|["'](?P<key>[^"'\n{}\[\]()]{1,80})["']\s*:\s*"""
    r"|(?P<brace>[{}])"
)
_QUOTED = r""""(?:[^"\\\n]|\\.){0,500}"|'[^'\n]{0,500}'"""
_VALUE = re.compile(rf"({_QUOTED})|{NUMBER}")
_NAMES = re.compile(rf"\[(?:\s*(?:{_QUOTED})\s*[,\]])+")
NAMES_KEYS = ("labels", "names", "classes", "categories")
_ATTRIBUTES = re.compile(rf'\bx\d*="({NUMBER})" +y\d*="({NUMBER})"')
_ALT = re.compile(r'\balt="([^"]*)"')
_POINT_MARK = re.compile(r"<(?:\|point_start\||point)>[\s\[]*\Z")
_REF = r"(?:<\|object_ref_start\|>|<ref>)"
_MARKED_NAME = re.compile(rf"{_REF}((?:(?!{_REF}).)*?)(?:<\|object_ref_end\|>|</ref>)", re.DOTALL)
_MARKUP = re.compile(r"<\|\w+\|>|</?\w+>|```\w*")
_GLUED_NAME = re.compile(
    r"(?:\A|[\n,.:;\]])\s*(?:(?:and|an?|the) )*([a-zà-ӿ][\w-]*(?: [\w-]+){0,2})\[\Z", re.IGNORECASE
)
"""ms-swift's default notation, `red car[(1,2),(3,4)]`: up to three words alone, and no space before the bracket."""
_WORD = re.compile(r"[^\W\d_]+")


@dataclass(frozen=True)
class Box:
    """A box or a point, in the units that the replies use."""

    corners: Corners
    """Left, top, right and bottom. A point has only x and y."""
    name: str = ""
    """A true box without a name matches a box of any name."""
    image: int = 0
    """Which of the row's images it is on."""
    taught: Corners = field(default=(), compare=False)
    """The whole numbers that training writes for a box of `objects`. No reply can come nearer."""

    @property
    def is_point(self) -> bool:
        return len(self.corners) == 2


@dataclass
class _Object:
    """A JSON object, which need not be valid or whole."""

    parent: _Object | None = None
    own_key: str = ""
    """The key whose value it is."""
    key: str = ""
    """The key that was read last."""
    values: dict[str, str] = field(default_factory=dict)
    name: str = ""
    names: list[str] = field(default_factory=list)
    """One for each of its boxes, where it lists them side by side."""


@dataclass(frozen=True)
class _Found:
    corners: Corners
    start: int
    end: int
    holder: _Object | None
    """The JSON object that it lies in."""
    name: str = ""
    """What its own key or attribute calls it."""


class Places:
    """The boxes and points of one text.

    A name is one that is marked as such, one in the box's JSON object, or one of the `known` names in the words
    next to the box. `(1,2),(3,4)` is one box, unless it is marked as points or `pairs_are_points`.
    """

    def __init__(
        self, text: str, known: Sequence[str] = (), *, names_follow: bool = False, pairs_are_points: bool = False
    ) -> None:
        self._text, self._pairs_are_points = text, pairs_are_points
        self._known = {plain_name(name) for name in known if name.strip()}
        self._objects: list[_Object] = []
        found = list(self._scan())
        for each in self._objects:
            each.name = self._name_of(each)
        self.names_follow = names_follow
        """Whether names stand after their boxes. The given value holds only where the text leaves it open."""
        self.all = [Box(_ordered(each.corners), name) for each, name in zip(found, self._names(found), strict=True)]
        self.boxes = [each for each in self.all if not each.is_point]
        self.points = [each for each in self.all if each.is_point]

    def _scan(self) -> Iterator[_Found]:
        current: _Object | None = None
        key_end = -1
        for token in _TOKEN.finditer(self._text):
            if token["brace"] == "{":
                current = _Object(current, current.key if current and key_end == token.start() else "")
                self._objects.append(current)
            elif token["brace"] and current:
                if corners := _corners_by_keys(current.values):
                    yield _Found(corners, *token.span(), current)
                current = current.parent
            elif token["key"] and current:
                current.key, key_end = _unquoted(f'"{token["key"]}"'), token.end()
                if current.key.lower() in NAMES_KEYS and (names := _NAMES.match(self._text, key_end)):
                    current.names = list(map(_unquoted, re.findall(_QUOTED, names[0])))
                elif value := _VALUE.match(self._text, key_end):
                    current.values[current.key.lower()] = _unquoted(value[1]) if value[1] else value[0]
            else:
                yield from self._places_in(token, current if current and current.key else None)

    def _places_in(self, token: re.Match[str], holder: _Object | None) -> Iterator[_Found]:
        if token["element"]:
            alt = _ALT.search(token[0])
            for x, y in _ATTRIBUTES.findall(token[0]):
                yield _Found((float(x), float(y)), *token.span(), holder, alt[1] if alt else "")
        elif token["box"] or token["pairs"]:
            numbers = tuple(map(float, re.findall(NUMBER, token[0])))
            key = holder.key if holder else ""
            size = 2 if token["pairs"] and (len(numbers) % 4 or self._means_points(token, key)) else 4
            for index in range(0, len(numbers), size):
                yield _Found(numbers[index : index + size], *token.span(), holder, self._as_name(key))

    def _means_points(self, token: re.Match[str], key: str) -> bool:
        marked = _POINT_MARK.search(self._text, max(token.start() - 24, 0), token.start())
        return bool(self._pairs_are_points or marked or "point" in key.lower() or "point" in token[0])

    def _name_of(self, holder: _Object) -> str:
        """An object's name holds for all that lies in it. Its parent is named already."""
        for key in NAME_KEYS:
            if value := holder.values.get(key):
                return _MARKED_NAME.sub(r"\1", value).strip()
        for value in holder.values.values():
            if marked := _MARKED_NAME.fullmatch(value):
                return marked[1].strip()
            if plain_name(value) in self._known:
                return value
        return self._as_name(holder.own_key) or (holder.parent.name if holder.parent else "")

    def _as_name(self, key: str) -> str:
        """A key names its box, as in `{"dog": [...]}`, unless it only says that a box follows."""
        is_generic = PLACE_KEY.search(key) or _NO_NAME_KEY.fullmatch(key.lower())
        return "" if is_generic and plain_name(key) not in self._known else key

    def _names(self, found: Sequence[_Found]) -> list[str]:
        own = _own_names(found)
        if all(each.holder for each in found):
            return own
        ends, starts = [0, *(each.end for each in found)], [*(each.start for each in found), len(self._text)]
        gaps = [self._text[end:start] for end, start in zip(ends, starts, strict=True)]
        mentions = list(map(self._mentions, gaps))
        if bool(mentions[0]) != bool(mentions[-1]):
            self.names_follow = bool(mentions[-1])
        names: list[str] = []
        for index, each in enumerate(found):
            gap = index + self.names_follow
            if each.holder or each.name:
                names.append(own[index])
            elif mentions[gap]:
                names.append(mentions[gap][0 if self.names_follow else -1])
            else:
                names.append("" if self._known else _glued_name(gaps[index]))
        self._share_names(names, gaps[1:-1])
        return names

    def _share_names(self, names: list[str], between: Sequence[str]) -> None:
        """Boxes with no words between them have one name."""
        pairs = range(len(between))
        for index in reversed(pairs) if self.names_follow else pairs:
            named, unnamed = (index + 1, index) if self.names_follow else (index, index + 1)
            if not names[unnamed] and set(_WORD.findall(_MARKUP.sub(" ", between[index]))) <= {"and", "or", "和"}:
                names[unnamed] = names[named]

    def _mentions(self, words: str) -> list[str]:
        if marked := _MARKED_NAME.findall(words):
            return [name.strip() for name in marked]
        return self._known_name.findall(" ".join(words.split()).casefold()) if self._known else []

    @cached_property
    def _known_name(self) -> re.Pattern[str]:
        longest_first = sorted(self._known, key=len, reverse=True)
        # Not within a word, and not as a tag: "box" is a name too.
        return re.compile(
            rf"(?<![a-z0-9_])(?<!<)(?<!</)(?<!<\|)(?:{'|'.join(map(re.escape, longest_first))})(?![a-z0-9_])"
        )


def plain_name(name: str) -> str:
    """Return a name as it is compared: in any case and spacing."""
    return " ".join(composed(name).split()).casefold()


def _own_names(found: Sequence[_Found]) -> list[str]:
    """Return what its JSON object, key or attribute calls each box."""
    names = []
    seen: Counter[int] = Counter()
    for each in found:
        holder, place = each.holder or _Object(), seen[id(each.holder)]
        seen[id(each.holder)] += 1
        names.append(holder.names[place] if place < len(holder.names) else holder.name or each.name)
    return names


def _glued_name(before: str) -> str:
    glued = _GLUED_NAME.search(before, max(len(before) - 100, 0)) if before.endswith("[") else None
    return glued[1] if glued else ""


def _unquoted(quoted: str) -> str:
    with suppress(ValueError):
        return str(json.loads(quoted))
    return quoted[1:-1]


def _corners_by_keys(values: dict[str, str]) -> Corners:
    """Return the box or point of an object that has a key for each number."""
    numbers = {key: float(value) for key, value in values.items() if re.fullmatch(NUMBER, value)}
    for keys in _CORNER_KEYS:
        if all(key in numbers for key in keys):
            return tuple(numbers[key] for key in keys)
    if "x" not in numbers or "y" not in numbers:
        return ()
    x, y = numbers["x"], numbers["y"]
    for width, height in (("width", "height"), ("w", "h")):
        if width in numbers and height in numbers:
            return x, y, x + numbers[width], y + numbers[height]
    return x, y


def _ordered(corners: Corners) -> Corners:
    xs, ys = sorted(corners[::2]), sorted(corners[1::2])
    return tuple(value for point in zip(xs, ys, strict=True) for value in point)
