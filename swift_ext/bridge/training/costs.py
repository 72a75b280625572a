"""Reads from ms-swift's flags what the model of costs needs to know. Training and the checker both use it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import swift
import torch
from swift.arguments import SftArguments, TunerArguments
from swift.model import get_model_processor
from swift.pipelines.train.tuner import TunerMixin
from swift.utils import json_parse_to_dict

from swift_ext.bridge.training.tuners import check_what_learns
from swift_ext.errors import SetupError
from swift_ext.job import Job
from swift_ext.modeling import devices
from swift_ext.modeling.costs.memory import FLOAT, MemorySettings
from swift_ext.modeling.costs.sizes import ModelSizes
from swift_ext.modeling.model import VisionLanguageModel
from swift_ext.modeling.parts import own_model

Arguments = SftArguments
"""For the checker, which does not import ms-swift itself."""


def zero_config(given: str | dict[str, object]) -> dict[str, object]:
    """What `--deepspeed` stands for: one of ms-swift's presets, a file, or JSON."""
    preset = Path(swift.__file__).parent / "config" / f"{given}.json"
    config = json_parse_to_dict(str(preset) if str(given).startswith("zero") and preset.is_file() else given, False)
    if not isinstance(config, dict):
        raise SetupError(f"--deepspeed {given} is no preset, file or JSON. Give zero2, zero3 or a file that exists.")
    return config


_READERS: dict[str, Callable[[str], object]] = {"deepspeed": zero_config, "torch_dtype": partial(getattr, torch)}


def with_flags(args: SftArguments, flags: Mapping[str, object]) -> SftArguments:
    """A copy of the checker's `args`, as if `flags` had been given too."""
    args = copy.copy(args)
    for name, value in flags.items():
        setattr(args, name, _READERS[name](str(value)) if name in _READERS else value)
    return args


def meta_model_sizes(args: SftArguments, patches_per_token: int) -> ModelSizes:
    """The sizes of the model that the checker's `args` would train, with a new adapter."""
    return ModelSizes.of(meta_model(args), patches_per_token)


def check_tuning(args: SftArguments) -> None:
    """Stop, as training would, at flags that leave a part or a new token unable to learn."""
    is_usual = args.freeze_vit and args.freeze_aligner and args.target_modules == ["all-linear"]
    if args.tuner_type in ("lora", "lora_llm", "full") and (args.new_special_tokens or not is_usual):
        check_what_learns(args, meta_model(args))


def meta_model(args: SftArguments) -> VisionLanguageModel:
    """The model that the checker's `args` would train, with a new adapter. No weight is read or made."""
    args = copy.copy(args)
    args.adapters, args.resume_from_checkpoint, args.quant_method = [], None, None
    args.freeze_parameters, args.trainable_parameters = [*args.freeze_parameters], [*args.trainable_parameters]
    # Other ways to start an adapter compute with the weights.
    args.init_weights = "true"
    TunerArguments.__post_init__(args)
    options = {"model_type": args.model_type, "task_type": args.task_type, "torch_dtype": args.torch_dtype}
    with torch.device("meta"):
        model, _ = get_model_processor(args.model_dir, return_dummy_model=True, **options)
        try:
            TunerMixin.prepare_model(args, model)
        except ValueError as error:
            raise SetupError(f"Training could not set up --tuner_type {args.tuner_type}: {error}") from error
    model.freeze_unused()
    return own_model(model)


def describe_step(size: int, packing: bool) -> str:
    """What an optimiser step holds, in words, such as "1 pack" or "8 rows"."""
    return f"{size} {'pack' if packing else 'row'}{'s' if size > 1 else ''}"


def accumulation(args: SftArguments, ranks: int) -> int:
    """The batches in one optimiser step. ms-swift's default aims at 16 rows."""
    return args.gradient_accumulation_steps or math.ceil(16 / args.per_device_train_batch_size / ranks)


def has_known_layers(args: SftArguments) -> bool:
    """Whether the decoder's layers may be rewritten.

    Other tuners may read what lean layers leave out, and FSDP checkpoints and shards in its own way.
    """
    compiled = getattr(args, "training_args", args).torch_compile
    return args.tuner_type in ("lora", "full") and not args.fsdp and not compiled


def memory_settings(job: Job, args: SftArguments, ranks: int, *, fused: bool, on_cpu: bool) -> MemorySettings:
    """`args` and `ranks` are the job's, or a change to them. `args.deepspeed` is the configuration, not its name."""
    settings = job.settings
    weight = (args.torch_dtype or torch.float32).itemsize
    compute = 2 if args.bf16 or args.fp16 else weight
    zero = (args.deepspeed or {}).get("zero_optimization", {})
    stage = zero.get("stage", 0) if args.deepspeed else 3 if args.fsdp else None
    if args.deepspeed:
        weight = learning = compute
    else:
        # ms-swift trains no weight in float16.
        learning = FLOAT if args.is_adapter or args.torch_dtype == torch.float16 else weight
    lean_layers = settings.lean_layers and has_known_layers(args)
    has_kernels = not on_cpu and _is_recent_card(args)
    return MemorySettings(
        weight_bytes=weight,
        compute_bytes=compute,
        learning_bytes=learning,
        optimiser_bytes=_optimiser_bytes(str(args.optim).lower(), learning, sharded=stage is not None),
        quantised_bits=int(args.quant_bits or 0) if args.quant_method and args.is_adapter else 0,
        ranks=ranks,
        zero_stage=stage,
        offloads_optimiser=zero.get("offload_optimizer", {}).get("device", "none") != "none",
        offloads_weights=zero.get("offload_param", {}).get("device", "none") != "none",
        accumulation=accumulation(args, ranks),
        checkpointing=bool(args.gradient_checkpointing or args.fsdp),
        tower_checkpointing=bool(
            args.gradient_checkpointing if args.vit_gradient_checkpointing is None else args.vit_gradient_checkpointing
        ),
        reference_model=job.has_reference_model and args.tuner_type == "full",
        full_logits=settings.share_prefix == 1 if job.is_rlhf else job.full_logits,
        fused_lora=lean_layers,
        selective_recompute=lean_layers,
        fused_layers=fused,
        eager=args.attn_impl == "eager",
        on_cpu=on_cpu,
        varlen_kernel=has_kernels and compute == 2 and devices.ATTENTION_KERNEL.is_on,
        scan_kernel=has_kernels and devices.SCAN_KERNEL.is_on and _has_scan_package(),
    )


def _is_recent_card(args: SftArguments) -> bool:
    """Whether the job's card is Ampere or later. With none at hand, float16 is taken as the sign of an older one."""
    if torch.cuda.is_available():
        return torch.cuda.get_device_capability() >= (8, 0)
    return args.torch_dtype != torch.float16


def _has_scan_package() -> bool:
    """With no card at hand, the plan is for a machine that has it, as it is a dependency."""
    return not torch.cuda.is_available() or find_spec("fla") is not None


def _optimiser_bytes(name: str, weight_bytes: int, sharded: bool) -> int:
    """The optimiser's state for one learning weight. `sharded` is by DeepSpeed or FSDP, which step in float32."""
    moments = 0 if "sgd" in name or "adafactor" in name else 2
    if "8bit" in name:
        return moments
    if sharded or weight_bytes == FLOAT:
        return moments * FLOAT
    # Beside a bfloat16 weight it also keeps what rounding has left over.
    return (moments + 1) * weight_bytes
