"""What a model gave for one prompt, and how sure it was."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from transformers import LogitsProcessor

ALTERNATIVES = 20
MOST_TOKENS_IN_A_CHARACTER = 4


@dataclass(frozen=True)
class Reply:
    """The tokens that were generated, with the end token or stop word."""

    ids: list[int]
    ended: bool
    """False if the limit on new tokens cut it."""
    logits: Tensor | None = None
    """`[tokens, vocabulary]`, if the configuration asks for them."""
    logprobs: Sequence[float] = ()
    """Each token's, among the tokens that the reply's form allowed, if they were asked for."""
    first_token: Mapping[int, float] = field(default_factory=dict)
    """With those, the log-probabilities of the likeliest first tokens."""
    probabilities: Sequence[float] = ()
    """Each choice's, if the reply is one of some. They add up to 1."""


class LogprobRecorder(LogitsProcessor):
    """Notes the log-probability of each token that is generated. It holds only the latest step's logits."""

    def __init__(self) -> None:
        self._chosen: list[Tensor] = []
        self._latest = torch.empty(0)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if len(self._latest):
            self._chosen.append(self._latest.gather(1, input_ids[:, -1:]))
        self._latest = scores.float().log_softmax(-1)
        if not self._chosen:
            self._first = self._latest.topk(ALTERNATIVES)
        return scores

    def added_to(self, replies: Sequence[Reply], sequences: Tensor) -> list[Reply]:
        """The replies with their log-probabilities. `sequences` is all that `generate` returned."""
        chosen = torch.cat([*self._chosen, self._latest.gather(1, sequences[:, -1:])], 1).tolist()
        values, ids = self._first.values.tolist(), self._first.indices.tolist()
        recorded = []
        for row, reply in enumerate(replies):
            first_token = dict(zip(ids[row], values[row], strict=True))
            recorded.append(replace(reply, logprobs=chosen[row][: len(reply.ids)], first_token=first_token))
        return recorded


def spelled(ids: Sequence[int], values: Sequence[float], decode: Callable[[list[int]], str]) -> list[tuple[str, float]]:
    """Each token's text and value. Tokens that are parts of one character stand together, with the sum of theirs."""
    tokens, start = [], 0
    for end in range(1, len(ids) + 1):
        text = decode(list(ids[start:end]))
        if not text.endswith("\ufffd") or end - start == MOST_TOKENS_IN_A_CHARACTER or end == len(ids):
            tokens.append((text, sum(values[start:end])))
            start = end
    return tokens
