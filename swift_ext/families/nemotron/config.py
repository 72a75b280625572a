"""Nemotron's configurations: Llama's keys under `llm_config`, and the tower's under `vision_config`."""

from __future__ import annotations

from typing import Any

from transformers import LlamaConfig, PreTrainedConfig, SiglipVisionConfig

from swift_ext.errors import SetupError
from swift_ext.modeling.checkpoint import OfficialConfig

TIMM_SIZES = {
    "vit_base_patch16_224": {"embed_dim": 768, "depth": 12, "num_heads": 12},
    "vit_large_patch16_224": {"embed_dim": 1024, "depth": 24, "num_heads": 16},
    "vit_huge_patch16_224": {"embed_dim": 1280, "depth": 32, "num_heads": 16},
}


def unsupported(key: str, value: object, wanted: str) -> SetupError:
    return SetupError(f"{key} in config.json is {value!r}, but swift_ext supports only {wanted}.")


class RadioConfig(PreTrainedConfig):
    """C-RADIO keeps timm's arguments under `args`."""

    model_type = "swift_ext_radio"
    args: dict[str, Any] | None = None
    patch_size: int = 16
    max_resolution: int = 2048
    stored_prefix_tokens: int | None = None
    stored_summary_shape: tuple[int, ...] | None = None

    def sizes(self) -> dict[str, Any]:
        args = self.args or {}
        name = args.get("model", "vit_huge_patch16_224")
        if name not in TIMM_SIZES:
            raise unsupported("vision_config.args.model", name, ", ".join(TIMM_SIZES))
        for key in ("vitdet_window_size", "feature_normalizer_config"):
            if getattr(self, key, None):
                raise unsupported(f"vision_config.{key}", getattr(self, key), "null")
        teachers = {teacher["name"] for teacher in args.get("teachers") or ()}
        classes = len(teachers) if args.get("cls_token_per_teacher") and teachers else 1
        multiple = args.get("register_multiple")
        return {
            "mlp_ratio": 4,
            **TIMM_SIZES[name],
            **(args.get("model_kwargs") or {}),
            "table_side": (args.get("cpe_max_size") or self.max_resolution) // self.patch_size,
            "prefix_tokens": self.stored_prefix_tokens or classes + (multiple - classes % multiple if multiple else 0),
            "final_norm": bool(args.get("model_norm")),
        }


class NemotronConfig(OfficialConfig, PreTrainedConfig):
    has_no_defaults_at_init = True

    def __init__(self, **keys: Any) -> None:
        self.remember(keys.pop("official", None) or keys)
        for name, kind in self.sub_configs.items():
            section = keys.pop(name, None) or {}
            if isinstance(section, dict):
                section = kind(**{key: value for key, value in section.items() if key != "model_type"})
            setattr(self, name, section)
        self.downsample_ratio = keys.pop("downsample_ratio", 0.5)
        self.ps_version = keys.pop("ps_version", "v1")
        PreTrainedConfig.__init__(self, **keys)

    def get_text_config(self, *arguments: object, **keywords: object) -> PreTrainedConfig:
        return self.llm_config

    @property
    def merge(self) -> int:
        return round(1 / self.downsample_ratio)

    @property
    def tile(self) -> int:
        return getattr(self, "force_image_size", None) or getattr(self.vision_config, "image_size", 512)


class NemotronNanoVLConfig(NemotronConfig):
    model_type = "Llama_Nemotron_Nano_VL"
    sub_configs = {"llm_config": LlamaConfig, "vision_config": RadioConfig}

    def __init__(self, **keys: Any) -> None:
        NemotronConfig.__init__(self, **keys)


class NemotronEmbedVLConfig(NemotronConfig):
    model_type = "llama_nemotron_vl"
    sub_configs = {"llm_config": LlamaConfig, "vision_config": SiglipVisionConfig}

    def __init__(self, **keys: Any) -> None:
        NemotronConfig.__init__(self, **keys)
