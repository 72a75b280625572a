"""Loads datasets for our models so that each row knows its file and line, and none is altered on the way."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from datasets import Dataset, Features, IterableDataset, Value
from modelscope.hub.utils.utils import get_cache_dir
from swift.arguments import SftArguments
from swift.dataset import RowPreprocessor
from swift.utils import safe_ddp_context

from swift_ext.bridge.datasets.skipping import SKIP, Skip
from swift_ext.bridge.patches import family_of
from swift_ext.data import arrow_column, readers, records
from swift_ext.data.records import FileError, Record
from swift_ext.errors import ORIGIN_KEY, Origin, RowError

CACHE_FORMAT = 1
"""Raise it when a file's stored rows would differ."""


def load_file(original: Callable[..., Any], self: Any, dataset_path: str, dataset_meta: Any) -> Any:
    skip = SKIP.get()
    if skip is None:
        return original(self, dataset_path, dataset_meta)
    if not records.is_supported(dataset_path):
        preprocess = partial(_with_origins, dataset_meta.preprocess_func, dataset_path)
        return original(self, dataset_path, replace(dataset_meta, preprocess_func=preprocess))
    dataset = RowPreprocessor.safe_rename_columns(_open(dataset_path, self.streaming, skip), self.columns or {})
    dataset = _with_origins(
        dataset_meta.preprocess_func,
        dataset_path,
        dataset,
        num_proc=self.num_proc,
        load_from_cache_file=self.load_from_cache_file,
        strict=self.strict,
        enable_auto_mapping=not self.disable_auto_column_mapping,
    )
    return RowPreprocessor.remove_useless_columns(dataset) if self.remove_unused_columns else dataset


def _open(path: str, stream: bool, skip: Skip) -> Any:
    """One pass finds the columns and the broken records, whether or not the rows are in the cache."""
    columns: Record = {}
    for outcome in readers.read(path):
        if isinstance(outcome, RowError):
            skip(outcome)
        else:
            columns.update(outcome)
    if not columns:
        raise FileError("no_rows", "The file holds no usable record.", "Add rows, or leave it out.", Origin(path, 1))
    status = os.stat(path)
    version = (CACHE_FORMAT, os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    options = {"features": arrow_column.features(columns), "gen_kwargs": {"path": path, "version": version}}
    if stream:
        return IterableDataset.from_generator(_sound_records, **options)
    with safe_ddp_context(None, True):
        return Dataset.from_generator(_sound_records, cache_dir=os.path.join(get_cache_dir(), "datasets"), **options)


def _sound_records(path: str, version: tuple[Any, ...]) -> Iterator[Record]:
    """`version` is only part of the cache's key."""
    return (outcome for outcome in readers.read(path) if not isinstance(outcome, RowError))


def load_repository(original: Callable[..., Any], self: Any, dataset_id: str, subset: Any, **options: Any) -> Any:
    if SKIP.get() is None:
        return original(self, dataset_id, subset, **options)
    parts = []
    for split in subset.split:
        name = dataset_id + f":{subset.subset}" * (subset.subset != "default") + f"[{split}]" * (len(subset.split) > 1)
        preprocess = partial(_with_origins, subset.preprocess_func, name)
        parts.append(original(self, dataset_id, replace(subset, split=[split], preprocess_func=preprocess), **options))
    return self.concat_datasets(parts)


def _with_origins(preprocess: Any, name: str, dataset: Any, **options: Any) -> Any:
    """A `preprocess_func` that is a plain function may drop the origins. Its own output is numbered then."""
    return _numbered(preprocess(_numbered(dataset, name), **options), f"{name} (preprocessed)")


def _numbered(dataset: Any, name: str) -> Any:
    dataset = RowPreprocessor.get_features_dataset(dataset)
    if ORIGIN_KEY in dataset.features:
        return dataset
    features = Features({**dataset.features, **arrow_column.features([ORIGIN_KEY])})
    if isinstance(dataset, IterableDataset):
        return dataset.map(lambda _, index: {ORIGIN_KEY: f"{name}:{index + 1}"}, with_indices=True, features=features)
    origins = [f"{name}:{index + 1}" for index in range(len(dataset))]
    return dataset.add_column(ORIGIN_KEY, origins, feature=features[ORIGIN_KEY])


def tag_without_inference(original: Callable[..., Any], dataset: Any, ds_name: str) -> Any:
    """ms-swift's tag makes a stream forget its column types, and Arrow would then guess them."""
    if not isinstance(dataset, IterableDataset) or ORIGIN_KEY not in (dataset.features or ()):
        return original(dataset, ds_name)
    features = Features({**dataset.features, "dataset": Value("string")})
    return IterableDataset.from_generator(_tagged, features, {"rows": dataset, "name": ds_name})


def _tagged(rows: Any, name: str) -> Iterator[Record]:
    return ({**row, "dataset": name} for row in rows)


def keep_long_rows(original: Callable[..., Any], args: Any, dataset: Any) -> Any:
    """ms-swift drops a cached dataset's long rows unnamed. Training plans each row again, and names them."""
    return dataset if family_of(args) and isinstance(args, SftArguments) else original(args, dataset)


def write_without_origins(original: Callable[..., Any], self: Any, obj: Any, *arguments: Any, **keywords: Any) -> Any:
    """For `swift infer`'s results, and for the validation rows that training splits off and saves."""

    def public(row: Any) -> Any:
        if not isinstance(row, dict) or ORIGIN_KEY not in row:
            return row
        # `Dataset.to_list` hands over cells as they are stored.
        return {name: arrow_column.decode(value) for name, value in row.items() if name != ORIGIN_KEY}

    return original(self, list(map(public, obj)) if isinstance(obj, list) else public(obj), *arguments, **keywords)
