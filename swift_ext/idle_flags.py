"""Refuses a flag that ms-swift would accept and then ignore, given the job's other flags."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from swift_ext.config import Flags
from swift_ext.errors import SetupError
from swift_ext.job import SwiftArguments
from swift_ext.json_files import optional_json

logger = logging.getLogger("swift_ext")

ASKING_FOR_NOTHING = ("0", "0.0", "-1", "false", "no", "none")
"""A flag that only switches something off is honoured where that thing never happens."""
LORA = "lora_* lorap_lr_ratio use_rslora use_dora use_swift_lora"
TARGETS = "target_modules target_regex target_parameters modules_to_save init_weights"
OWN_FLAGS_OF_TUNERS = {
    "adalora": "adalora_*",
    "adapter": "adapter_act adapter_length",
    "boft": "boft_*",
    "fourierft": "fourier_*",
    "llamapro": "llamapro_*",
    "vera": "vera_*",
}
TUNERS_WITHOUT_LORA = ("full", "adapter", "boft", "fourierft", "llamapro", "reft", "vera", "bone")
PEFT_NAMES = {"lora_rank": "r", "lora_bias": "bias"}
SHAPING_AN_ADAPTER = (
    *("lora_rank", "lora_alpha", "lora_dropout", "lora_bias", "use_rslora", "use_dora"),
    *(*TARGETS.split(), "freeze_llm", "freeze_vit", "freeze_aligner"),
)
SOURCES_OF_VALIDATION = "val_dataset cached_val_dataset split_dataset_ratio"
SAMPLING = "max_new_tokens temperature top_k top_p repetition_penalty num_beams stop_words"


@dataclass(frozen=True)
class Idle:
    """Flags that would do nothing in this job."""

    patterns: str
    """Their names, or patterns for them, with spaces between."""
    because_of: str
    """The flags whose values make it so."""
    reason: str
    """Completes "FLAG would do nothing", and says what to do."""
    even_if_off: bool = False


def refuse_idle_flags(
    command: str, args: SwiftArguments, given: Flags, configured: Flags, grpo_flags: Sequence[str] = ()
) -> None:
    """Raise a `SetupError` that names the idle flags among those `given`, of which `configured` are a config's.

    A typed flag overrides a config, so a config's key that a typed flag has made idle is only remarked on.
    """
    typed = {name for name, values in given.items() if configured.get(name) != values}
    for idle in _idle_in(command, args, given, grpo_flags):
        names = [name for name in given if _applies(idle, name, given[name])]
        if typed & set(idle.because_of.split()):
            if overridden := [name for name in names if name not in typed]:
                logger.info("The config's %s: not used %s", ", ".join(overridden), idle.reason)
            names = [name for name in names if name in typed]
        if names:
            raise SetupError(f"{', '.join(f'--{name}' for name in names)} would do nothing {idle.reason}")


def _applies(idle: Idle, name: str, values: Sequence[str]) -> bool:
    if not idle.even_if_off and " ".join(values).lower() in ASKING_FOR_NOTHING:
        return False
    return any(fnmatchcase(name, pattern) for pattern in idle.patterns.split())


def _idle_in(command: str, args: SwiftArguments, given: Flags, grpo_flags: Sequence[str]) -> Iterator[Idle]:
    yield Idle("num_labels problem_type decision_*", "", "for this model, which classifies nothing. Leave it out.")
    # `check` unsets these two while it parses.
    quant_method = args.quant_method or "".join(given.get("quant_method", ()))
    if "deepspeed" not in given:
        yield Idle("zero_hpz_partition_size", "deepspeed", "without --deepspeed zero3. Add that, or leave it out.")
    if not quant_method:
        yield Idle("quant_bits", "quant_method", "without --quant_method. Add that, or leave it out.")
    if quant_method != "bnb":
        yield Idle("bnb_*", "quant_method", "without --quant_method bnb. Add that, or leave it out.")
    if quant_method != "hqq":
        yield Idle("hqq_axis", "quant_method", "without --quant_method hqq. Add that, or leave it out.")
    if not args.streaming:
        yield Idle("shuffle_buffer_size", "streaming", "without --streaming true. Add that, or leave it out.")
    if not args.logprobs:
        yield Idle("top_logprobs", "logprobs", "without --logprobs true. Add that, or leave it out.")
    if command in ("sft", "rlhf"):
        yield from _in_tuning(args)
        yield from _in_validation(args)
        yield from _in_training(args)
    if command == "sft" and not args.predict_with_generate:
        reason = "here: training writes no replies without --eval_metric. Add that, or leave it out."
        yield Idle(SAMPLING, "eval_metric predict_with_generate", reason)
    if command == "rlhf":
        yield from _in_rlhf(args, grpo_flags)
    if command in ("infer", "deploy"):
        yield from _in_serving(command, args)
    if command in ("infer", "deploy", "export"):
        yield from _in_merging(command, args)


def _in_tuning(args: SwiftArguments) -> Iterator[Idle]:
    tuner = args.tuner_type
    with_tuner = f"with --tuner_type {tuner}."
    if tuner == "full":
        reason = "Merge the adapter with `swift-ext export --merge_lora true`, and give the result as --model."
        yield Idle("adapters ref_adapters", "", f"{with_tuner} {reason}")
        yield Idle(TARGETS, "tuner_type", f"{with_tuner} Choose what learns with --freeze_parameters.")
    if tuner in TUNERS_WITHOUT_LORA:
        yield Idle(LORA, "tuner_type", f"{with_tuner} Leave it out, or use --tuner_type lora.")
    for owner, patterns in OWN_FLAGS_OF_TUNERS.items():
        if tuner != owner:
            yield Idle(patterns, "tuner_type", f"{with_tuner} Leave it out, or use --tuner_type {owner}.")
    if tuner not in ("reft", "bone"):
        yield Idle("reft_*", "tuner_type", f"{with_tuner} Leave it out, or use --tuner_type reft.")
    if tuner == "lora":
        reason = f"{with_tuner} Choose what learns with --target_modules and --modules_to_save."
        yield Idle("freeze_parameters* trainable_parameters*", "tuner_type", reason)
    if tuner == "lora_llm":
        reason = (
            f"{with_tuner} It puts plain LoRA on all of the decoder's linear layers, and trains the tower and the "
            "projector in full. Leave it out, or use --tuner_type lora with --modules_to_save."
        )
        yield Idle("target_regex target_parameters modules_to_save init_weights freeze_*", "tuner_type", reason)
        yield Idle("lora_dropout lora_bias lora_dtype use_dora use_rslora trainable_parameters*", "tuner_type", reason)
        if args.target_modules != ["all-linear"]:
            yield Idle("target_modules", "tuner_type", reason)
    if args.target_regex:
        reason = "beside --target_regex, which alone decides what gets an adapter. Leave it out."
        yield Idle("freeze_vit freeze_aligner freeze_llm", "target_regex", reason)
        yield Idle("target_modules", "target_regex", "beside --target_regex. Give one of the two.")
    if args.init_weights != "lora-ga":
        yield Idle("lora_ga_*", "init_weights", "without --init_weights lora-ga. Add that, or leave it out.")
    if not args.use_galore:
        yield Idle("galore_*", "use_galore", "without --use_galore true. Add that, or leave it out.")
    if not args.lisa_activated_layers:
        yield Idle("lisa_*", "lisa_activated_layers", "without --lisa_activated_layers. Add that, or leave it out.")
    adapter = args.resume_from_checkpoint or next(iter(args.adapters), None)
    if adapter and tuner == "lora":
        yield from _beside_adapter(args, Path(adapter))
    elif not _names_what_learns(args):
        for part in ("vit", "aligner"):
            if getattr(args, f"freeze_{part}"):
                reason = f"while that part is frozen. Add --freeze_{part} false, or leave it out."
                yield Idle(f"{part}_lr", f"freeze_{part}", reason)


def _names_what_learns(args: SwiftArguments) -> bool:
    """Whether more than the three `--freeze_` flags decides which parts learn."""
    if args.tuner_type == "full":
        return bool(args.trainable_parameters or args.trainable_parameters_regex)
    named = args.target_regex or args.modules_to_save or args.target_modules != ["all-linear"]
    return bool(named) or args.tuner_type != "lora"


def _beside_adapter(args: SwiftArguments, folder: Path) -> Iterator[Idle]:
    """An adapter that is loaded keeps its own shape. A flag that merely repeats it is in order."""
    trained_with = optional_json(folder / "args.json")
    config = optional_json(folder / "adapter_config.json")
    if not config:
        return
    for name in SHAPING_AN_ADAPTER:
        # PEFT's record of the targets is a pattern that ms-swift has made from the flags.
        record = trained_with if name in TARGETS.split() or name.startswith("freeze_") else config
        own = record.get(PEFT_NAMES.get(name, name))
        if own is None and record is trained_with and not trained_with:
            continue
        if not _is_same(getattr(args, name), own):
            reason = (
                f"here: the adapter {folder} keeps its own, which is {own}. Leave it out, or merge that adapter "
                "with `swift-ext export --merge_lora true` and train a new one on the result."
            )
            yield Idle(name, "adapters resume_from_checkpoint", reason, even_if_off=True)


def _is_same(given: object, recorded: object) -> bool:
    if isinstance(given, list) and isinstance(recorded, list):
        # ms-swift adds to these lists, as for new tokens.
        return set(given) <= set(recorded)
    return given == recorded or str(given).lower() == str(recorded).lower()


def _in_validation(args: SwiftArguments) -> Iterator[Idle]:
    strategy = args.eval_strategy or args.save_strategy
    if args.val_dataset:
        yield Idle("split_dataset_ratio", "val_dataset", "beside --val_dataset. Give one of the two.")
    if args.streaming:
        yield Idle("split_dataset_ratio", "streaming", "with --streaming true. Give the rows as --val_dataset.")
    if not (args.val_dataset or args.cached_val_dataset or args.split_dataset_ratio or args.eval_dataset):
        needing_rows = "eval_strategy eval_steps eval_on_start eval_metric predict_with_generate early_stop_interval"
        reason = "without rows to validate on. Add --val_dataset or --split_dataset_ratio, or leave it out."
        yield Idle(f"{needing_rows} load_best_model_at_end metric_for_best_model", SOURCES_OF_VALIDATION, reason)
    elif strategy == "no":
        cause = "eval" if args.eval_strategy else "save"
        reason = f"here: with --{cause}_strategy no, nothing is validated. Add --eval_strategy epoch, or leave it out."
        idle = "split_dataset_ratio" if args.eval_on_start else SOURCES_OF_VALIDATION
        yield Idle(f"{idle} eval_steps", "eval_strategy save_strategy", reason)
    elif strategy == "epoch":
        reason = "while validation comes once an epoch. Add --eval_strategy steps, or leave it out."
        yield Idle("eval_steps", "eval_strategy save_strategy", reason)


def _in_training(args: SwiftArguments) -> Iterator[Idle]:
    if args.save_strategy == "epoch" and args.eval_strategy != "steps":
        reason = "with --save_strategy epoch. Add --save_strategy steps, or leave it out."
        yield Idle("save_steps", "save_strategy", reason)
    if args.logging_strategy == "epoch":
        yield Idle("logging_steps", "logging_strategy", "with --logging_strategy epoch. Give one of the two.")
    if args.lr_scheduler_type == "constant":
        reason = "with --lr_scheduler_type constant. Use constant_with_warmup, or leave it out."
        yield Idle("warmup_ratio warmup_steps", "lr_scheduler_type", reason)
    if args.optim in ("sgd", "adagrad", "adafactor", "rmsprop"):
        yield Idle("adam_*", "optim", f"with --optim {args.optim}. Leave it out.")
    if not args.packing:
        yield Idle("packing_length packing_strategy", "packing", "without --packing true. Add that, or leave it out.")
    if len(args.dataset) < 2:
        yield Idle("interleave_prob", "dataset", "with one dataset. Give several to --dataset, or leave it out.")
    if not args.resume_from_checkpoint:
        reason = "without --resume_from_checkpoint. Add that, or leave it out."
        yield Idle("resume_only_model ignore_data_skip", "resume_from_checkpoint", reason)
    if "swanlab" not in args.report_to:
        yield Idle("swanlab_*", "report_to", "without --report_to swanlab. Add that, or leave it out.")
    if not args.push_to_hub:
        reason = "without --push_to_hub true. Add that, or leave it out."
        yield Idle("hub_model_id hub_private_repo hub_strategy", "push_to_hub", reason)
    if args.task_type != "embedding":
        yield Idle("mrl_dims", "model", "for a model that is no embedder. Leave it out.")


def _in_rlhf(args: SwiftArguments, grpo_flags: Sequence[str]) -> Iterator[Idle]:
    flags_of_methods = {
        "grpo": " ".join([*grpo_flags, SAMPLING, "max_completion_length reward_* teacher_*"]),
        "dpo": "rpo_alpha ld_alpha discopop_tau",
        "kto": "desirable_weight undesirable_weight",
        "cpo simpo": "cpo_alpha simpo_gamma",
        "dpo cpo simpo": "label_smoothing",
        "dpo grpo": "sync_ref_model ref_model_sync_steps ref_model_mixup_alpha",
        "dpo kto grpo": "ref_adapters",
        "ppo": "num_ppo_epochs whiten_rewards kl_coef cliprange* vf_coef gamma lam num_mini_batches response_length",
        "gkd": "lmbda seq_kd sft_alpha gkd_logits_topk",
        "rm": "center_rewards_coefficient",
    }
    for methods, patterns in flags_of_methods.items():
        if args.rlhf_type not in methods.split():
            owners = " or ".join(methods.split())
            yield Idle(
                patterns, "rlhf_type", f"in this kind of training: it is for --rlhf_type {owners}. Leave it out."
            )
    if not args.use_vllm:
        yield Idle(
            "vllm_* sleep_level async_generate", "use_vllm", "without --use_vllm true. Add that, or leave it out."
        )


def _in_serving(command: str, args: SwiftArguments) -> Iterator[Idle]:
    flags_of_backends = {
        "transformers": "max_batch_size",
        "vllm": "vllm_*",
        "sglang": "sglang_*",
        "lmdeploy": "lmdeploy_*",
    }
    for backend, patterns in flags_of_backends.items():
        if args.infer_backend != backend:
            yield Idle(patterns, "infer_backend", f"without --infer_backend {backend}. Add that, or leave it out.")
    yield Idle("packing* loss_scale cached_dataset", "", f"in `{command}`: it is for training. Leave it out.")
    about_rows = "val_dataset_sample write_batch_size metric"
    if command == "deploy":
        reason = "in `deploy`, which answers requests. To answer a file, use `swift-ext infer`."
        yield Idle(f"dataset {SOURCES_OF_VALIDATION} {about_rows}", "", reason)
        return
    if args.val_dataset or not args.split_dataset_ratio:
        yield Idle("dataset", "val_dataset", "here: `infer` answers the rows of --val_dataset. Use that flag.")
    if not (args.val_dataset or args.cached_val_dataset or args.split_dataset_ratio):
        yield Idle(about_rows, SOURCES_OF_VALIDATION, "in a chat. Add --val_dataset, or leave it out.")
    if args.temperature == 0:
        reason = "with --temperature 0, which always takes the likeliest token. Raise that, or leave it out."
        for name in ("top_k", "top_p"):
            if getattr(args, name) != 1:
                yield Idle(name, "temperature", reason)


def _in_merging(command: str, args: SwiftArguments) -> Iterator[Idle]:
    if not args.adapters:
        yield Idle("merge_lora", "", "without --adapters. Give the checkpoint of a LoRA run with that flag.")
    if command != "export":
        return
    if not (args.merge_lora or args.quant_method or args.to_cached_dataset):
        if not (args.to_ollama or args.to_peft_format or args.push_to_hub):
            reason = "here, and nothing would be written. Add --merge_lora true, or --to_cached_dataset true."
            yield Idle("adapters model output_dir", "", reason)
    elif not (args.quant_method or args.to_cached_dataset):
        reason = "in a merge. Leave it out, or store the rows in a command of their own, with --to_cached_dataset true."
        yield Idle(f"dataset {SOURCES_OF_VALIDATION}", "merge_lora", reason)
