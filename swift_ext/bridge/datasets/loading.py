"""Loads datasets for our models so that each row knows its file and line, and none is altered on the way."""

from __future__ import annotations

import os
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from datasets import Dataset, Features, IterableDataset, Value, load_dataset_builder
from modelscope.hub.utils.utils import get_cache_dir
from swift.arguments import BaseArguments, SftArguments
from swift.dataset import AutoPreprocessor, DatasetLoader, DatasetMeta, RowPreprocessor, SubsetDataset
from swift.dataset.dataset_syntax import DatasetSyntax
from swift.utils import JsonlWriter, safe_ddp_context

from swift_ext.bridge.datasets.converting import STOCK
from swift_ext.bridge.datasets.joining import Joining, Table, mix_streams
from swift_ext.bridge.datasets.preprocessing import BATCH_ROWS, CACHE_FORMAT, HIDDEN_SOLUTION
from swift_ext.bridge.datasets.skipping import READING
from swift_ext.bridge.patches import extend, family_of
from swift_ext.data import arrow_column, entries, folders, readers, records
from swift_ext.data.records import KEPT_SOLUTION, FileError, Outcomes, Record
from swift_ext.errors import ORIGIN_KEY, Origin, RowError, SetupError

Preprocess = Callable[..., Table]
Read = Callable[[Sequence[str]], Outcomes]

MEDIA_FOLDERS = ("imagefolder", "videofolder", "pdffolder")
MOST_OPEN_FILES = 32
"""How many of a folder's files a stream draws from at a time."""
LEFT_TO_DATASETS = (".txt", ".text", ".arrow", ".xml", ".hdf5", ".lance", ".pandas")
"""The other endings for which ms-swift finds a loader in `datasets`."""


def path_of(dataset: str) -> str:
    """The file, folder or hub id in one value of `--dataset`, without its subset or count of rows."""
    return str(DatasetSyntax.parse(dataset).dataset)


def require_dataset(dataset: str) -> None:
    """Refuse a file that does not exist, which ms-swift would look for on the hub."""
    path = path_of(dataset)
    if (records.is_supported(path) or os.path.isabs(path)) and not os.path.exists(path):
        raise SetupError(f"There is no dataset {os.path.abspath(path)}.")


def extend_loader(
    original: Callable[..., Table], loader: DatasetLoader, *arguments: object, **keywords: object
) -> Table:
    """Give the loader our subclass while it loads for one of our models."""
    return original(loader if READING.get() is None else extend(loader, Loader), *arguments, **keywords)


class Loader(Joining):
    """Reads the files that `readers` takes itself, and numbers the rows of whatever `datasets` reads."""

    def _load_dataset_path(self, dataset_path: str, dataset_meta: DatasetMeta) -> Table:
        if records.is_supported(dataset_path):
            return self._load_files(dataset_path, [dataset_path], dataset_meta.preprocess_func)
        if not dataset_path.endswith(LEFT_TO_DATASETS):
            detail = "The file's name does not end as a dataset's does."
            raise FileError("unreadable_dataset", detail, f"Give {records.FORMATS}.", Origin(dataset_path, 1))
        if dataset_path.endswith((".txt", ".text")) and _is_stock(dataset_meta.preprocess_func):
            folders.refuse_labels_as_text(dataset_path, [dataset_path])
        preprocess = partial(_with_origins, dataset_meta.preprocess_func, dataset_path)
        return super()._load_dataset_path(dataset_path, replace(dataset_meta, preprocess_func=preprocess))

    def _load_repo_dataset(self, dataset_id: str, subset: SubsetDataset, **options: object) -> Table:
        parts = []
        for split in subset.split:
            name = dataset_id if subset.subset == "default" else f"{dataset_id}:{subset.subset}"
            name = f"{name}[{split}]" if len(subset.split) > 1 else name
            if _is_stock(subset.preprocess_func) and (paths := _files_of(dataset_id, subset.subset, split)):
                parts.append(self._load_files(name, paths, subset.preprocess_func))
            else:
                preprocess = partial(_with_origins, subset.preprocess_func, name)
                one_split = replace(subset, split=[split], preprocess_func=preprocess)
                parts.append(super()._load_repo_dataset(dataset_id, one_split, **options))
        return self.concat_datasets(parts)

    def _load_files(self, name: str, paths: list[str], preprocess: Preprocess) -> Table:
        read = partial(_read, dict(self.columns or {}), _is_stock(preprocess))
        columns, file_rows = _look_through(read, paths)
        self.file_rows = file_rows + (self.file_rows or Counter())
        dataset = _with_origins(
            preprocess,
            name,
            _stream(read, columns, file_rows) if self.streaming else _store(read, columns, paths),
            num_proc=self.num_proc,
            load_from_cache_file=self.load_from_cache_file,
            strict=self.strict,
            enable_auto_mapping=not self.disable_auto_column_mapping,
        )
        return RowPreprocessor.remove_useless_columns(dataset) if self.remove_unused_columns else dataset


def _is_stock(preprocess: Preprocess) -> bool:
    """A user's own preprocessor expects what `datasets` gives it, such as decoded images."""
    return type(preprocess) in (AutoPreprocessor, *STOCK)


def _files_of(folder: str, subset: str, split: str) -> list[str]:
    """The files that `datasets` takes for a local folder's split, provided that `readers` reads them as it would.

    A folder that it would take for something else than it is, is refused.
    """
    if not os.path.isdir(folder):
        return []
    try:
        with safe_ddp_context(None, True):
            builder = load_dataset_builder(folder, subset, cache_dir=os.path.join(get_cache_dir(), "datasets"))
    except (OSError, ValueError, TypeError, KeyError):
        # ms-swift's own attempt follows. It mends some folders first, and otherwise says what is wrong.
        return []
    config = builder.config
    found = (config.data_files or {}).get(split, [])
    if builder.name == "text":
        folders.refuse_labels_as_text(folder, found)
    elif builder.name in MEDIA_FOLDERS and found and not any(map(_is_metadata, found)):
        folders.refuse_bare_media(folder)
    has_options = getattr(config, "field", None) or getattr(config, "column_names", None)
    if builder.name not in ("json", "csv", "parquet", "webdataset") or has_options:
        return []
    if not all(records.is_supported(path) and os.path.isfile(path) for path in found):
        return []
    return [os.path.normpath(os.path.join(folder, os.path.relpath(path, os.path.realpath(folder)))) for path in found]


def _is_metadata(path: str) -> bool:
    """An archive may hold the metadata file."""
    return os.path.basename(path).startswith("metadata.") or path.endswith(".zip")


def _read(columns: dict[str, str], stock: bool, paths: Sequence[str]) -> Outcomes:
    for outcome in chain.from_iterable(map(readers.read, paths)):
        if isinstance(outcome, dict):
            outcome = records.renamed(outcome, columns) if columns else outcome
            if stock and "solution" in outcome:
                outcome[HIDDEN_SOLUTION] = outcome[KEPT_SOLUTION] = outcome.pop("solution")
        yield outcome


def _look_through(read: Read, paths: list[str]) -> tuple[Features, Counter[str]]:
    """The files' columns, and the sound records in each. Broken ones are named, whether or not the rest are cached."""
    columns: Record = {}
    file_rows, reading = Counter[str](), READING.get()
    for path in paths:
        for outcome in read([path]):
            if not isinstance(outcome, RowError):
                columns.update(outcome)
                file_rows[path] += 1
            elif reading:
                reading.skip(outcome)
    if not columns:
        raise FileError(
            "no_rows", "The file holds no usable record.", "Add rows, or leave it out.", Origin(paths[0], 1)
        )
    return arrow_column.features(columns), file_rows


def _store(read: Read, columns: Features, paths: list[str]) -> Dataset:
    given = {"read": read, "paths": tuple(paths), "version": (CACHE_FORMAT, *map(_stamp, paths))}
    with safe_ddp_context(None, True):
        cache = os.path.join(get_cache_dir(), "datasets")
        return Dataset.from_generator(_sound_records, columns, cache, gen_kwargs=given, writer_batch_size=BATCH_ROWS)


def _stream(read: Read, columns: Features, file_rows: Counter[str]) -> IterableDataset:
    """Where the job shuffles, the files are dealt into lanes, and rows are drawn from all lanes at once."""
    reading, paths = READING.get(), list(file_rows)
    if reading is None or reading.shuffle_seed is None or len(paths) == 1:
        return IterableDataset.from_generator(_sound_records, columns, {"read": read, "paths": tuple(paths)})
    random.Random(reading.shuffle_seed).shuffle(paths)
    lanes = [tuple(paths[start::MOST_OPEN_FILES]) for start in range(min(MOST_OPEN_FILES, len(paths)))]
    streams = [IterableDataset.from_generator(_sound_records, columns, {"read": read, "paths": each}) for each in lanes]
    sizes = [sum(file_rows[path] for path in lane) for lane in lanes]
    return mix_streams(streams, sizes, reading.shuffle_seed)


def _stamp(path: str) -> tuple[object, ...]:
    status = os.stat(path)
    return os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _sound_records(read: Read, paths: tuple[str, ...], version: tuple[object, ...] = ()) -> Iterator[Record]:
    """`version` is only part of the cache's key."""
    return (outcome for outcome in read(paths) if not isinstance(outcome, RowError))


def _with_origins(preprocess: Preprocess, name: str, dataset: Table, **options: object) -> Table:
    """A `preprocess_func` that is a plain function may drop the origins. Its own output is numbered then."""
    dataset = RowPreprocessor.get_features_dataset(dataset)
    if _is_stock(preprocess):
        # `datasets` would stop at the first file that it cannot decode, without naming its row.
        for column, feature in dataset.features.items():
            if (undecoded := arrow_column.undecoded(feature)) != feature:
                dataset = dataset.cast_column(column, undecoded)
    return _numbered(preprocess(_numbered(dataset, name), **options), f"{name} (preprocessed)")


def _numbered(dataset: Table, name: str) -> Table:
    dataset = RowPreprocessor.get_features_dataset(dataset)
    if ORIGIN_KEY in dataset.features:
        return dataset
    features = Features({**dataset.features, **arrow_column.features([ORIGIN_KEY])})
    if isinstance(dataset, IterableDataset):
        return dataset.map(lambda _, index: {ORIGIN_KEY: f"{name}:{index + 1}"}, with_indices=True, features=features)
    origins = [f"{name}:{index + 1}" for index in range(len(dataset))]
    return dataset.add_column(ORIGIN_KEY, origins, feature=features[ORIGIN_KEY])


def tag_without_inference(original: Callable[..., Table], dataset: Table, ds_name: str) -> Table:
    """ms-swift's tag makes a stream forget its column types, and Arrow would then guess them."""
    if not isinstance(dataset, IterableDataset) or ORIGIN_KEY not in (dataset.features or ()):
        return original(dataset, ds_name)
    features = Features({**dataset.features, "dataset": Value("string")})
    return IterableDataset.from_generator(_tagged, features, {"rows": dataset, "name": ds_name})


def _tagged(rows: IterableDataset, name: str) -> Iterator[Record]:
    return ({**row, "dataset": name} for row in rows)


def keep_long_rows(original: Callable[..., Dataset], args: BaseArguments, dataset: Dataset) -> Dataset:
    """ms-swift drops a cached dataset's long rows unnamed. Training plans each row again, and names them."""
    return dataset if family_of(args) and isinstance(args, SftArguments) else original(args, dataset)


def write_without_origins(
    original: Callable[..., None], self: JsonlWriter, obj: object, *arguments: object, **keywords: object
) -> None:
    """For `swift infer`'s results, and for the validation rows that training splits off and saves."""

    def public(row: object) -> object:
        if not isinstance(row, dict) or ORIGIN_KEY not in row:
            return row
        # `Dataset.to_list` hands over cells as they are stored.
        decoded = {name: arrow_column.decode(value) for name, value in row.items()}
        return records.own_columns(entries.anchored(decoded, os.environ.get("ROOT_IMAGE_DIR")))

    original(self, list(map(public, obj)) if isinstance(obj, list) else public(obj), *arguments, **keywords)
