"""Makes a `Job` from ms-swift's flags, and keeps a job's environment variables from outliving it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn, TypeVar
from weakref import WeakValueDictionary

from swift.arguments import BaseArguments, RLHFArguments, SftArguments
from swift.utils.utils import _patch_get_type_hints
from transformers import HfArgumentParser

from swift_ext.bridge.patches import family_of
from swift_ext.errors import SetupError
from swift_ext.job import Job, Method
from swift_ext.settings import Settings

FULL_LOGITS_FLAGS = ("loss_type", "label_smoothing_factor", "enable_dft_loss", "enable_channel_loss")
"""Each of these leaves the loss to ms-swift."""

T = TypeVar("T")

_jobs: WeakValueDictionary[int, Job] = WeakValueDictionary()
"""By the id of their arguments, whose own attributes ms-swift would write into each checkpoint's args.json."""
_environment_lock = threading.RLock()


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SetupError(message)


def parse_flags(kind: type[T], words: Sequence[str]) -> tuple[T, list[str]]:
    """Build ms-swift's arguments of this `kind`, and list the words that are none of theirs.

    ms-swift's own parser would end the process at a wrong flag.
    """
    with _patch_get_type_hints():
        parser = _Parser([kind], add_help=False)
    args, unknown = parser.parse_args_into_dataclasses(list(words), return_remaining_strings=True)
    return args, unknown


def job_of(args: BaseArguments) -> Job:
    """The job of fully parsed `args`. The first call makes it, and reads the environment."""
    job = _jobs.get(id(args))
    if job is None:
        job = _jobs[id(args)] = _make(args)
    return job


def read_job(
    parse: Callable[[], BaseArguments],
    words: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
    ranks: int | None = None,
) -> Job:
    """Make a job inside this process, and leave the environment as it was.

    `parse` builds ms-swift's arguments. `variables` are a config's, which those of the shell override.
    """
    with _environment_lock:
        shell = dict(os.environ)
        with lent_variables({**(variables or {}), **shell}):
            args = parse()
            job = _make(args)
            added = dict(os.environ.items() - shell.items())
    job = _jobs[id(args)] = replace(job, words=tuple(words), variables=added, ranks=ranks or job.ranks)
    return job


@contextmanager
def lent_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Show `variables` to a call of ms-swift, which has no other way to take them, and undo all that it writes."""
    with _environment_lock:
        before = dict(os.environ)
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in os.environ.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


def _make(args: BaseArguments) -> Job:
    def flag(name: str) -> Any:
        """None where this command has no such flag."""
        return getattr(args, name, None)

    family = family_of(args)
    resumed = flag("resume_from_checkpoint")
    folders = [resumed] if resumed else flag("adapters") or []
    settings, verdict = Settings.read(), getattr(flag("model_meta"), "verdict", None)
    return Job(
        settings=settings.without_sharing() if verdict and not verdict.shares else settings,
        family=family.name if family else None,
        task=flag("task_type") or "causal_lm",
        method=_method(args),
        tuner=flag("tuner_type") or "lora",
        checkpoints=tuple(folder for folder in folders if isinstance(folder, str)),
        resumes=bool(flag("resume_from_checkpoint")) and not flag("resume_only_model"),
        output_dir=flag("output_dir"),
        ranks=flag("global_world_size") or 1,
        workers=flag("dataset_num_proc") or 1,
        strict=bool(flag("strict")),
        seed=flag("seed") or 0,
        data_seed=flag("data_seed") or 0,
        streaming=bool(flag("streaming")),
        max_length=flag("max_length"),
        truncation=flag("truncation_strategy"),
        packing=bool(flag("packing")),
        pack_length=flag("packing_length") or flag("max_length"),
        packs_in_order=flag("packing_strategy") == "sequential",
        full_logits=needs_full_logits(args),
        proof=str(verdict or ""),
        args=args,
    )


def needs_full_logits(args: BaseArguments) -> bool:
    """Whether the flags ask for a supervised loss that needs every logit."""
    if any(getattr(args, name, None) for name in FULL_LOGITS_FLAGS):
        return True
    # AdaLoRA adds its penalty to the model's own mean loss.
    return getattr(args, "use_logits_to_keep", None) is False or getattr(args, "tuner_type", None) == "adalora"


def _method(args: BaseArguments) -> Method | None:
    if isinstance(args, RLHFArguments):
        return "cpo" if args.rlhf_type == "simpo" else args.rlhf_type
    if isinstance(args, SftArguments):
        return "supervised"
    return None
