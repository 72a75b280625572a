"""Start-up: what is refused, what a machine without a GPU needs, and what a checkpoint brings back."""

from __future__ import annotations

import logging
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from swift.arguments import BaseArguments, SftArguments
from swift.arguments.base_args.model_args import ModelArguments
from swift.arguments.base_args.template_args import TemplateArguments
from swift.infer_engine import TransformersEngine

from swift_ext import plugin_path, settings
from swift_ext.bridge.patches import around, family_of
from swift_ext.errors import SetupError
from swift_ext.families.spec import Family
from swift_ext.launch import is_our_plugin
from swift_ext.modeling.speedups.allocator import return_freed_memory

logger = logging.getLogger("swift_ext")

PREFERENCE_METHODS = ("dpo", "kto", "cpo", "orpo", "simpo")
KERNELS = (None, "eager", "sdpa", "flash_attn", "flash_attention_2", "flash_attention_3", "flash_attention_4")


@around(BaseArguments, "_import_external_plugins")
def _follow_moved_plugin(original: Any, self: Any) -> None:
    """A checkpoint's args.json holds the plugin's path on the machine that trained it."""
    plugins = [self.external_plugins] if isinstance(self.external_plugins, str) else self.external_plugins or []
    self.external_plugins = [plugin_path() if is_our_plugin(plugin) else plugin for plugin in plugins]
    original(self)


@around(TemplateArguments, "__post_init__")
def _start_up(original: Any, self: Any) -> None:
    """The first step after the model is known that the plugin, imported just before, can still reach."""
    original(self)
    if family := family_of(self):
        _refuse_unsupported(self, family)
        if isinstance(self, SftArguments):
            _compile_tower_only(self, family)
            if not torch.accelerator.is_available() or self.use_cpu:
                _run_on_cpu(self)


def _refuse_unsupported(args: Any, family: Family) -> None:
    def given(name: str) -> Any:
        return getattr(args, name, None)

    megatron = any(kind.__module__.startswith("swift.megatron") for kind in type(args).__mro__)
    refused = {
        "Megatron": megatron or given("to_mcore") or given("mcore_model"),
        "Sequence parallelism (--sequence_parallel_size)": (given("sequence_parallel_size") or 1) > 1,
        "Tensor parallelism (--deepspeed_autotp_size)": (given("deepspeed_autotp_size") or 1) > 1,
        "Unsloth (--tuner_backend unsloth)": given("tuner_backend") == "unsloth",
        f"--rlhf_type {given('rlhf_type')}": given("rlhf_type") not in (None, *PREFERENCE_METHODS),
        f"--task_type {given('task_type')}": given("task_type") not in (None, family.task),
        # Ranks would then gather weights module by module, while each generates from media of its own.
        "--ds3_gather_for_generation false": given("predict_with_generate") and not given("ds3_gather_for_generation"),
        f"--template {args.template}": args.template != family.name,
        f"--attn_impl {args.attn_impl}": args.attn_impl not in KERNELS,
    }
    for name, asked in refused.items():
        if asked:
            raise SetupError(f"{name} is not supported for {family.name}. docs/reference.md lists what is.")


def _compile_tower_only(args: Any, family: Family) -> None:
    """With buckets the tower's shapes are static. The decoder's never are."""
    args.compile_tower = None
    if (args.torch_compile or args.torch_compile_backend) and settings.vision_buckets(family.preparer.auto_buckets):
        args.compile_tower = {"backend": args.torch_compile_backend or "inductor", "mode": args.torch_compile_mode}
        args.torch_compile, args.torch_compile_backend, args.torch_compile_mode = False, None, None


def _run_on_cpu(args: Any) -> None:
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


@around(ModelArguments, "_init_mixed_precision")
def _float32_on_cpu(original: Any, self: Any) -> None:
    """ms-swift trains float32 weights under float16 autocast, which a CPU cannot."""
    on_cpu = not torch.accelerator.is_available() or self.use_cpu
    if family_of(self) and on_cpu and self.fp16 is None and self.torch_dtype == torch.float32:
        self.fp16 = False
    original(self)


@around(SftArguments, "_check_padding_free")
def _pack_on_any_kernel(original: Any, self: Any) -> None:
    if not family_of(self):
        original(self)
    elif self.packing:
        self.padding_free = True


@around(BaseArguments, "get_template")
def _restore_limits(original: Any, self: Any, *arguments: Any, **keywords: Any) -> Any:
    template = original(self, *arguments, **keywords)
    adapters = [*self.adapters, *getattr(self, "adapter_mapping", {}).values()]
    _restore(template, [getattr(self, "resume_from_checkpoint", None), *adapters])
    return template


@around(TransformersEngine, "__init__")
def _restore_limits_in_python(original: Any, self: Any, *arguments: Any, **keywords: Any) -> None:
    original(self, *arguments, **keywords)
    _restore(self.template, self.adapters)


def _restore(template: Any, folders: list[Any]) -> None:
    saved = [folder for folder in folders if isinstance(folder, str) and Path(folder, settings.SAVED_FILE).is_file()]
    if saved and family_of(template):
        template.restore_limits(saved[0])
        if differing := [each for each in saved if settings.read_saved(each) != settings.read_saved(saved[0])]:
            logger.warning(
                "%s trained with other media limits than %s, whose limits hold here. Serve them apart.",
                ", ".join(differing),
                saved[0],
            )
