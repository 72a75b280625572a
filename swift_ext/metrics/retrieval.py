"""Metrics of a ranking of passages, for embedders."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from swift_ext.metrics.tally import MAIN, Share, Tally

if TYPE_CHECKING:
    import numpy as np

NAME = "retrieval"
CUTOFFS = (1, 5, 10)
DEPTH = 10
"""How far down nDCG looks."""


def rank(similarities: np.ndarray, relevant: Collection[int]) -> np.ndarray:
    """The passages from the most similar down. Of equal ones the relevant come last, so that a tie earns nothing."""
    import numpy as np

    return np.lexsort((np.isin(np.arange(len(similarities)), list(relevant)), -similarities))


def ranking_tally(places: Sequence[int], relevant: int) -> Tally:
    """nDCG, recall and the reciprocal rank of one query.

    `places` count from 1, and are those at which its `relevant` passages were found. One that was not is left out.
    """
    from sklearn.metrics import dcg_score

    top = range(1, DEPTH + 1)
    gains = [[place in places for place in top], [place <= relevant for place in top]]
    actual, ideal = (dcg_score([each], [top[::-1]], ignore_ties=True) for each in gains)
    return {
        MAIN: Share(actual / ideal),
        **{f"recall@{k}": Share(sum(place <= k for place in places) / relevant) for k in CUTOFFS},
        "mrr": Share(1 / min(places) if places else 0.0),
        f"ndcg@{DEPTH}": Share(actual / ideal),
    }
