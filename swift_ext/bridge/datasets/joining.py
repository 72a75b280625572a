"""Joins datasets that store a column in different ways, as a cached one and a file do."""

from __future__ import annotations

from collections.abc import Callable

from datasets import Dataset

from swift_ext.data import arrow_column


def join_verbatim(original: Callable[[list[Dataset]], Dataset | None], datasets: list[Dataset]) -> Dataset | None:
    """Store a column verbatim in all `datasets` if one of them does, since Arrow joins only equal types."""
    if not all(isinstance(each, Dataset) for each in datasets):
        return original(datasets)
    verbatim = {name for each in datasets for name in each.features if _is_verbatim(each, name)}
    return original([_with_verbatim(each, verbatim) for each in datasets])


def _is_verbatim(dataset: Dataset, column: str) -> bool:
    return isinstance(dataset.features[column], arrow_column.Verbatim)


def _with_verbatim(dataset: Dataset, columns: set[str]) -> Dataset:
    for name in [name for name in dataset.features if name in columns and not _is_verbatim(dataset, name)]:
        cells = [arrow_column.encode(value) for value in dataset[name]]
        dataset = dataset.remove_columns(name).add_column(name, cells, feature=arrow_column.Verbatim())
    return dataset
