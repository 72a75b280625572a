"""The InfoNCE loss, in which a query's own passage is never one of its negatives, whichever row brings a copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from swift_ext.runner.survey import from_all_ranks

CHUNK_SIMILARITIES = 2**24
"""Similarities alive at once, when a whole validation set is ranked."""


@dataclass(frozen=True)
class EmbeddedRow:
    """A query, its passage and its hard negatives, in that order. Sequences with equal keys are copies."""

    keys: tuple[Hashable, ...]
    vectors: Tensor
    label: float = 1.0
    """A pair that is labelled 0 is no match, and only adds its passage to the others' negatives."""

    def detached(self) -> EmbeddedRow:
        return replace(self, vectors=self.vectors.detach().to("cpu", copy=True))


@dataclass(frozen=True)
class InfoNce:
    """The loss, with the options that ms-swift documents for its own."""

    temperature: float = 0.1
    in_batch: bool = True
    """Whether the passages of other rows, on all ranks, are negatives too."""
    fake_negative_margin: float | None = None
    """A negative that is nearer than the query's own passage by this much is left out."""
    query_to_query: bool = False
    passage_to_passage: bool = False

    def training_loss(self, rows: Sequence[EmbeddedRow], anchor: Tensor) -> Tensor:
        """The mean loss of this rank's `rows`. Its gradient includes their use as other ranks' negatives.

        A rank with a filler has no rows, and gets a zero that depends on `anchor`.
        """
        zero = anchor.sum() * 0
        if not self.in_batch:
            alone = InfoNce(self.temperature)
            return zero + sum(alone._losses([row]).sum() for row in rows) / max(len(rows), 1)
        others = _rows_of_other_ranks(rows, anchor.device)
        if not rows:
            return zero
        losses = self._losses([*rows, *others])
        own = losses[: len(rows)].sum().detach()
        return (own + (losses - losses.detach()).sum()) / len(rows)

    def validation_loss(self, rows: Sequence[EmbeddedRow]) -> Tensor:
        """The mean loss of the queries, each against every distinct passage of `rows`."""
        losses = [self._cross_entropy(own, [negatives]) for own, negatives in _against_all_passages(rows)]
        return torch.cat(losses).double().mean()

    def _losses(self, rows: Sequence[EmbeddedRow]) -> Tensor:
        """Each row's loss, with the passages of all `rows` as negatives."""
        matches = _matches(rows)
        right = [matches[row.keys[0]] | {row.keys[1]} for row in rows]
        queries, positives = _stack(rows, 0), _stack(rows, 1)
        passage_keys = [key for row in rows for key in row.keys[1:]]
        passages = _Candidates(passage_keys, torch.cat([row.vectors[1:] for row in rows]))
        own = (queries * positives).sum(1)
        negatives = [passages.similarities(queries, right)]
        if self.query_to_query:
            others = _Candidates([row.keys[0] for row in rows], queries)
            negatives.append(others.similarities(queries, [{row.keys[0]} for row in rows]))
        if self.fake_negative_margin is not None:
            limit = own.detach()[:, None] + self.fake_negative_margin
            negatives = [block.masked_fill(block > limit, -torch.inf) for block in negatives]
        if self.passage_to_passage:
            negatives.append(passages.similarities(positives, right))
        return self._cross_entropy(own, negatives) * own.new_tensor([bool(row.label) for row in rows])

    def _cross_entropy(self, own: Tensor, negatives: Sequence[Tensor]) -> Tensor:
        logits = torch.cat([own[:, None], *negatives], dim=1) / self.temperature
        return -F.log_softmax(logits, dim=1)[:, 0]


def similarity_figures(rows: Sequence[EmbeddedRow]) -> dict[str, float]:
    """The queries' mean similarity to their passages and to all others, and their mean lead over the nearest other."""
    positives, margins = [], []
    negative_sum = negative_count = 0.0
    for own, negatives in _against_all_passages(rows):
        counted = negatives != -torch.inf
        positives.append(own)
        margins.append((own - negatives.amax(1))[counted.any(1)])
        negative_sum += float(negatives[counted].sum())
        negative_count += int(counted.sum())
    figures = {"mean_pos": float(torch.cat(positives).mean())}
    if negative_count:
        figures.update(mean_neg=negative_sum / negative_count, margin=float(torch.cat(margins).mean()))
    return figures


def _against_all_passages(rows: Sequence[EmbeddedRow]) -> Iterator[tuple[Tensor, Tensor]]:
    """For a chunk of queries at a time, their similarities to their own passage and to each distinct other one."""
    passages = distinct_passages(rows)
    candidates = _Candidates(list(passages), torch.stack(list(passages.values())))
    matches = _matches(rows)
    asking = [row for row in rows if row.label]
    step = max(1, CHUNK_SIMILARITIES // len(passages))
    for start in range(0, len(asking), step):
        chunk = asking[start : start + step]
        queries, positives = _stack(chunk, 0), _stack(chunk, 1)
        negatives = candidates.similarities(queries, [matches[row.keys[0]] for row in chunk])
        yield (queries * positives).sum(1), negatives


def distinct_passages(rows: Sequence[EmbeddedRow]) -> dict[Hashable, Tensor]:
    """The vector of each passage and hard negative, by its key."""
    passages: dict[Hashable, Tensor] = {}
    for row in rows:
        passages.update(zip(row.keys[1:], row.vectors[1:], strict=True))
    return passages


class _Candidates:
    """Sequences that may be a query's negatives."""

    def __init__(self, keys: Sequence[Hashable], vectors: Tensor) -> None:
        self.vectors = vectors
        self._columns: defaultdict[Hashable, list[int]] = defaultdict(list)
        for column, key in enumerate(keys):
            self._columns[key].append(column)

    def similarities(self, queries: Tensor, left_out: Sequence[set[Hashable]]) -> Tensor:
        """`[queries, candidates]`, with minus infinity for the keys that are left out for each query."""
        mask = torch.zeros(len(queries), len(self.vectors), dtype=torch.bool)
        for query, keys in enumerate(left_out):
            mask[query, [column for key in keys for column in self._columns[key]]] = True
        return (queries @ self.vectors.T).masked_fill(mask.to(queries.device), -torch.inf)


def _matches(rows: Sequence[EmbeddedRow]) -> defaultdict[Hashable, set[Hashable]]:
    """For each query, the passages that any row gives as its own."""
    matches = defaultdict(set)
    for row in rows:
        if row.label:
            matches[row.keys[0]].add(row.keys[1])
    return matches


def _stack(rows: Sequence[EmbeddedRow], place: int) -> Tensor:
    return torch.stack([row.vectors[place] for row in rows])


def _rows_of_other_ranks(own: Sequence[EmbeddedRow], device: torch.device) -> list[EmbeddedRow]:
    """They carry no gradient."""
    if not dist.is_initialized():
        return []
    by_rank = from_all_ranks([[row.detached() for row in own]])
    del by_rank[dist.get_rank()]
    return [replace(row, vectors=row.vectors.to(device)) for rows in by_rank for row in rows]
