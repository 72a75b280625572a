"""A training job's template and rows, for the checker: no weights, no device and no output folder."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from datasets import Dataset
from swift.arguments import BaseArguments, RLHFArguments, SftArguments
from swift.dataset import DatasetLoader
from swift.pipelines.utils import get_cached_dataset
from swift.utils import safe_snapshot_download

from swift_ext import register
from swift_ext.bridge.datasets.loading import path_of, require_dataset
from swift_ext.bridge.datasets.skipping import reading
from swift_ext.bridge.job import lent_variables, parse_flags, read_job
from swift_ext.bridge.models import open_model
from swift_ext.bridge.patches import family_of
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.bridge.training.costs import zero_config
from swift_ext.bridge.training.prompts import PromptTemplate
from swift_ext.config import Config, flags_in
from swift_ext.data.records import FileError
from swift_ext.errors import RowError, SetupError
from swift_ext.families.registry import FAMILIES
from swift_ext.job import Job
from swift_ext.runner.schedule import Options
from swift_ext.settings import positive_integer


@dataclass(frozen=True)
class TrainingData:
    """What a training job would read."""

    job: Job
    template: MediaTemplate
    splits: dict[str, Dataset]
    """The rows for "training" and for "validation", where there are any."""
    dropped: list[RowError]
    """What failed before it could be planned."""
    options: Options
    """What decides the training rows' packs."""


class _DataOnly:
    """Takes every training flag, and acts only on those that shape the data. The others are kept for the plan."""

    only_plans = True

    def __post_init__(self: SftArguments) -> None:
        deepspeed, quant_method = self.deepspeed, self.quant_method
        self.deepspeed = self.quant_method = None
        BaseArguments.__post_init__(self)
        self._init_eval_strategy()
        self.deepspeed, self.quant_method = deepspeed and zero_config(deepspeed), quant_method

    def _init_adapters(self: SftArguments) -> None:
        options = {"use_hf": self.use_hf, "hub_token": self.hub_token, "download_model": False}
        self.adapters = [safe_snapshot_download(adapter, **options) for adapter in self.adapters]


@dataclass
class _SupervisedArguments(_DataOnly, SftArguments):
    pass


@dataclass
class _PreferenceArguments(_DataOnly, RLHFArguments):
    def __post_init__(self) -> None:
        if self.rlhf_type == "grpo":
            self.use_vllm = False
            self._init_grpo()
        super().__post_init__()


def read_training_job(words: Sequence[str], ranks: int | None = None) -> Job:
    """The job that `swift sft WORDS` would run, or `swift rlhf WORDS` if they name an `rlhf_type`.

    Without `ranks`, there are as many as the launcher's variables would start.
    """
    register()
    config = Config.of(words)
    try:
        return read_job(lambda: _parse(config.words), words, config.environment, ranks or _launched_ranks(config))
    except (AssertionError, AttributeError, OSError, ValueError) as error:
        raise SetupError(str(error)) from error


def load_training_data(job: Job) -> TrainingData:
    """Build the job's template and load its rows. A broken row is listed, and stops nothing."""
    try:
        template = open_model(job).template
    except (AssertionError, ValueError) as error:
        raise SetupError(str(error)) from error
    args = copy.copy(job.args)
    args.strict = False
    if job.streaming:
        # Workers need rows by number. Unshuffled, `file#N` takes the first N as a stream does.
        args.streaming = args.dataset_shuffle = args.val_dataset_shuffle = False
    dropped: list[RowError] = []
    with lent_variables(job.variables):
        parts = _load(args, dropped)
    splits = {name: rows for name, rows in zip(("training", "validation"), parts, strict=True) if rows is not None}
    template = _as_in_training(template, job, splits.get("training"))
    return TrainingData(job, template, splits, dropped, Options.of(job, template.max_length))


def _launched_ranks(config: Config) -> int:
    variables = config.job_environment()
    each_node = positive_integer("NPROC_PER_NODE", variables.get("NPROC_PER_NODE", 1))
    return each_node * positive_integer("NNODES", variables.get("NNODES", 1))


def _as_in_training(template: MediaTemplate, job: Job, rows: Dataset | None) -> MediaTemplate:
    """The template as the job's trainer would use it on these training rows."""
    if rows is not None:
        template = template.for_rows(rows, resumes=job.resumes)
    if job.method == "grpo":
        return PromptTemplate.of(template, job.args.reward_funcs)
    if job.method == "kto":
        template.set_mode("kto")
    else:
        template.set_mode("rlhf" if job.is_rlhf else "train")
    return template


def _parse(words: list[str]) -> SftArguments:
    kind: type[SftArguments] = _PreferenceArguments if "rlhf_type" in flags_in(words) else _SupervisedArguments
    args, unknown = parse_flags(kind, words)
    if unknown and not args.ignore_args_error:
        raise SetupError(f"Training does not take {' '.join(unknown)}.")
    if not family_of(args):
        raise SetupError(
            f"{args.model} is a {args.model_type} model. The checker reads {', '.join(FAMILIES)}, and with "
            "--model_type auto_ext any other image-text model of transformers."
        )
    if not args.dataset and not args.cached_dataset:
        raise SetupError("Give --dataset.")
    for dataset in (*args.dataset, *args.val_dataset):
        require_dataset(dataset)
    return args


def _load(args: SftArguments, dropped: list[RowError]) -> list[Dataset | None]:
    """A file that would stop training is reported and left out, so that the others are still checked."""
    while True:
        try:
            with reading(dropped.append):
                loaded = args.load_dataset()
            break
        except FileError as error:
            dropped.append(error)
            file = error.origin.file if error.origin else ""
            if file not in map(path_of, [*args.dataset, *args.val_dataset]):
                return [None, None]
            args.dataset, args.val_dataset = (
                [entry for entry in entries if path_of(entry) != file] for entries in (args.dataset, args.val_dataset)
            )
            args.interleave_prob = None
        except (AssertionError, OSError, ValueError) as error:
            raise SetupError(f"The datasets cannot be loaded: {error}") from error
    return [
        DatasetLoader.concat_datasets(cached if rows is None else [*cached, rows])
        for cached, rows in zip(get_cached_dataset(args), loaded, strict=True)
    ]
