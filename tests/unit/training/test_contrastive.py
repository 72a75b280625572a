"""Our InfoNCE is ms-swift's wherever no passage has a copy, and otherwise leaves the copies out."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from swift.loss.embedding import InfonceLoss
from swift.metrics.embedding import InfonceMetrics

from swift_ext.bridge.training.embedding import RowKeys, _InfoNceLoss
from swift_ext.training import contrastive
from swift_ext.training.contrastive import EmbeddedRow, InfoNce, similarity_figures

EVERYTHING = {"INCLUDE_QQ": "true", "INCLUDE_DD": "true", "MASK_FAKE_NEGATIVE": "true", "FAKE_NEG_MARGIN": "0.05"}


def unit_vectors(count):
    return F.normalize(torch.randn(count, 6, generator=torch.Generator().manual_seed(0)), dim=1).requires_grad_()


@pytest.mark.parametrize("negatives", [(2, 2, 2), (1, 3, 2)])
@pytest.mark.parametrize(
    "variables", [{}, {"TEMPERATURE": "0.02"}, {"USE_BATCH": "false"}, {"HARD_NEGATIVES": "1"}, EVERYTHING]
)
def test_without_copies_it_is_ms_swifts(monkeypatch, variables, negatives):
    for name, value in variables.items():
        monkeypatch.setenv(f"INFONCE_{name}", value)
    vectors = unit_vectors(sum(negatives) + 2 * len(negatives))
    labels = torch.tensor([label for count in negatives for label in [1.0] + [0.0] * count])
    keys = RowKeys([tuple((row, n) for n in range(count + 2)) for row, count in enumerate(negatives)], [1.0] * 3)
    outputs = {"last_hidden_state": vectors}
    ours = _InfoNceLoss()(outputs, labels, keys=keys)
    theirs = InfonceLoss.__call__(SimpleNamespace(is_megatron=False), outputs, labels)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, vectors), torch.autograd.grad(theirs, vectors))


def rows_of(*texts, labels=None):
    """Each row is given as the letters of its query, its passage and its negatives."""
    table = dict(zip("abcdPQRS", unit_vectors(8).detach(), strict=True))
    vectors = [torch.stack([table[letter] for letter in text]) for text in texts]
    return list(map(EmbeddedRow, map(tuple, texts), vectors, labels or [1.0] * len(texts))), table


def by_hand(table, query, passage, negatives):
    own, *others = (math.exp(table[query] @ table[letter] / 0.1) for letter in passage + negatives)
    return -math.log(own / (own + sum(others)))


def test_copies_and_a_querys_other_passages_are_no_negatives():
    rows, table = rows_of("aP", "bPR", "cQP", "aS")
    expected = [("a", "P", "RQ"), ("b", "P", "RQS"), ("c", "Q", "PPRPS"), ("a", "S", "RQ")]
    mean = sum(by_hand(table, *each) for each in expected) / 4
    assert InfoNce().training_loss(rows, torch.zeros(1)).item() == pytest.approx(mean, rel=1e-5)


def test_validation_ranks_against_each_distinct_passage_once(monkeypatch):
    rows, table = rows_of("aP", "bPR", "cQP", "dS", labels=[1, 1, 1, 0])
    mean = sum(by_hand(table, *each) for each in [("a", "P", "QRS"), ("b", "P", "QRS"), ("c", "Q", "PRS")]) / 3
    monkeypatch.setattr(contrastive, "CHUNK_SIMILARITIES", 8)
    assert InfoNce(in_batch=False).validation_loss(rows).item() == pytest.approx(mean, rel=1e-5)


def test_the_similarity_figures_are_ms_swifts_but_for_copies():
    rows, _ = rows_of("aPR", "bQS")
    vectors = torch.cat([row.vectors for row in rows]).numpy()
    theirs = InfonceMetrics._calculate_metrics(None, vectors, [1.0, 0.0, 1.0, 0.0])
    assert similarity_figures(rows) == pytest.approx(theirs, abs=1e-6)
    assert similarity_figures(rows_of("aPRP", "bQSP")[0]) == pytest.approx(theirs, abs=1e-6)
    assert set(similarity_figures(rows_of("aP", "bP")[0])) == {"mean_pos"}
