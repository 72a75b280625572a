"""VQAv2's accuracy: a reply is as right as the number of people who gave it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

AGREEING = 3
"""So many people make an answer wholly right."""

_SIGNS = ';/[]"{}()=+\\_-><@`,?!'
_ARTICLES = ("a", "an", "the")
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {"none": "0", **{word: str(number) for number, word in enumerate(_NUMBERS)}}
_CONTRACTION = re.compile(r"\w+(n't|'ve)|(he|that|there|wh\w+|how)'s|(you|they|wh\w+)'(re|ll|d)|o'clock|ma'am")
"""Those that are no other word without their apostrophe, as "we'll" and "it's" are."""


def accuracy(reply: str, votes: Sequence[str]) -> float:
    """The reply's accuracy by `votes`, in which repeats count."""
    return _by_count(list(map(_plain, votes)).count(_plain(reply)), len(votes))


def best_accuracy(votes: Sequence[str]) -> float:
    """What the commonest answer gets, which is below 1 where few people agree."""
    return _by_count(max(Counter(map(_plain, votes)).values()), len(votes))


def _by_count(agreeing: int, voters: int) -> float:
    """The mean over all ways to leave one voter out. Too few answers for that are each right."""
    if voters <= AGREEING:
        return float(agreeing > 0)
    without_one_of_them = agreeing * min(agreeing - 1, AGREEING)
    without_another = (voters - agreeing) * min(agreeing, AGREEING)
    return (without_one_of_them + without_another) / (AGREEING * voters)


def _plain(answer: str) -> str:
    """Drop what the challenge does not compare: case, punctuation, articles, and how small numbers are spelled."""
    given = text = " ".join(answer.lower().split())
    has_thousands = re.search(r"\d,\d", given)
    for sign in _SIGNS:
        joins = has_thousands or f"{sign} " in given or f" {sign}" in given
        text = text.replace(sign, "" if joins else " ")
    words = []
    for word in re.sub(r"\.(?!\d)", "", text).split():
        if _CONTRACTION.fullmatch(word):
            word = word.replace("'", "")
        if word not in _ARTICLES:
            words.append(_DIGITS.get(word, word))
    # The letter A is an answer, and must not equal an empty reply.
    return " ".join(words) or text.strip(" .") or given
