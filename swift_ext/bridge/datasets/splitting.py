"""Makes `--split_dataset_ratio` keep the rows about one file together, and finds leaks into a given validation set."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any, TypeAlias

from datasets import Dataset, IterableDataset
from swift.dataset import DatasetLoader
from swift.utils import get_seed

from swift_ext.bridge.datasets.skipping import READING
from swift_ext.data.entries import COLUMNS
from swift_ext.data.groups import Splitter, leaks
from swift_ext.data.media_files import MediaFiles
from swift_ext.data.records import Record
from swift_ext.errors import ORIGIN_KEY, RowError, SetupError
from swift_ext.settings import Settings

Table: TypeAlias = Dataset | IterableDataset


class Splitting(DatasetLoader):
    """ms-swift would split by row, and put one question about an image in training and the next in validation."""

    def post_process(self, dataset: Table, **options: Any) -> tuple[Table | None, Table | None]:
        ratio, sample = options["split_dataset_ratio"], options["dataset_sample"]
        is_stream = isinstance(dataset, IterableDataset)
        # ms-swift refuses to split a stream whose length is not given.
        if not 0 < ratio < 1 or (is_stream and sample is None) or not _media_columns(dataset):
            return super().post_process(dataset, **options)
        splitter, files = _splitter(), MediaFiles(Settings.current().media_root)
        if is_stream:
            return _split_stream(dataset.take(sample), ratio, splitter, files)
        wanted = max(1, int(min(len(dataset), sample or len(dataset)) * ratio))
        random = Random(get_seed(options["random_state"])) if options["shuffle"] else None
        held_out = splitter.hold_out(list(map(files.keys, _media_of(dataset))), wanted, random)
        training = dataset.select(sorted(set(range(len(dataset))) - set(held_out)))
        if len(training):
            rest = {"split_dataset_ratio": 0, "dataset_sample": sample and max(1, sample - len(held_out))}
            training, _ = super().post_process(training, **{**options, **rest})
        return training if len(training) else None, dataset.select(held_out) if held_out else None

    def concat_datasets(self, datasets: list[Table]) -> Table | None:
        """It is called once all datasets are split, and with none only where no row was held out."""
        if not datasets and _splitter().wanted:
            raise SetupError(
                "--split_dataset_ratio finds no rows to hold out: all are about the same image, clip or document, "
                "or are linked by those that they share. Add rows about other files, or give --val_dataset."
            )
        return super().concat_datasets(datasets)


def _splitter() -> Splitter:
    reading = READING.get()
    return reading.splitter if reading else Splitter()


def _split_stream(
    stream: IterableDataset, ratio: float, splitter: Splitter, files: MediaFiles
) -> tuple[IterableDataset, IterableDataset | None]:
    """A stream's rows have no numbers that hold in every worker, so they are known by their origins."""
    origins, keys = [], []
    for row in _media_of(stream):
        origins.append(row[ORIGIN_KEY])
        keys.append(files.keys(row))
    held_out = frozenset(origins[number] for number in splitter.hold_out(keys, int(len(keys) * ratio), None))
    training, validation = (stream.filter(partial(_is_on_side, held_out, side)) for side in (False, True))
    return training, validation if held_out else None


def _is_on_side(held_out: frozenset[str], is_validation: bool, row: Record) -> bool:
    return (row[ORIGIN_KEY] in held_out) == is_validation


def _media_columns(dataset: Table) -> list[str]:
    return [name for name in COLUMNS if name in (dataset.features or ())]


def _media_of(dataset: Table) -> Iterator[Record]:
    """Each row's media and origin, without reading its text."""
    names = [name for name in (*COLUMNS, ORIGIN_KEY) if name in dataset.features]
    for batch in dataset.select_columns(names).iter(batch_size=64):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def leaks_between(training: object, validation: object, root: str | None, decode: bool = False) -> list[RowError]:
    """A warning for each validation row whose media is in training too. Streams are not read for this."""
    if not all(isinstance(rows, Dataset) and _media_columns(rows) for rows in (training, validation)):
        return []
    return list(leaks(_media_of(training), _media_of(validation), MediaFiles(root, decode)))
