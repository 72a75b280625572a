"""The rows to score: all of them in their files' order, with the broken ones in their places."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from swift.arguments.base_args.data_args import DataArguments
from swift.dataset import load_dataset
from swift.utils import import_external_file, json_parse_to_dict

from swift_ext.bridge.datasets.loading import require_dataset
from swift_ext.bridge.datasets.skipping import reading
from swift_ext.bridge.flags import defaults
from swift_ext.bridge.job import lent_variables, parse_flags, read_job
from swift_ext.config import flags_in
from swift_ext.data import records
from swift_ext.data.in_order import RowOrError, RowsWithErrors
from swift_ext.errors import RowError, SetupError
from swift_ext.job import Job

logger = logging.getLogger("swift_ext")

ORDER_FLAGS = (
    "strict",
    "streaming",
    "packing",
    "dataset_shuffle",
    "val_dataset_shuffle",
    "data_seed",
    "remove_unused_columns",
)
"""`swift infer` takes these too, but scoring reads every row whole and in order."""


@dataclass
class RowArguments:
    """The flags of `swift infer` that decide what the rows are. They need no model."""

    columns: str | None = None
    external_plugins: list[str] = field(default_factory=list)
    custom_dataset_info: list[str] = field(default_factory=list)
    disable_auto_column_mapping: bool = False
    dataset_num_proc: int = 1
    load_from_cache_file: bool = False
    download_mode: str = "reuse_dataset_if_exists"
    use_hf: bool = False
    hub_token: str | None = None
    model_flags: list[str] = field(default_factory=list, init=False)
    """The command's other words, which each checkpoint parses for itself."""


def read_scoring_job(words: Sequence[str]) -> Job:
    """The job that `words`, flags of `swift infer`, ask for. It has no model yet."""
    words = _without_training_flags(words)
    return read_job(lambda: _parse(words), words)


def _without_training_flags(words: Sequence[str]) -> list[str]:
    """Leave out, and name, the flags of a recipe that bear only on training, so that one list serves each command."""
    of_training = (defaults("sft").keys() | defaults("rlhf").keys()) - defaults("infer").keys() | set(ORDER_FLAGS)
    kept: list[str] = []
    left_out: list[str] = []
    current = kept
    for word in words:
        for name in flags_in([word]):
            current = left_out if name in of_training else kept
        current.append(word)
    if left_out:
        names = ", ".join(f"--{name}" for name in flags_in(left_out))
        logger.warning("These flags are for training, and change nothing here: %s.", names)
    return kept


def _parse(words: Sequence[str]) -> RowArguments:
    """Plugins are imported, since they may register datasets and metrics."""
    args, others = parse_flags(RowArguments, words)
    args.model_flags = others
    for plugin in args.external_plugins:
        if not os.path.isfile(plugin):
            raise SetupError(f"There is no plugin {os.path.abspath(plugin)}.")
        import_external_file(plugin)
    DataArguments._init_custom_dataset_info(args)
    return args


def load_rows(job: Job, datasets: Sequence[str]) -> list[RowOrError]:
    """Read `datasets` as training does, but keep every column and the order."""
    return [row for dataset in datasets for row in StoredRows(job, dataset)]


class StoredRows:
    """One dataset's rows in their order. They stay on disk until they are gone through."""

    def __init__(self, job: Job, dataset: str) -> None:
        with lent_variables(job.variables):
            self._rows = _load(dataset, job.args)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[RowOrError]:
        return (replace(row, record=records.without_nulls(row.record)) for row in self._rows)


def _load(dataset: str, args: RowArguments) -> RowsWithErrors:
    require_dataset(dataset)
    errors: list[RowError] = []
    try:
        with reading(errors.append):
            loaded, _ = load_dataset(
                [dataset],
                columns=json_parse_to_dict(args.columns),
                remove_unused_columns=False,
                disable_auto_column_mapping=args.disable_auto_column_mapping,
                num_proc=args.dataset_num_proc,
                load_from_cache_file=args.load_from_cache_file,
                download_mode=args.download_mode,
                use_hf=args.use_hf or None,
                hub_token=args.hub_token,
            )
    except (AssertionError, OSError, ValueError) as error:
        first = f" The first fault: {errors[0]}" if errors else ""
        raise SetupError(f"{dataset} cannot be loaded: {error}{first}") from error
    return RowsWithErrors(loaded, errors)
