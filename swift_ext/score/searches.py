"""The answers of an embedder: each row's query is a search among the passages of all rows."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from swift_ext.bridge.serving.batches import Output
from swift_ext.bridge.templates.question import Question
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data import readers
from swift_ext.data.entries import as_list
from swift_ext.data.in_order import RowOrError
from swift_ext.data.layouts import parse_cells
from swift_ext.data.pages import take_page_column
from swift_ext.data.records import Record, without_nulls
from swift_ext.errors import ORIGIN_KEY, Origin, RowError, SetupError
from swift_ext.metrics.retrieval import Query, ranking_tally, search
from swift_ext.metrics.tally import Tally
from swift_ext.score.answers import Answer
from swift_ext.score.asking import Outputs
from swift_ext.score.piles import MediaRows, holds_media


def passages(row: RowOrError, side: str) -> list[RowOrError]:
    """The row's "positive" or "negative" passages, each as a row of its own."""
    columns = {name.removeprefix(f"{side}_"): each for name, each in row.record.items() if name.startswith(f"{side}_")}
    origin = {ORIGIN_KEY: row.record.get(ORIGIN_KEY)}
    return [
        RowOrError(row.origin, {**origin, **{name: each[index] for name, each in columns.items() if each}})
        for index in range(len(columns.get("messages") or ()))
    ]


def read_corpus(source: str) -> Iterator[RowOrError]:
    """The passages in a file of rows, or the pages in a folder. A broken one is raised, as it might have come first."""
    if holds_media(source):
        rows: Iterable[RowOrError] = MediaRows(Path(source), ["<image>"])
    elif os.path.isfile(source):
        rows = (passage for record in readers.read(source) for passage in _passages_in(record))
    else:
        raise SetupError(f"There is no corpus {os.path.abspath(source)}.")
    for row in rows:
        if row.error:
            raise row.error
        yield row


def _passages_in(record: Record | RowError) -> list[RowOrError]:
    """A record is one passage, as `messages` or as `text` and `image`, or else it is a pair with its passages."""
    if isinstance(record, RowError):
        raise record
    origin = Origin.of(record)
    with MediaTemplate.adding_origin(record):
        row = without_nulls(parse_cells({"images": record.get("image"), **record}))
        take_page_column(row)
        if pairs := [*passages(RowOrError(origin, row), "positive"), *passages(RowOrError(origin, row), "negative")]:
            return pairs
        text = "\n".join(str(row[name]) for name in ("title", "text", "passage", "content") if row.get(name))
        if not (text or row.get("messages") or row.get("images")):
            raise RowError("malformed_row", "The passage is empty.", 'Give it "text", "image" or "messages".')
    passage = {"messages": row.get("messages") or [{"role": "user", "content": text}], ORIGIN_KEY: record[ORIGIN_KEY]}
    return [RowOrError(origin, {**passage, "images": as_list(row.get("images"))})]


def tally(answer: Answer) -> Tally:
    """A pair that is labelled 0 has no passage to find."""
    if not answer.error and not answer.places:
        return {}
    return ranking_tally(answer.places, len(answer.places) or 1)


@dataclass(frozen=True)
class _Search:
    query: Question
    passages: list[Question]
    relevant: list[Question]


class Searches:
    """A dataset's queries and passages as one template encodes them. `corpus` holds further passages."""

    def __init__(self, rows: Sequence[RowOrError], template: MediaTemplate, corpus: Iterable[RowOrError] = ()) -> None:
        self.rows, self.template = rows, template
        self.expected = [Answer(error=row.error) for row in rows]
        self._searches: dict[int, _Search] = {}
        self._passages: dict[str, tuple[Question, RowOrError]] = {}
        for index, row in enumerate(rows):
            try:
                if not row.error:
                    self._searches[index] = self._plan(row)
            except RowError as error:
                self.expected[index] = Answer().failed(error, row)
        self._corpus: dict[str, RowOrError] = {}
        for passage in corpus:
            prompt = Question.of(template, passage.record, passage=True)
            self._passages.setdefault(prompt.key, (prompt, passage))
            self._corpus[prompt.key] = passage

    def _plan(self, row: RowOrError) -> _Search:
        with self.template.adding_origin(row.record):
            positives, negatives = passages(row, "positive"), passages(row, "negative")
            unrelated = float(row.record.get("label", 1)) <= 0
        if not positives:
            raise RowError("no_reference", "The row has no passage to find.", 'Add "positive_messages".')
        prompts = [Question.of(self.template, each.record, passage=True) for each in (*positives, *negatives)]
        for prompt, passage in zip(prompts, (*positives, *negatives), strict=True):
            self._passages.setdefault(prompt.key, (prompt, passage))
        return _Search(Question.of(self.template, row.record), prompts, [] if unrelated else prompts[: len(positives)])

    def prompts(self, blank: bool) -> list[Question]:
        prompts = [*(each for each, _ in self._passages.values()), *(each.query for each in self._searches.values())]
        return [prompt.blanked() if blank else prompt for prompt in prompts]

    def most_tokens(self) -> int:
        return 0

    def answers(self, outputs: Outputs, blank: bool) -> list[Answer]:
        found = {
            prompt.key: _finite(outputs[asked.key])
            for prompt, asked in zip(self.prompts(False), self.prompts(blank), strict=True)
        }
        vectors = {key: output.vector for key, output in found.items() if isinstance(output, Output)}
        for key, passage in self._corpus.items():
            if isinstance(output := found[key], RowError):
                raise output.at(passage.origin)
        answers, queries = list(self.expected), {}
        for index, each in self._searches.items():
            used = (found[prompt.key] for prompt in (each.query, *each.passages))
            if fault := next((output for output in used if isinstance(output, RowError)), None):
                answers[index] = answers[index].failed(fault, self.rows[index])
            elif each.relevant:
                queries[index] = Query(each.query.key, vectors[each.query.key], {one.key for one in each.relevant})
        pool = {key: vectors[key] for key in self._passages if key in vectors}
        for index, (places, first) in zip(queries, search(list(queries.values()), pool), strict=True):
            nearest = tuple((self._passages[key][1], similarity) for key, similarity in first.items())
            answers[index] = Answer(places=tuple(places), found=nearest)
        return answers


def _finite(output: Output | RowError) -> Output | RowError:
    if isinstance(output, Output) and not np.isfinite(output.vector).all():
        return RowError("not_answered", "The embedding is not finite.", "Try --torch_dtype bfloat16 or float32.")
    return output
