"""What a checkpoint makes of a suspect row: its own answer, and how much each token of the label surprises it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from swift_ext.bridge.serving.checkpoints import CheckpointSettings, SharedModel
from swift_ext.bridge.serving.token_losses import TokenLosses
from swift_ext.data.in_order import RowOrError
from swift_ext.errors import RowError
from swift_ext.runner.reply import spelled
from swift_ext.score.answers import Answer
from swift_ext.score.asking import Asking
from swift_ext.score.judging import Judge
from swift_ext.score.replies import Questions


@dataclass(frozen=True)
class Evidence:
    row: RowOrError
    answer: Answer
    tokens: list[tuple[str, float]]
    """The text that takes a loss, a token at a time, with each token's loss."""


def gather(
    shared: SharedModel,
    member: CheckpointSettings,
    rows: Sequence[RowOrError],
    losses: Sequence[list[TokenLosses] | RowError],
    batch_size: int,
) -> list[Evidence]:
    """Ask the checkpoint each row's question, and put its answer beside the row's `losses`."""
    questions = Questions(rows, shared.template, Judge(["exact"], False))
    asking = Asking(shared, shared.request(questions.most_tokens()), batch_size, fresh=False)
    outputs = asking.ask({member: questions.prompts(False)})
    evidence = []
    for row, answer, pieces in zip(rows, questions.answers(outputs[member], False), losses, strict=True):
        if isinstance(pieces, RowError):
            evidence.append(Evidence(row, answer.failed(pieces, row), []))
        else:
            tokens = []
            for piece in pieces:
                tokens += spelled(piece.ids.tolist(), piece.losses.tolist(), shared.template.tokenizer.decode)
            evidence.append(Evidence(row, answer, tokens))
    return evidence
