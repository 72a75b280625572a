"""Keye's configuration: Qwen3's keys at the top level, and SigLIP's under `vision_config`."""

from __future__ import annotations

from typing import Any

from transformers import Qwen3Config, SiglipVisionConfig

from swift_ext.errors import SetupError
from swift_ext.modeling.checkpoint import OfficialConfig


class KeyeVisionConfig(SiglipVisionConfig):
    patch_size: int = 14
    spatial_merge_size: int = 2
    tokens_per_second: float = 2
    rope_theta: float = 10000.0
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)
    stores_head: bool = True
    stores_packing_table: bool = True


class KeyeConfig(OfficialConfig, Qwen3Config):
    model_type = "Keye"
    sub_configs = {"vision_config": KeyeVisionConfig}
    has_no_defaults_at_init = True
    base_model_tp_plan = None
    base_model_pp_plan = None
    ignore_keys_at_rope_validation = {"mrope_section"}

    def __init__(self, **keys: Any) -> None:
        self.remember(keys.pop("official", None) or keys)
        vision = keys.pop("vision_config", None) or {}
        self.vision_config = KeyeVisionConfig(**vision) if isinstance(vision, dict) else vision
        rope = dict(keys.pop("rope_scaling", None) or keys.pop("rope_parameters", None) or {})
        # "mrope" names how positions are laid out, not how frequencies are scaled.
        kind = rope.pop("rope_type", rope.pop("type", "default"))
        # vLLM reads the sections from `rope_parameters`, so they stay there too.
        keys["mrope_section"] = rope["mrope_section"] = rope.get("mrope_section", keys.get("mrope_section"))
        keys["rope_parameters"] = {**rope, "rope_type": "default" if kind == "mrope" else kind}
        Qwen3Config.__init__(self, **keys)

    def sections(self) -> list[int]:
        """How many rotary frequencies follow time, row and column."""
        if not self.mrope_section or len(self.mrope_section) != 3 or sum(self.mrope_section) * 2 != self.head_dim:
            raise SetupError(
                f"rope_scaling.mrope_section in config.json is {self.mrope_section}, but must be three counts "
                f"that sum to half of head_dim ({self.head_dim}). Restore the original config.json."
            )
        return list(self.mrope_section)


class KeyeVL1_5Config(KeyeConfig):
    model_type = "KeyeVL1_5"

    def __init__(self, **keys: Any) -> None:
        KeyeConfig.__init__(self, **keys)
