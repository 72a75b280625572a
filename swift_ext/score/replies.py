"""The answers of a model that writes replies, or of a file that stores them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from swift_ext.bridge.serving.batches import Prompt
from swift_ext.bridge.serving.scored_rows import ScoredRow
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data import readers
from swift_ext.data.records import FileError, Record
from swift_ext.errors import Origin, RowError, SetupError
from swift_ext.score.answers import Answer, expected
from swift_ext.score.asking import Outputs

LEAST_TOKENS = 128


class Questions:
    """A dataset's rows as one template asks them."""

    def __init__(self, rows: Sequence[ScoredRow], template: MediaTemplate) -> None:
        self.rows, self.template = rows, template
        self.expected = [expected(row, template) for row in rows]
        self._asked: dict[int, Prompt] = {}
        for index, row in enumerate(rows):
            try:
                if not self.expected[index].error:
                    self._asked[index] = Prompt.of(template, row.record)
            except RowError as error:
                self.expected[index] = self.expected[index].failed(error, row)

    def prompts(self, blank: bool) -> list[Prompt]:
        return [prompt.blanked() if blank else prompt for prompt in self._asked.values()]

    def most_tokens(self) -> int:
        """Twice the longest reference, reasoning included. An untuned model might otherwise write for hours."""
        texts = [text for each in self.expected if each.reference for text in each.reference.answers]
        lasts = (self.rows[index].record["messages"][-1] for index in self._asked)
        texts += [str(last["content"]) for last in lasts if last["role"] == "assistant"]
        return max([LEAST_TOKENS, *(2 * len(self.template.tokenizer.tokenize(text)) for text in set(texts))])

    def answers(self, outputs: Outputs, blank: bool) -> list[Answer]:
        answers = list(self.expected)
        for index, prompt in zip(self._asked, self.prompts(blank), strict=True):
            output = outputs[prompt.key]
            if isinstance(output, RowError):
                answers[index] = answers[index].failed(output, self.rows[index])
            else:
                answers[index] = replace(answers[index], reply=output.text, cut=output.cut)
        return answers


def stored_answers(path: str, rows: Sequence[ScoredRow]) -> list[Answer]:
    """The `response` of each record in the file, for the row in the same place."""
    if not os.path.isfile(path):
        raise SetupError(f"There is no file of predictions {os.path.abspath(path)}.")
    try:
        stored = list(readers.read(path))
    except FileError as error:
        raise SetupError(str(error)) from error
    if len(stored) != len(rows):
        raise SetupError(
            f"{path} has {len(stored):,} replies, and the dataset has {len(rows):,} rows. "
            'Give one line with a "response" for each row, in the same order.'
        )
    if not any(isinstance(each, dict) and "response" in each for each in stored):
        raise SetupError(f'No line of {path} has a "response". Write each as {{"response": "the reply"}}.')
    return [_stored(expected(row, None), record) for row, record in zip(rows, stored, strict=True)]


def _stored(answer: Answer, record: Record | RowError) -> Answer:
    if answer.error:
        return answer
    if isinstance(record, RowError):
        return replace(answer, error=record)
    if not isinstance(reply := record.get("response"), str):
        detail = f'The "response" is {reply!r:.60}, which is no text.'
        return replace(answer, error=RowError("no_response", detail, "Give the reply as a string.", Origin.of(record)))
    return replace(answer, reply=reply)
