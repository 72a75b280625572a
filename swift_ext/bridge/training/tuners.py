"""Sees that what the flags ask to be trained is trained, and that an adapter which is opened is applied whole."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from peft import PeftModel
from peft.utils import CONFIG_NAME
from swift.arguments import BaseArguments, SftArguments
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys
from transformers import AutoTokenizer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from swift_ext.bridge.patches import family_of
from swift_ext.errors import SetupError
from swift_ext.modeling import parts
from swift_ext.modeling.model import VisionLanguageModel
from swift_ext.modeling.older_adapters import PREFIX, with_current_names

REFUSED_TUNERS = ("adapter", "bone", "dummy", "ia3", "llamapro", "longlora", "reft")
"""These need modules of other models, or a package or class that is gone."""
WORKING_TUNERS = ("lora", "full", "lora_llm", "adalora", "boft", "fourierft", "vera")


def refuse_tuner(args: BaseArguments) -> None:
    """Stop at a `--tuner_type` that cannot train our models. A plugin's own tuner is left to it."""
    trains = isinstance(args, SftArguments)
    if args.tuner_type in REFUSED_TUNERS and (trains or args.adapters):
        raise SetupError(
            f"--tuner_type {args.tuner_type} is not supported for {args.model_type}. "
            f"Use one of {', '.join(WORKING_TUNERS)}."
        )
    if not trains:
        return
    if args.use_swift_lora:
        raise SetupError("--use_swift_lora does not work with this version of peft. Leave it out to use peft's LoRA.")
    if args.tuner_type == "adalora" and args.resume_from_checkpoint:
        raise SetupError(
            "--tuner_type adalora cannot be resumed, since peft saves its adapter without the ranks that it has "
            "pruned. Merge the checkpoint with `swift-ext export --merge_lora true`, and train on the result."
        )
    is_new = not (args.adapters or args.resume_from_checkpoint)
    if args.tuner_type == "vera" and is_new and (args.target_regex or "all-linear" in args.target_modules):
        raise SetupError("--tuner_type vera takes its layers only by name. Add --target_modules q_proj v_proj.")


def follow_freeze_flags(
    original: Callable[[SftArguments, nn.Module], str | list[str]], args: SftArguments, model: VisionLanguageModel
) -> str | list[str]:
    """The modules that get an adapter. ms-swift reads the `--freeze_` flags only for `all-linear` alone."""
    targets = original(args, model)
    if not family_of(model) or isinstance(args.target_modules, str):
        return targets
    frozen_by = [flag for flag in parts.FREEZE_FLAGS.values() if getattr(args, flag)]
    if not isinstance(targets, str):
        return parts.unfrozen_targets(model, targets, frozen_by)
    beside = [name for name in args.target_modules if name not in ("all-linear", "all-embedding")]
    return "|".join(
        [targets, *(rf"(.*\.)?{re.escape(name)}" for name in parts.unfrozen_targets(model, beside, frozen_by))]
    )


def check_what_learns(args: SftArguments, tuned: nn.Module) -> None:
    """Stop if a part that the flags unfreeze, or a new token, cannot learn. An opened adapter keeps its own shape."""
    if args.tuner_type != "full" and (args.adapters or args.resume_from_checkpoint):
        return
    model = parts.own_model(tuned)
    learning = parts.learning_weights(model)
    for part in (parts.TOWER, parts.PROJECTOR):
        flag = parts.FREEZE_FLAGS[part]
        if not getattr(args, flag) and part not in learning:
            remedy = f"Add its layers to the targets ({' '.join(parts.linear_names(model, part))})"
            if args.tuner_type == "full":
                remedy = "Take it out of the --freeze_parameters flags"
            raise SetupError(f"--{flag} false would do nothing, since no weight of the {part} learns. {remedy}.")
    tables = [parts.EMBEDDINGS, *([parts.HEAD] if args.task_type == "causal_lm" else [])]
    if args.new_special_tokens and not set(tables) <= set(learning):
        stored = AutoTokenizer.from_pretrained(args.model_dir, config=model.config).get_vocab()
        if new := [token for token in args.new_special_tokens if token not in stored]:
            remedy = f"Add --modules_to_save embed_tokens{' lm_head' * (parts.HEAD in tables)}"
            if args.tuner_type in ("full", "lora_llm"):
                remedy = f"Leave the decoder unfrozen in full tuning, or use LoRA. With that, a{remedy[1:]}"
            frozen = " and the ".join(part for part in tables if part not in learning)
            raise SetupError(f"The new token {new[0]} cannot learn, since its row in the {frozen} is frozen. {remedy}.")


def open_adapter(
    original: Callable[..., nn.Module], model: nn.Module, model_id: str, *arguments: object, **keywords: object
) -> nn.Module:
    """Open an adapter whatever version of transformers named its tensors."""
    if not family_of(model):
        return original(model, model_id, *arguments, **keywords)
    parts.refuse_separate_tower(model_id)
    with with_current_names(parts.own_model(model), Path(model_id)) as folder:
        tuned = original(model, str(folder), *arguments, **keywords)
    for config in getattr(tuned, "peft_config", {}).values():
        # The file names a hub id, about which peft would ask Hugging Face at every save.
        config.base_model_name_or_path = model.name_or_path
    return tuned


def load_whole_adapter(
    original: Callable[..., _IncompatibleKeys],
    model: PeftModel,
    model_id: str,
    adapter_name: str,
    *arguments: object,
    **keywords: object,
) -> _IncompatibleKeys:
    """peft only warns of tensors that it cannot place, and the result then equals the base model."""
    if not family_of(model):
        return original(model, model_id, adapter_name, *arguments, **keywords)
    remedy = "Give the --model that it was trained on."
    try:
        result = original(model, model_id, adapter_name, *arguments, **keywords)
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise SetupError(
            f"The adapter {model_id} does not fit: {str(error).splitlines()[1].strip()} {remedy}"
        ) from None
    # peft draws VeRA's two shared matrices again from their seed.
    if unplaced := [name for name in result.unexpected_keys if not name.startswith("base_model.vera_")]:
        detail = f"{len(unplaced)} of its tensors match no module, such as {unplaced[0]}."
        raise SetupError(f"The adapter {model_id} does not fit: {detail} {remedy}")
    # peft also lists another adapter's tensors, if this one's name is any part of theirs.
    missing = [name for name in result.missing_keys if adapter_name in name.split(".")]
    # ZeRO-3 saves no adapter for a module that never runs.
    unused = tuple(PREFIX + name for name in parts.own_model(model).unused_names)
    if missing := [name for name in missing if not name.startswith(unused)]:
        detail = f"it lacks {len(missing)} tensors that its adapter_config.json calls for, such as {missing[0]}."
        raise SetupError(f"The adapter {model_id} does not fit: {detail} {remedy}")
    return result


class StepsLeft(TrainerCallback):
    """Stops a resumed job that would take no step, and so would save nothing."""

    def __init__(self, checkpoint: str) -> None:
        self.checkpoint = checkpoint

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **keywords: object
    ) -> None:
        if state.global_step < state.max_steps:
            return
        flag, now = ("max_steps", args.max_steps) if args.max_steps > 0 else ("num_train_epochs", args.num_train_epochs)
        source = "--adapters" if Path(self.checkpoint, CONFIG_NAME).is_file() else "--model"
        raise SetupError(
            f"No step is left: {self.checkpoint} has taken {state.global_step}, and --{flag} {now:g} asks for no more. "
            f"To train on, raise --{flag}. For a new run from its weights, with a fresh learning rate, give it as "
            f"{source} in place of --resume_from_checkpoint."
        )
