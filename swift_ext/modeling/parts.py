"""The parts of a model that the `--freeze_` flags and the start-up summary speak of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from swift_ext.errors import SetupError
from swift_ext.modeling.model import VisionLanguageModel

TOWER, PROJECTOR, DECODER, EMBEDDINGS, HEAD = PARTS = ("vision tower", "projector", "decoder", "embeddings", "head")
EXPERT_WEIGHTS = "mlp.experts.gate_up_proj mlp.experts.down_proj"
FREEZE_FLAGS = {
    TOWER: "freeze_vit",
    PROJECTOR: "freeze_aligner",
    DECODER: "freeze_llm",
    EMBEDDINGS: "freeze_llm",
    HEAD: "freeze_llm",
}


def own_model(tuned: nn.Module) -> VisionLanguageModel:
    """Our model inside whatever a tuner has wrapped it in."""
    return next(module for module in tuned.modules() if isinstance(module, VisionLanguageModel))


def part_of(model: VisionLanguageModel, name: str) -> str:
    """The part that the module or parameter `name` is in. A projector may lie inside the tower."""
    holders = {
        PROJECTOR: model.projector_names,
        TOWER: [model.tower_name],
        EMBEDDINGS: [f"{model.decoder_name}.embed_tokens"],
        DECODER: [model.decoder_name],
    }
    for part, prefixes in holders.items():
        if any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes):
            return part
    return HEAD


def learning_weights(model: VisionLanguageModel) -> Counter[str]:
    """How many weights learn in each part that has any. Tied weights count for both of their parts."""
    counts: Counter[str] = Counter()
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.requires_grad:
            counts[part_of(model, name)] += getattr(weight, "ds_numel", weight.numel())
    return counts


def describe_learning(tuned: nn.Module) -> str:
    """Which parts learn and which are frozen, in words."""
    model = own_model(tuned)
    counts = learning_weights(model)
    present = {part_of(model, name) for name, _ in model.named_parameters(remove_duplicate=False)}
    learning = ", ".join(f"{part} ({counts[part]:,} weights)" for part in PARTS if part in counts)
    frozen = ", ".join(part for part in PARTS if part in present and part not in counts)
    description = f"{learning}. Frozen: {frozen}" if frozen else learning
    experts = [weight for name, weight in model.named_parameters() if ".experts." in name]
    if any(weight.requires_grad for weight in experts):
        return f"{description}. The experts learn"
    if experts and DECODER in counts and not model.runs_own_forward:
        return f"{description}. The experts are frozen: LoRA reaches them with --target_parameters {EXPERT_WEIGHTS}"
    return description


def unfrozen_targets(model: VisionLanguageModel, targets: Sequence[str], frozen_by: Sequence[str]) -> list[str]:
    """`targets` without the modules in parts that the flags `frozen_by` freeze.

    A target is the end of a module's name. It stays as it is unless it also names a frozen module.
    """
    names = [name for name, _ in model.named_modules()]
    kept: list[str] = []
    for target in targets:
        flags = {name: FREEZE_FLAGS[part_of(model, name)] for name in names if f".{name}".endswith(f".{target}")}
        free = [name for name, flag in flags.items() if flag not in frozen_by]
        if flags and not free:
            name, flag = next(iter(flags.items()))
            raise SetupError(
                f"--target_modules {target} is in the {part_of(model, name)}, which is frozen. "
                f"Add --{flag} false, or leave that module out."
            )
        kept += [target] if len(free) == len(flags) else free
    return kept


def refuse_separate_tower(adapter: str) -> None:
    """Stop where only an adapter's LoRA would be applied, if `--tuner_type lora_llm` has saved a tower beside it."""
    if Path(adapter, "vit.safetensors").is_file():
        raise SetupError(
            f"{adapter} also holds a trained vision tower, which would be left out here. Merge it first, with "
            "`swift-ext export --merge_lora true --tuner_type lora_llm`."
        )


def linear_names(model: VisionLanguageModel, part: str) -> list[str]:
    """Names for `--target_modules` that reach the linear layers of `part`."""
    names = []
    for name, module in model.named_modules():
        if hasattr(module, "in_features") and part_of(model, name) == part and "lora_" not in name:
            short = ".".join(name.removesuffix(".base_layer").split(".")[-2:])
            names.append(short)
    return list(dict.fromkeys(names))
