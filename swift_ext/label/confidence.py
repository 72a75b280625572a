"""How likely the model thinks its own answer is, as a whole and field by field."""

from __future__ import annotations

import json
import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from swift_ext.bridge.serving.batches import Output
from swift_ext.data.reviewed import FieldPath
from swift_ext.forms import END_OF_REASONING
from swift_ext.metrics.documents import documents

_BETWEEN = re.compile(r"[\s,:]*")


def confidence_of(output: Output) -> float:
    """The choice's share of all the choices' probability, or else the probability of the answer's tokens."""
    if output.probabilities:
        return rounded(max(output.probabilities))
    return _probability(_after_reasoning(output.tokens))


def field_confidences(output: Output) -> dict[FieldPath, float]:
    """For a reply that is a JSON object, the probability of each field's value and of the token that ends it."""
    tokens = _after_reasoning(output.tokens)
    text, ends = "".join(piece for piece, _ in tokens), list(accumulate(len(piece) for piece, _ in tokens))
    confidences = {}
    for document in documents(text):
        if isinstance(document.value, dict):
            for path, start, end in _value_spans(text, document.start, ()):
                # "12" might have gone on as "125", but a closing quote or bracket leaves no doubt.
                last = end - 1 if text[end - 1] in '"]}' else end
                confidences[path] = _probability(tokens[bisect_right(ends, start) : bisect_right(ends, last) + 1])
            break
    return confidences


def rounded(probability: float) -> float:
    """To six digits, so that a table shows the very figure that the threshold is held against."""
    return float(f"{probability:.6g}")


def _probability(tokens: Sequence[tuple[str, float]]) -> float:
    return rounded(math.exp(sum(logprob for _, logprob in tokens)))


def _after_reasoning(tokens: Sequence[tuple[str, float]]) -> Sequence[tuple[str, float]]:
    before, marker, _ = "".join(piece for piece, _ in tokens).rpartition(END_OF_REASONING)
    ends = list(accumulate(len(piece) for piece, _ in tokens))
    return tokens[bisect_right(ends, len(before + marker)) :] if marker else tokens


def _value_spans(text: str, opening: int, path: FieldPath) -> Iterator[tuple[FieldPath, int, int]]:
    """Where each field's value stands in the sound object that opens at `opening`."""

    def next_after(place: int) -> int:
        between = _BETWEEN.match(text, place)
        return between.end() if between else place

    decoder, place = json.JSONDecoder(), next_after(opening + 1)
    while text[place] != "}":
        key, place = decoder.raw_decode(text, place)
        start = next_after(place)
        value, end = decoder.raw_decode(text, start)
        if isinstance(value, dict) and value:
            yield from _value_spans(text, start, (*path, key))
        else:
            yield (*path, key), start, end
        place = next_after(end)
