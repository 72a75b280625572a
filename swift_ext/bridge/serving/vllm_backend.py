"""`--infer_backend vllm` and GRPO's rollouts: how vLLM's engine is started, and which adapters it may be given."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from peft.utils import load_peft_weights
from swift.arguments import InferArguments
from swift.infer_engine import InferEngine
from swift.template import Template

from swift_ext.bridge.patches import extend, family_of
from swift_ext.errors import SetupError
from swift_ext.families.spec import Family
from swift_ext.json_files import JsonObject, read_json
from swift_ext.modeling.parts import refuse_separate_tower
from swift_ext.vllm.support import MERGE_FIRST, vllm_applies


def extend_engine(original: Callable[[InferEngine, Template], None], engine: InferEngine, template: Template) -> None:
    """Give a vLLM engine our subclass before it starts. Naming ms-swift's class here would import vLLM."""
    original(engine, template)
    if family_of(template) and any(kind.__name__ == "VllmEngine" for kind in type(engine).__mro__):
        from swift_ext.bridge.serving.vllm_engine import FamilyVllmEngine

        extend(engine, FamilyVllmEngine)


def check_adapters(original: Callable[[InferArguments], JsonObject], args: InferArguments) -> JsonObject:
    """Refuse a command's adapters before the engine starts. vLLM reads each only when a request first names it."""
    keywords = original(args)
    if family := family_of(args):
        for folder in [*args.adapters, *getattr(args, "adapter_mapping", {}).values()]:
            check_adapter(folder, family, args.vllm_max_lora_rank)
    return keywords


def check_adapter(folder: str, family: Family, max_rank: int) -> None:
    """Raise a `SetupError` unless vLLM will apply the whole adapter."""
    refuse_separate_tower(folder)
    config = read_json(Path(folder, "adapter_config.json"))
    refuse_dropped(load_peft_weights(folder, "cpu"), family, folder, MERGE_FIRST)
    if (rank := max([config["r"], *(config.get("rank_pattern") or {}).values()])) > max_rank:
        raise SetupError(f"{folder} has rank {rank}, and vLLM takes {max_rank}. Pass --vllm_max_lora_rank {rank}.")


def refuse_dropped(tensors: Iterable[str], family: Family, adapter: str, remedy: str) -> None:
    """Raise a `SetupError` if vLLM has no use for some of the adapter's tensors, by their saved names."""
    if lost := [name for name in tensors if not vllm_applies(name, family.model.decoder_name)]:
        raise SetupError(
            f"vLLM applies only plain LoRA on the decoder's layers, and would drop {len(lost)} of the tensors in "
            f"{adapter}, such as {lost[0].removeprefix('base_model.model.')}. {remedy}"
        )
