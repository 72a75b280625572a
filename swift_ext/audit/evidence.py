"""What a checkpoint makes of a suspect row: its own answer, and how much each token of the label surprises it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from swift_ext.bridge.serving.checkpoints import CheckpointSettings, SharedModel
from swift_ext.bridge.serving.token_losses import TokenLosses
from swift_ext.data.in_order import RowOrError
from swift_ext.errors import RowError
from swift_ext.score.answers import Answer
from swift_ext.score.asking import Asking
from swift_ext.score.judging import Judge
from swift_ext.score.replies import Questions

MOST_TOKENS_IN_A_CHARACTER = 4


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
    outputs = Asking(batch_size, fresh=False).ask(shared, {member: questions.prompts(False)}, questions.most_tokens())
    evidence = []
    for row, answer, pieces in zip(rows, questions.answers(outputs[member], False), losses, strict=True):
        if isinstance(pieces, RowError):
            evidence.append(Evidence(row, answer.failed(pieces, row), []))
        else:
            tokens = [token for piece in pieces for token in spelled(piece, shared.template.tokenizer.decode)]
            evidence.append(Evidence(row, answer, tokens))
    return evidence


def spelled(piece: TokenLosses, decode: Callable[[list[int]], str]) -> list[tuple[str, float]]:
    """Each token's text and loss. Tokens that are parts of one character stand together, with their highest loss."""
    tokens, start = [], 0
    for end in range(1, len(piece.ids) + 1):
        text = decode(piece.ids[start:end].tolist())
        if not text.endswith("\ufffd") or end - start == MOST_TOKENS_IN_A_CHARACTER or end == len(piece.ids):
            tokens.append((text, float(piece.losses[start:end].max())))
            start = end
    return tokens
