"""The disk that the feature cache may take beside a run's checkpoints, and how much of the dataset that holds."""

from __future__ import annotations

import math
import shutil
from pathlib import Path

from transformers import TrainerState, TrainingArguments

from swift_ext.modeling.costs.memory import FLOAT, MemorySettings
from swift_ext.modeling.costs.sizes import Weights

SPARE_BYTES = 10**9
"""Left free in any case, for logs and for other programs."""


def checkpoint_bytes(weights: Weights, settings: MemorySettings, is_adapter: bool, only_model: bool) -> int:
    """The size of one checkpoint."""
    model = weights.learning * settings.learning_bytes
    if not is_adapter:
        model += (weights.total - weights.learning) * settings.weight_bytes
    if only_model:
        return model
    optimiser = weights.learning * settings.optimiser_bytes
    # DeepSpeed also saves the model in a file of its own, and a float32 copy of what learns.
    return model + optimiser if settings.zero_stage is None else 2 * model + optimiser + FLOAT * weights.learning


def most_checkpoints(args: TrainingArguments, state: TrainerState) -> int:
    """How many new checkpoints lie on the disk at once. An old one is deleted only after the next is written."""
    if args.save_strategy == "no":
        return 0
    if args.save_strategy == "epoch":
        saves = math.ceil(state.num_train_epochs - (state.epoch or 0))
    else:
        interval = state.save_steps if args.save_strategy == "steps" else state.eval_steps
        saves = math.ceil((state.max_steps - state.global_step) / (interval or state.max_steps))
    # The best one may be kept beside the last.
    return min(saves, max(args.save_total_limit, 2) + 1) if args.save_total_limit else saves


def spare_disk(cache: Path, output: Path, checkpoints_bytes: int) -> int:
    """What the disk of the folder `cache` has free, once the checkpoints are written to `output`."""
    cache, output = _existing(cache), _existing(output)
    reserved = checkpoints_bytes if cache.stat().st_dev == output.stat().st_dev else 0
    return max(0, shutil.disk_usage(cache).free - reserved - SPARE_BYTES)


def _existing(path: Path) -> Path:
    path = path.expanduser().absolute()
    return next(each for each in (path, *path.parents) if each.exists())


def describe_share(cap_bytes: int, token_bytes: int, media_tokens: int | None) -> str:
    """How much a cache of that size holds. `media_tokens` may count an image several times, and is None if unknown."""
    tokens = cap_bytes // token_bytes
    if media_tokens is None:
        return f"That holds {tokens:,} tokens of media. The dataset's are not known before it is read."
    if tokens >= media_tokens:
        return "That holds all of the dataset's media."
    return (
        f"That holds at least {100 * tokens // media_tokens}% of the dataset's media, which takes up to "
        f"{media_tokens * token_bytes / 1e9:,.1f} GB. For the rest, the tower runs in every epoch."
    )
