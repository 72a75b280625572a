"""Joins and mixes datasets, so that no row is lost unasked and each file's share is known."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from datasets import Dataset, IterableDataset, interleave_datasets

from swift_ext.bridge.datasets.skipping import READING
from swift_ext.bridge.datasets.splitting import Splitting
from swift_ext.bridge.patches import extend
from swift_ext.data import arrow_column
from swift_ext.data.shares import FileShare, shares_by_count, shares_of
from swift_ext.errors import FILTERED, ORIGIN_KEY, Origin, RowError, SetupError

Table: TypeAlias = Dataset | IterableDataset

MOST_DRAWS_FOR_A_ROW = 100
"""How many times longer than its datasets together a mix may be. Its order is held in memory."""


class CountedStream(IterableDataset):
    """A stream of local files, whose rows were counted as the files were read through."""

    rows: Mapping[str, int]
    drawn: Mapping[str, int]
    """By file. `drawn` differs from `rows` only under `--interleave_prob`, where it is the expected number."""


def _counted(stream: IterableDataset, rows: Mapping[str, int], drawn: Mapping[str, int]) -> CountedStream:
    counted = extend(stream, CountedStream)
    counted.rows, counted.drawn = rows, drawn
    return counted


def file_shares(split: object) -> list[FileShare]:
    """Each file's part in a split. Empty where that is not known, as for a stream from a hub."""
    if isinstance(split, CountedStream):
        return shares_by_count(split.rows, split.drawn)
    return shares_of(_origins(split)) if isinstance(split, Dataset) else []


def _origins(rows: Dataset) -> list[Origin]:
    cells = rows.select_columns(ORIGIN_KEY).to_dict()[ORIGIN_KEY] if ORIGIN_KEY in rows.features else []
    origins = (Origin.of({ORIGIN_KEY: arrow_column.decode(cell)}) for cell in cells)
    return [origin for origin in origins if origin]


def mix_streams(streams: Sequence[IterableDataset], sizes: Sequence[int], seed: int) -> IterableDataset:
    """Every row once, drawn from the streams in proportion to their `sizes`, so that they end together."""
    probabilities = [size / sum(sizes) for size in sizes]
    return interleave_datasets(
        list(streams), probabilities, seed, stopping_strategy="all_exhausted_without_replacement"
    )


class Joining(Splitting):
    """ms-swift makes a loader for each dataset. The last joins them all, for training and then for validation."""

    file_rows: Counter[str] | None = None
    """The sound records in each of this dataset's files, if we have read them ourselves."""
    _validation: Table | None = None
    _shuffles = False

    def post_process(self, dataset: Table, **options: Any) -> tuple[Table | None, Table | None]:
        training, validation = super().post_process(dataset, **options)
        self._validation, self._shuffles = validation, options["shuffle"]
        if isinstance(dataset, IterableDataset) and self.file_rows and not (training and validation):
            rows = _first(self.file_rows, options["dataset_sample"])
            _counted(training or validation, rows, rows)
        return training, validation

    def concat_datasets(self, datasets: list[Table]) -> Table | None:
        if len(datasets) < 2 or isinstance(datasets[0], Dataset):
            return super().concat_datasets(datasets)
        counted = [each for each in datasets if isinstance(each, CountedStream)]
        all_counted = len(counted) == len(datasets)
        if self._shuffles:
            sizes = [sum(each.rows.values()) for each in counted] if all_counted else [1] * len(datasets)
            joined = mix_streams(datasets, sizes, _seed())
        else:
            joined = super().concat_datasets(datasets)
        rows = sum((Counter(each.rows) for each in counted), Counter[str]())
        return _counted(joined, rows, rows) if all_counted else joined

    def interleave_datasets(self, datasets: list[Table], probabilities: list[float], **options: Any) -> Table | None:
        if len(datasets) < 2 or datasets[-1] is self._validation:
            # Validation takes each of its rows once.
            return self.concat_datasets(datasets)
        if not all(isinstance(each, Dataset | CountedStream) for each in datasets):
            return super().interleave_datasets(datasets, probabilities, **options)
        sizes = [len(each) if isinstance(each, Dataset) else sum(each.rows.values()) for each in datasets]
        length = _length_of_mix(sizes, probabilities, options["stopping_strategy"])
        mixed = super().interleave_datasets(_in_one_type(datasets), probabilities, **options)
        if isinstance(mixed, Dataset):
            _name_undrawn(datasets, mixed)
            return mixed
        rows, drawn = Counter[str](), Counter[str]()
        for stream, size, probability in zip(datasets, sizes, probabilities, strict=True):
            for file, count in stream.rows.items():
                expected = round(length * probability * count / size)
                rows[file] += min(count, expected)
                drawn[file] += expected
        return _counted(mixed, rows, drawn)

    def shuffle_dataset(self, dataset: Table, **options: Any) -> Table:
        shuffled = super().shuffle_dataset(dataset, **options)
        return _counted(shuffled, dataset.rows, dataset.drawn) if isinstance(dataset, CountedStream) else shuffled


def _seed() -> int:
    reading = READING.get()
    return (reading and reading.shuffle_seed) or 0


def _first(file_rows: Counter[str], sample: int | None) -> Counter[str]:
    """The files' rows that `file#N` takes of a stream."""
    total = file_rows.total()
    if sample is None or sample >= total:
        return file_rows
    return Counter({file: -(-count * sample // total) for file, count in file_rows.items()})


def _length_of_mix(sizes: Sequence[int], probabilities: Sequence[float], strategy: str) -> float:
    """The expected number of draws until the first, or the last, of the datasets is used up."""
    draws = [size / probability for size, probability in zip(sizes, probabilities, strict=True)]
    length = min(draws) if strategy == "first_exhausted" else max(draws)
    if length > MOST_DRAWS_FOR_A_ROW * sum(sizes):
        raise SetupError(
            f"Under --interleave_prob, using each of the {sum(sizes):,} rows takes about {length:,.0f} draws, and the "
            f"limit is {MOST_DRAWS_FOR_A_ROW} for each row. Give the largest dataset a higher probability, or take "
            "a sample of it with FILE#N."
        )
    return length


def _name_undrawn(datasets: Sequence[Dataset], mixed: Dataset) -> None:
    reading, drawn = READING.get(), set(_origins(mixed))
    detail = "--stopping_strategy first_exhausted ends the mix before this row is drawn."
    for origin in (origin for rows in datasets for origin in _origins(rows)):
        if reading and origin not in drawn:
            reading.skip(RowError(FILTERED, detail, "Leave out the flag to use every row.", origin))


def join_verbatim(original: Callable[[list[Table]], Table | None], datasets: list[Table]) -> Table | None:
    """Join datasets that store a column in different ways, as a cached one and a file do."""
    return original(_in_one_type(datasets))


def _in_one_type(datasets: list[Table]) -> list[Table]:
    """Store a column verbatim in all `datasets` if one of them does, since Arrow joins only equal types."""
    if not all(isinstance(each, Dataset) for each in datasets):
        return datasets
    verbatim = {name for each in datasets for name in each.features if _is_verbatim(each, name)}
    return [_with_verbatim(each, verbatim) for each in datasets]


def _is_verbatim(dataset: Dataset, column: str) -> bool:
    return isinstance(dataset.features[column], arrow_column.Verbatim)


def _with_verbatim(dataset: Dataset, columns: set[str]) -> Dataset:
    for name in [name for name in dataset.features if name in columns and not _is_verbatim(dataset, name)]:
        cells = [arrow_column.encode(value) for value in dataset[name]]
        dataset = dataset.remove_columns(name).add_column(name, cells, feature=arrow_column.Verbatim())
    return dataset
