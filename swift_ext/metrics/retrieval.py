"""Metrics of a ranking of passages, for embedders."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from swift_ext.metrics.tally import MAIN, Share, Tally

if TYPE_CHECKING:
    import numpy as np

K = TypeVar("K", bound=Hashable)

NAME = "retrieval"
CUTOFFS = (1, 5, 10)
DEPTH = 10
"""How far down nDCG looks."""


class Query(NamedTuple):
    key: Hashable
    """Equal for equal queries."""
    vector: np.ndarray
    relevant: set[Hashable]
    """The keys of the passages that it should find."""


def search(queries: Sequence[Query], passages: Mapping[K, np.ndarray]) -> Iterator[tuple[list[int], dict[K, float]]]:
    """For each query, the places of its relevant passages, from 1, and the first `DEPTH` passages' similarities.

    Of equally near passages the relevant come last, so that a tie earns nothing. What another row with the same query
    calls relevant is no mistake, and is passed over.
    """
    import numpy as np

    keys = list(passages)
    numbers: dict[Hashable, int] = {key: number for number, key in enumerate(keys)}
    # Equal vectors must tie exactly, which the rows of one product need not.
    distinct, inverse = np.unique(np.array(list(passages.values()), ndmin=2), axis=0, return_inverse=True)
    also_right: defaultdict[Hashable, set[int]] = defaultdict(set)
    for query in queries:
        also_right[query.key].update(numbers[key] for key in query.relevant)
    for query in queries:
        own = np.isin(np.arange(len(keys)), [numbers[key] for key in query.relevant])
        similarities = np.nan_to_num(distinct @ query.vector, nan=-np.inf)[inverse.ravel()]
        order = np.lexsort((own, -similarities))
        order = order[own[order] | ~np.isin(order, list(also_right[query.key]))]
        first = {keys[number]: float(similarities[number]) for number in order[:DEPTH]}
        yield (np.flatnonzero(own[order]) + 1).tolist(), first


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
