"""The answers of a model that writes replies, or of a file that stores them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from swift_ext.bridge.templates.question import Question
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.in_order import RowOrError
from swift_ext.errors import RowError
from swift_ext.metrics.lengths import longest_in_tokens, reply_limit
from swift_ext.metrics.reference import reply_text, split_reply
from swift_ext.score.answers import Answer, expected
from swift_ext.score.asking import Outputs
from swift_ext.score.judging import Judge
from swift_ext.score.scales import on_stored_scale
from swift_ext.score.stored import StoredReply


class Questions:
    """A dataset's rows as one template asks them."""

    def __init__(self, rows: Sequence[RowOrError], template: MediaTemplate, judge: Judge) -> None:
        self.rows, self.template = rows, template
        self.expected = judge.checked([expected(row, template) for row in rows])
        self._asked: dict[int, Question] = {}
        for index, row in enumerate(rows):
            try:
                if not self.expected[index].error:
                    self._asked[index] = Question.of(template, row.record)
            except RowError as error:
                self.expected[index] = self.expected[index].failed(error, row)

    def question(self, index: int) -> Question | None:
        """What the row at `index` asks. None if it has failed."""
        return self._asked.get(index)

    def prompts(self, blank: bool) -> list[Question]:
        return [prompt.blanked() if blank else prompt for prompt in self._asked.values()]

    def most_tokens(self) -> int:
        """The limit on a reply, from the references with their reasoning."""
        texts = [text for each in self.expected if each.reference for text in each.reference.answers]
        texts += [reply_text(split_reply(self.rows[index].record["messages"])[1]) for index in self._asked]
        return reply_limit(longest_in_tokens(texts, self.template.tokenizer.tokenize))

    def answers(self, outputs: Outputs, blank: bool) -> list[Answer]:
        answers = list(self.expected)
        for index, prompt in zip(self._asked, self.prompts(blank), strict=True):
            output = outputs[prompt.key]
            if isinstance(output, RowError):
                answers[index] = answers[index].failed(output, self.rows[index])
            else:
                answers[index] = answers[index].replied(output.text, self.rows[index], output.cut)
        return answers


def stored_answers(
    path: str, rows: Sequence[RowOrError], answers: list[Answer], replies: Sequence[StoredReply], box_scale: str | None
) -> list[Answer]:
    """The rows' `answers` so far, with the `replies` of a model that is not known. `path` says where those are from."""
    answers = list(answers)
    references = on_stored_scale(path, [None if each.error else each.reference for each in answers], replies, box_scale)
    for index, (row, reply, reference) in enumerate(zip(rows, replies, references, strict=True)):
        if answers[index].error:
            continue
        answer = replace(answers[index], reference=reference)
        if reply.error:
            answers[index] = (
                replace(answer, error=reply.error) if reply.error.origin else answer.failed(reply.error, row)
            )
        else:
            answers[index] = answer.replied(reply.text or "", row, reply.cut)
    return answers
