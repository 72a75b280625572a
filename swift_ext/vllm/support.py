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
    "With YaRN and 3-D positions, vLLM uses other rotary frequencies than training, so it cannot serve this model as "
    "trained. Use `swift-ext deploy --infer_backend transformers`, and GRPO without --use_vllm."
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


def refuse_other_backend(backend: str | None) -> None:
    """Raise a `SetupError` for a backend on which serving as trained cannot be shown."""
    if backend in ("sglang", "lmdeploy"):
        raise SetupError(
            f"--infer_backend {backend} is not supported: it would prepare media and prompts otherwise than training. "
            "Use --infer_backend vllm or transformers."
        )


def has_other_rope(config: PreTrainedConfig) -> bool:
    """Whether vLLM's decoder turns positions otherwise than training, as `YARN` says."""
    rope = config.get_text_config().rope_parameters
    scaled = "yarn" in (rope.get("rope_type"), rope.get("type"))
    has_axes = "mrope_section" in rope or hasattr(config, "mrope_section")
    return scaled and has_axes


def vllm_applies(tensor: str, decoder_name: str) -> bool:
    """Whether vLLM uses this tensor of an adapter: it takes plain LoRA, on the decoder's layers."""
    name = tensor.removeprefix("base_model.model.")
    return name.startswith(f"{decoder_name}.layers.") and name.endswith((".lora_A.weight", ".lora_B.weight"))
