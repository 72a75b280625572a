"""What a training job tells its user: a summary, warnings that save the run, and what to do with the checkpoint."""

from __future__ import annotations

import json
import logging
import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from datasets import Dataset, IterableDataset
from swift.arguments import BaseArguments, SftArguments
from swift.pipelines.base import SwiftPipeline
from swift.pipelines.train.sft import SwiftSft
from swift.utils import is_local_master
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from swift_ext import settings
from swift_ext.bridge.datasets.joining import file_shares
from swift_ext.bridge.job import job_of
from swift_ext.bridge.patches import extend, family_of
from swift_ext.bridge.training.costs import describe_step
from swift_ext.bridge.training.tensorboard import tolerate_lost_record
from swift_ext.data.shares import FileShare, describe_shares
from swift_ext.errors import SetupError
from swift_ext.families.registry import FAMILIES
from swift_ext.json_files import optional_json
from swift_ext.launch import Event, Mode, as_argument, is_our_plugin
from swift_ext.modeling.any_model.parts import is_image_text_type
from swift_ext.modeling.parts import describe_learning
from swift_ext.outputs import BEST_LINK
from swift_ext.terminal import say

logger = logging.getLogger("swift_ext")

FEWEST_STEPS = 50
"""A rule of thumb: at the usual learning rates, a shorter run barely changes the model's answers."""
MINOR_METRICS = ("runtime", "per_second", "_time", "train_speed", "total_flos", "_share", "_seconds", "global_step")
"""Parts of the names of figures that only the whole log shows."""


def narrate(pipeline: SwiftPipeline) -> None:
    """Under `swift-ext`, narrate any model's job. Under bare `swift`, only give our models their warnings."""
    args, launched = pipeline.args, bool(settings.launch_mode())
    if launched and settings.overwrite() and not family_of(args):
        raise SetupError(f"--overwrite would do nothing. {inactive_warning(args)}")
    if any(settings.form_flags()) and not family_of(args):
        raise SetupError(f"--choices and --schema would do nothing. {inactive_warning(args)}")
    if not is_local_master():
        return
    training = isinstance(pipeline, SwiftSft) and isinstance(args, SftArguments)
    if training and settings.launch_mode() == Mode.RELAYED:
        Event("output_dir", args.output_dir).send()
    if launched and not family_of(args):
        logger.warning(inactive_warning(args))
    if training and (launched or family_of(args)):
        extend(pipeline, NarratedTraining)


def inactive_warning(args: BaseArguments) -> str:
    """Says that a job runs on stock ms-swift, with the flag that opts in where there is one."""
    warning = f"swift_ext is not active for this model ({args.model_type}), so ms-swift runs it as it would alone."
    config = optional_json(Path(getattr(args, "model_dir", None) or "", "config.json"))
    if "auto_map" in config:
        warning += " That runs the Python code in the checkpoint."
    for family in FAMILIES.values():
        if family.opt_in and family.builtin_type == args.model_type:
            return f"{warning} Add --model_type {family.name} to turn it on."
    if is_image_text_type(config.get("model_type")):
        return f"{warning} Add --model_type auto_ext to turn it on."
    return f"{warning} swift_ext's model types are {', '.join(FAMILIES)}."


class NarratedTraining(SwiftSft):
    """Speaks before the first step, when their number is known, and after the last."""

    rows_read: int | None = None
    shares: Sequence[FileShare] = ()

    def _get_dataset(self) -> tuple[Dataset | IterableDataset | None, ...]:
        training, validation = super()._get_dataset()
        if not self.args.cached_dataset:
            self.shares = file_shares(training)
            if self.shares:
                self.rows_read = sum(each.rows for each in self.shares)
            elif isinstance(training, Dataset):
                self.rows_read = len(training)
        return training, validation

    def train(self, trainer: Trainer) -> dict[str, object]:
        tolerate_lost_record(trainer)
        trainer.add_callback(_Narrator(self, trainer))
        return super().train(trainer)

    def run(self) -> dict[str, object]:
        result = super().run()
        if settings.launch_mode():
            last, best = result.get("last_model_checkpoint"), result.get("best_model_checkpoint")
            print(text := closing(self.args, last, best), flush=True)
            Event("checkpoint", text, {"path": best or last}).send()
        return result


class _Narrator(TrainerCallback):
    def __init__(self, pipeline: NarratedTraining, trainer: Trainer) -> None:
        self.pipeline, self.trainer = pipeline, trainer

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **keywords: object
    ) -> None:
        job = self.pipeline.args
        learning = [weight for weight in self.trainer.model.parameters() if weight.requires_grad]
        if settings.launch_mode():
            say(self._summary(args, state, sum(getattr(weight, "ds_numel", weight.numel()) for weight in learning)))
        if state.max_steps < FEWEST_STEPS:
            logger.warning(few_steps_warning(args, job.packing, state.max_steps))

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Mapping[str, object],
        **keywords: object,
    ) -> None:
        if state.is_world_process_zero and settings.launch_mode() == Mode.RELAYED:
            figures = {name: value for name, value in logs.items() if isinstance(value, int | float)}
            text = describe_metrics(logs, state.global_step, state.max_steps)
            Event("step", text, {**figures, "step": state.global_step}).send()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **keywords: object
    ) -> None:
        patience = getattr(args, "early_stop_interval", None)
        if patience and state.global_step < state.max_steps and state.is_world_process_zero:
            say(
                f"Training stopped early, at step {state.global_step} of {state.max_steps}: "
                f"{args.metric_for_best_model} has not improved over {patience} checkpoints (--early_stop_interval)."
            )

    def _summary(self, args: TrainingArguments, state: TrainerState, weights: int) -> str:
        job, rows = job_of(self.pipeline.args), self.pipeline.rows_read
        flags = job.args
        data = ", ".join([*flags.dataset, *flags.cached_dataset])
        batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * job.ranks
        resumed = f", going on from step {state.global_step}" if state.global_step else ""
        lines = {
            "Model": f"{flags.model} ({flags.model_type}, {str(flags.torch_dtype).removeprefix('torch.')})",
            "Tuning": f"{job.method}, {job.tuner}, {weights:,} weights learn",
            "From": f"{', '.join(_started_from(flags))}, whose adapter trains on" if _started_from(flags) else "",
            "Learns": describe_learning(self.pipeline.model) if job.family else "",
            "Data": data if rows is None else f"{data}, {rows:,} rows read",
            "Files": describe_shares(self.pipeline.shares) if len(self.pipeline.shares) > 1 else "",
            "Steps": f"{state.max_steps:,}, each of up to {describe_step(batch, job.packing)}{resumed}",
            "Device": f"{job.ranks} x {args.device.type}",
        }
        return "\n".join(f"{name:<8}{text}" for name, text in lines.items() if text)


def describe_metrics(metrics: Mapping[str, object], step: int, steps: int) -> str:
    """What the trainer logs at one step, as one short line."""
    parts = [f"step {step}/{steps}"]
    for name, value in metrics.items():
        if not any(minor in name for minor in MINOR_METRICS):
            parts.append(f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}")
    return "  ".join(parts)


def few_steps_warning(args: TrainingArguments, packing: bool, steps: int) -> str:
    """Says that a run of `steps` is too short, with each flag that would lengthen this one."""
    remedies = []
    if args.max_steps > 0:
        remedies.append(f"--max_steps {FEWEST_STEPS} or more")
    else:
        if args.gradient_accumulation_steps > 1:
            remedies.append("--gradient_accumulation_steps 1")
        if args.per_device_train_batch_size > 1:
            remedies.append("a lower --per_device_train_batch_size")
        if packing:
            remedies.append("--packing false (a pack holds many rows)")
        remedies.append(f"--num_train_epochs {math.ceil(args.num_train_epochs * FEWEST_STEPS / max(steps, 1))}")
    return (
        f"This run takes only {steps} optimiser step{'' if steps == 1 else 's'}, probably too few to learn from. "
        f"For more, use {' or '.join(remedies)}."
    )


def closing(args: SftArguments, last: str | None, best: str | None) -> str:
    """Says where the checkpoint is, and gives the commands to score, try and merge it."""
    if not last:
        return "Training has ended, and saved no checkpoint. Set --save_strategy epoch or steps to keep one."
    link = Path(args.output_dir, BEST_LINK)
    chosen = link if best and link.resolve() == Path(best).resolve() else best or last
    checkpoint = ["--adapters" if args.is_adapter else "--model", as_argument(chosen)]
    # A checkpoint's own plugins are never loaded.
    if plugins := [plugin for plugin in args.external_plugins if not is_our_plugin(plugin)]:
        checkpoint += ["--external_plugins", *map(as_argument, plugins)]
    rows, held_out = _rows_to_try(args)
    commands = {}
    if family_of(args) and rows:
        before = next(map(as_argument, _started_from(args)), "base")
        against = ["--against", before] if args.is_adapter else []
        commands["Score it:"] = ["score", *checkpoint, "--dataset", *rows, *against]
    # Only a generative model can chat.
    if args.task_type == "causal_lm":
        commands["Try it:"] = ["infer", *checkpoint]
    elif rows:
        commands["Try it:"] = ["infer", *checkpoint, "--val_dataset", *rows]
    if args.tuner_type in args.adapters_can_be_merged or (family_of(args) and args.is_adapter):
        commands["Merge it:"] = ["export", *checkpoint, "--merge_lora", "true"]
    lines = [f"The checkpoint is {_quoted(last)}"]
    if best and best != last:
        lines = [f"The last checkpoint is {_quoted(last)}, and the best on validation is {_quoted(best)}"]
    for label, words in commands.items():
        lines.append(f"  {label:<10}{shlex.join(['swift-ext', *words])}")
    if "Score it:" in commands and _started_from(args):
        lines.append(
            "To make sure that it has not got worse, add the earlier validation rows and --no_worse_than 0.02."
        )
    if "Score it:" in commands and not held_out:
        lines.append("That scores the rows that it was trained on. For a fair score, give --dataset other rows.")
    return "\n".join(lines)


def _started_from(args: SftArguments) -> list[str]:
    """The adapters that the job trains on."""
    return list(args.adapters) if args.is_adapter else []


def _rows_to_try(args: SftArguments) -> tuple[list[str], bool]:
    """The datasets to score on, followed by the flags that reading them takes, and whether they were held out."""
    split = Path(args.output_dir, "val_dataset.jsonl")
    if args.split_dataset_ratio and split.is_file():
        # These rows were stored with their columns renamed.
        return [as_argument(split)], True
    words = [*map(as_argument, args.val_dataset or args.dataset)]
    if words and args.columns:
        words += ["--columns", json.dumps(args.columns, ensure_ascii=False)]
    if words and args.custom_dataset_info:
        words += ["--custom_dataset_info", *map(as_argument, args.custom_dataset_info)]
    if words and args.disable_auto_column_mapping:
        words += ["--disable_auto_column_mapping", "true"]
    return words, bool(args.val_dataset)


def _quoted(path: str) -> str:
    return shlex.quote(as_argument(path))
