"""A server's answers to the rows, by themselves or beside those of the checkpoint that it should be serving."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from functools import partial

from swift_ext.bridge.serving.batches import Output
from swift_ext.bridge.serving.checkpoints import CheckpointSettings
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.config import flags_in
from swift_ext.data.in_order import RowOrError
from swift_ext.errors import RowError, SetupError
from swift_ext.job import Job
from swift_ext.metrics.calls import read_calls
from swift_ext.metrics.lengths import reply_limit
from swift_ext.metrics.reference import reply_text, split_reply
from swift_ext.metrics.replies import after_reasoning
from swift_ext.score.answers import Answer, Comparison, Run, expected
from swift_ext.score.asking import Asking, Outputs
from swift_ext.score.causes import LARGEST_NOISE, Diagnosis, first_token_gap
from swift_ext.score.client_rows import request_for
from swift_ext.score.endpoint import ALTERNATIVES, Endpoint
from swift_ext.score.judging import Judge
from swift_ext.score.options import ScoreOptions
from swift_ext.score.replies import Questions, stored_answers
from swift_ext.score.stored import StoredReply
from swift_ext.settings import positive_integer

NAME = "served"


def alone(job: Job, rows: Sequence[RowOrError], options: ScoreOptions, judge: Judge) -> Run:
    """The run of a server whose model is not known."""
    flags = flags_in(job.args.model_flags)
    if others := flags.keys() - {"max_new_tokens"}:
        raise SetupError(f"--endpoint alone runs no model, so it does not take --{min(others)}.")
    answers = judge.checked([expected(row, None) for row in rows])
    server = Endpoint.of(options, job.settings)
    limit = " ".join(flags.get("max_new_tokens", ())) or reply_limit(_longest_in_bytes(rows, answers))
    server.fields["max_tokens"] = positive_integer("--max_new_tokens", limit)
    replies = [StoredReply()] * len(rows)
    for index, output in _outputs(server, rows, answers, None).items():
        if isinstance(output, RowError):
            replies[index] = StoredReply(error=output)
        else:
            replies[index] = StoredReply(output.text, cut=output.cut)
    return Run(NAME, stored_answers(server.name, rows, answers, replies, options.box_scale), "served", path=server.name)


def _longest_in_bytes(rows: Sequence[RowOrError], answers: Sequence[Answer]) -> int:
    """No text has more tokens than bytes."""
    texts = [text for answer in answers if answer.reference for text in answer.reference.answers]
    texts += [reply_text(split_reply(row.record.get("messages") or ())[1]) for row in rows]
    return max(len(text.encode(errors="replace")) for text in texts)


def beside(server: Endpoint, asking: Asking, member: CheckpointSettings, task: Questions, own: Outputs) -> Run:
    """The run of a server that should be serving `member`, whose `own` outputs for the same rows are known."""
    assert asking.request is not None
    server.fields["max_tokens"] = asking.request.max_tokens
    # Under a schema, servers differ in whether they count the tokens that it rules out.
    if not asking.request.form:
        server.fields.update(logprobs=True, top_logprobs=ALTERNATIVES)
    answers, same, gaps, lengths = list(task.expected), 0, {}, {}
    for index, output in _outputs(server, task.rows, answers, task.template).items():
        row, question = task.rows[index], task.question(index)
        if isinstance(output, RowError):
            answers[index] = answers[index].failed(output, row)
            continue
        answers[index] = answers[index].replied(output.text, row, output.cut)
        if question and isinstance(trained := own[question.key], Output):
            same += _gist(output.text) == _gist(trained.text)
            lengths[index] = output.prompt_tokens and output.prompt_tokens - len(question.plan)
            if (gap := first_token_gap(output, trained)) is not None:
                gaps[index] = gap

    diagnosis = Diagnosis(server, asking, member)
    unlike = [(task.rows[index], excess) for index, excess in lengths.items() if excess]
    median_gap = statistics.median(gaps.values()) if gaps else None
    causes = diagnosis.of_lengths(unlike)
    if not causes and median_gap and median_gap > LARGEST_NOISE:
        causes = [diagnosis.of_gap(task.rows[max(gaps, key=gaps.__getitem__)])]
    is_counted = None not in lengths.values()
    comparison = Comparison(len(lengths), len(unlike) if is_counted else None, same, median_gap, tuple(causes))
    return Run(NAME, answers, "served", task.template, server.name, comparison=comparison)


def _outputs(
    server: Endpoint, rows: Sequence[RowOrError], answers: Sequence[Answer], template: MediaTemplate | None
) -> dict[int, Output | RowError]:
    """By index, for each row that has not failed already."""
    asked = [index for index, answer in enumerate(answers) if not answer.error]
    outputs = server.ask_all([partial(request_for, rows[index].record, template) for index in asked])
    return dict(zip(asked, outputs, strict=True))


def _gist(reply: str) -> object:
    """A reply without what a server changes by itself: the reasoning, outer space, and the notation of calls."""
    whole_characters = reply.rstrip("\ufffd")  # A server holds back the bytes of a character that was cut short.
    answer = after_reasoning(whole_characters).removeprefix("<think>").strip()
    return list(map(str, read_calls(answer))) if "<tool_call>" in answer else answer
