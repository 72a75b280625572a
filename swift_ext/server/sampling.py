"""The sampling settings of OpenAI's API that transformers lacks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import LogitsProcessor


@dataclass
class Penalties(LogitsProcessor):
    """Adds `logit_bias`, and lowers each token that the reply holds: once, and again for every time that it does."""

    prompt_length: int
    presence: float
    frequency: float
    bias: Mapping[int, float]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        reply = input_ids[:, self.prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, reply, torch.ones_like(reply, dtype=scores.dtype))
        scores = scores - self.frequency * counts - self.presence * (counts > 0)
        scores[:, list(self.bias)] += scores.new_tensor(list(self.bias.values()))
        return scores
