"""What the plugin can serve: which families, and which parts of an adapter."""

from __future__ import annotations

from transformers import LlamaConfig, PreTrainedConfig, Qwen3Config

from swift_ext.errors import SetupError
from swift_ext.families.registry import FAMILIES
from swift_ext.families.spec import Family
from swift_ext.vllm import CONFIG_FORMAT

DECODERS = {Qwen3Config: "Qwen3ForCausalLM", LlamaConfig: "LlamaForCausalLM"}
"""vLLM's decoders that need nothing from the media but input embeddings and positions."""
YARN = (
    "With 3-D positions, vLLM's YaRN scaling uses other frequencies than training, so replies will differ. "
    "Serve with --infer_backend transformers for the trained ones."
)
MERGE_FIRST = "Merge it with `swift-ext export --merge_lora true`, and serve the result."


def family_for(model_type: str | None) -> Family:
    """The family whose config.json has this `model_type`."""
    for family in FAMILIES.values():
        if family.model.config_class.model_type == model_type:
            return family
    raise not_served(model_type)


def not_served(model_type: str | None) -> SetupError:
    return SetupError(f"swift_ext's plugin does not serve {model_type}. Leave out --config-format {CONFIG_FORMAT}.")


def decoder_architecture(config: PreTrainedConfig) -> str | None:
    """vLLM's decoder for a family's configuration. None where the family is left to vLLM's own model."""
    return next((name for kind, name in DECODERS.items() if isinstance(config.get_text_config(), kind)), None)


def rope_notes(config: PreTrainedConfig) -> list[str]:
    """Where vLLM's decoder turns positions otherwise than training, which no setting mends."""
    rope = config.get_text_config().rope_parameters
    scaled = "yarn" in (rope.get("rope_type"), rope.get("type"))
    has_axes = "mrope_section" in rope or hasattr(config, "mrope_section")
    return [YARN] if scaled and has_axes else []


def vllm_applies(tensor: str, decoder_name: str) -> bool:
    """Whether vLLM uses this tensor of an adapter: it takes plain LoRA, on the decoder's layers."""
    name = tensor.removeprefix("base_model.model.")
    return name.startswith(f"{decoder_name}.layers.") and name.endswith((".lora_A.weight", ".lora_B.weight"))
