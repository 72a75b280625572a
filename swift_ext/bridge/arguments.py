"""Start-up: what is refused, what a machine without a GPU needs, and what a checkpoint brings back."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from swift.arguments import BaseArguments, SftArguments
from swift.template import Template
from transformers import PreTrainedTokenizerBase

from swift_ext import plugin_path
from swift_ext.bridge.auto import start_auto
from swift_ext.bridge.config import check_given_flags, unset_blank_keys
from swift_ext.bridge.datasets.defaults import set_row_defaults
from swift_ext.bridge.given import was_given
from swift_ext.bridge.job import job_of
from swift_ext.bridge.models import build_template, remembered_checkpoint
from swift_ext.bridge.patches import family_of
from swift_ext.bridge.training import cards
from swift_ext.bridge.training.experts import check_experts
from swift_ext.bridge.training.grpo_arguments import check_grpo, leave_room_beside_vllm
from swift_ext.bridge.training.task_metrics import set_up_task_metrics
from swift_ext.bridge.training.tuners import refuse_tuner
from swift_ext.errors import SetupError
from swift_ext.families.registry import AUTO, FAMILIES
from swift_ext.families.spec import Family
from swift_ext.launch import is_our_plugin
from swift_ext.modeling.speedups.allocator import return_freed_memory

RLHF_METHODS = ("dpo", "kto", "cpo", "orpo", "simpo", "grpo")
KERNELS = (None, "eager", "sdpa", "flash_attn", "flash_attention_2", "flash_attention_3", "flash_attention_4")
HUB_KERNELS = re.compile(r"[\w.-]+/(vllm-)?flash-attn\d?([@:].+)?")
"""The builds of flash-attn that transformers' `kernels` package fetches."""


def follow_moved_plugin(original: Callable[..., Any], args: BaseArguments) -> None:
    """A checkpoint's args.json holds the plugin's path on the machine that trained it."""
    plugins = [args.external_plugins] if isinstance(args.external_plugins, str) else args.external_plugins or []
    args.external_plugins = [plugin_path() if is_our_plugin(plugin) else plugin for plugin in plugins]
    original(args)


def start_up(original: Callable[..., Any], args: BaseArguments) -> None:
    """The first step after the model is known that the plugin, imported just before, can still reach."""
    if family_of(args):
        unset_blank_keys(args)
    _match_template(args)
    original(args)
    if family := family_of(args):
        if isinstance(args, SftArguments):
            set_up_task_metrics(args)
        _refuse_unsupported(args, family)
        refuse_tuner(args)
        set_row_defaults(args)
        if getattr(args, "rlhf_type", None) == "grpo":
            check_grpo(args)
            leave_room_beside_vllm(args)
        check_given_flags(args)
        if family is AUTO:
            start_auto(args)
        elif args.model_info.is_moe_model:
            check_experts(args)
        if isinstance(args, SftArguments) and (not torch.accelerator.is_available() or args.use_cpu):
            _run_on_cpu(args)


def _match_template(args: BaseArguments) -> None:
    """Let `--model_type` alone switch between an opt-in family and ms-swift's own, whatever args.json recorded."""
    model_type = getattr(getattr(args, "model_meta", None), "model_type", None)
    if model_type == AUTO.name and not was_given(args, "template"):
        args.template = model_type
    for family in FAMILIES.values():
        pair = family.name, family.builtin_type
        if (
            family.opt_in
            and model_type in pair
            and (args.template in pair or (not args.template and model_type == family.name))
        ):
            args.template = model_type


def _refuse_unsupported(args: BaseArguments, family: Family) -> None:
    def given(name: str) -> Any:
        return getattr(args, name, None)

    megatron = any(kind.__module__.startswith("swift.megatron") for kind in type(args).__mro__)
    refused = {
        "Megatron": megatron or given("to_mcore") or given("mcore_model"),
        "Sequence parallelism (--sequence_parallel_size)": (given("sequence_parallel_size") or 1) > 1,
        "Tensor parallelism (--deepspeed_autotp_size)": (given("deepspeed_autotp_size") or 1) > 1,
        "Unsloth (--tuner_backend unsloth)": given("tuner_backend") == "unsloth",
        f"--rlhf_type {given('rlhf_type')}": given("rlhf_type") not in (None, *RLHF_METHODS),
        f"--infer_backend {given('infer_backend')}": given("infer_backend") in ("sglang", "lmdeploy"),
        f"--task_type {given('task_type')}": given("task_type") not in (None, family.task),
        # Ranks would then gather weights module by module, while each generates from media of its own.
        "--ds3_gather_for_generation false": given("predict_with_generate") and not given("ds3_gather_for_generation"),
        # Liger ignores a model that it does not know. In one that it knows, it replaces the `forward` that keeps
        # packed rows apart.
        "--use_liger_kernel, whose work SWIFT_EXT_FUSED_LAYERS does,": given("use_liger_kernel"),
        f"--template {args.template}": args.template != family.name,
        f"--attn_impl {args.attn_impl}": args.attn_impl not in KERNELS and not HUB_KERNELS.fullmatch(args.attn_impl),
    }
    for name, asked in refused.items():
        if asked:
            raise SetupError(f"{name} is not supported for {family.name}. Run the job without it.")


def _run_on_cpu(args: SftArguments) -> None:
    args.use_cpu = True
    if not args.deepspeed or "RANK" not in os.environ:
        return
    return_freed_memory()
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    # Its shared-memory collectives would be compiled at the first run, and gloo does as well.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # ZeRO-3 shards the model as it loads, before the trainer would have joined the ranks.
    deepspeed.init_distributed("gloo", timeout=timedelta(seconds=args.ddp_timeout))


def fit_to_device(original: Callable[..., Any], args: SftArguments) -> None:
    """Choose a precision that the device has, before ms-swift derives the rest from it."""
    if family_of(args):
        if not args.use_cpu and not getattr(args, "only_plans", False):
            cards.require_usable_card()
            cards.warn_of_idle_cards(args)
        if args.use_cpu or not torch.accelerator.is_available():
            # ms-swift trains float32 weights under float16 autocast, which a CPU cannot.
            if args.fp16 is None and args.torch_dtype == torch.float32:
                args.fp16 = False
        elif torch.cuda.is_available():
            cards.avoid_emulated_bfloat16(args)
    original(args)


def pack_on_any_kernel(original: Callable[..., Any], args: SftArguments) -> None:
    """Allow packing without flash-attn, which ms-swift demands."""
    if not family_of(args):
        original(args)
    elif args.packing:
        args.padding_free = True


def get_template(
    original: Callable[..., Template],
    args: BaseArguments,
    processor: PreTrainedTokenizerBase | None = None,
    **keywords: str | None,
) -> Template:
    """Build one of our templates from the job, and from the checkpoint to resume or the adapters."""
    if processor is None:
        _, processor = args.get_model_processor(load_model=False)
    # Asked for another family's template, or for ms-swift's own, the original builds or refuses it.
    family, asked = family_of(processor), keywords.get("template_type", args.template)
    if family is None or asked not in (None, family.name):
        return original(args, processor, **keywords)
    job = job_of(args)
    return build_template(job, processor, remembered_checkpoint(job.checkpoints))
