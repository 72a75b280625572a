"""The chunked head's log-probabilities against those of full logits."""

import pytest
import torch
from torch import nn

from swift_ext.modeling import loss
from tests.support import assert_same


@pytest.mark.parametrize("kind", [loss.ChunkedHead, nn.Linear])
@pytest.mark.parametrize("head_learns", [False, True])
def test_scores_and_gradients_are_those_of_full_logits(kind, head_learns, monkeypatch):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 3 * 11)
    torch.manual_seed(0)
    head = kind(8, 11, bias=False).requires_grad_(head_learns)
    hidden, targets, weights = torch.randn(10, 8, requires_grad=True), torch.randint(11, (10,)), torch.randn(10)
    learning = [hidden, head.weight] if head_learns else [hidden]

    scores = loss.token_scores(head, hidden, targets, loss.Scoring(temperature=0.7, entropy=True))

    logits = hidden @ head.weight.T / 0.7
    expected = torch.distributions.Categorical(logits=logits)
    assert_same(scores.logps, expected.log_prob(targets))
    assert_same(scores.entropy, expected.entropy())
    assert scores.correct.tolist() == (logits.argmax(-1) == targets).tolist()
    assert_same(scores.mean_logits, logits.mean(-1))
    assert_same(*(torch.autograd.grad(each @ weights, learning) for each in (scores.logps, expected.log_prob(targets))))
