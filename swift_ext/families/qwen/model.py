"""transformers' Qwen classes, joined to the shared forward pass. Module names, loading and saving stay theirs."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partialmethod
from pathlib import Path
from typing import Any, ClassVar

import transformers
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.core_model_loading import Transpose

from swift_ext.errors import SetupError
from swift_ext.families.qwen.linear_attention import SegmentDeltaNet
from swift_ext.families.qwen.processor_files import image_settings
from swift_ext.families.qwen.tower import DeepStackEncoder, PatchProduct, PixelScaling, SegmentAttention, WindowEncoder
from swift_ext.modeling import checkpoint
from swift_ext.modeling.precision import Float32Frequencies
from swift_ext.modeling.transformers_models import TransformersModel, mix_in
from swift_ext.swapping import swapped

MERGER = "model.visual.merger"


class QwenModel(TransformersModel):
    """What they all share."""

    tower_name, decoder_name, head_name = "model.visual", "model.language_model", "lm_head"
    projector_names: ClassVar[tuple[str, ...]] = (MERGER,)

    def __init__(self, config: PreTrainedConfig) -> None:
        if getattr(config.text_config, "use_sliding_window", False):
            raise SetupError(
                "This checkpoint's config.json sets use_sliding_window, and swift_ext has no sliding-window attention. "
                "Leave out --model_type to use ms-swift's own support for it."
            )
        super().__init__(config)
        tower = self.model.visual
        mix_in(tower, PixelScaling)
        mix_in(tower.patch_embed.proj, PatchProduct)
        mix_in(tower.rotary_pos_emb, Float32Frequencies)
        for block in tower.blocks:
            mix_in(block.attn, SegmentAttention)

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str], **keywords: object) -> TransformersModel:
        """Also give the tower the processor's normalisation, since it takes plain pixels."""
        settings = image_settings(Path(path))
        model = super().from_pretrained(path, **keywords)
        for name in {"image_mean", "image_std"} & set(settings):
            setattr(model.tower, name, settings[name])
        return model


class Qwen2_5_VLForConditionalGeneration(QwenModel, transformers.Qwen2_5_VLForConditionalGeneration):
    config_class = transformers.Qwen2_5_VLConfig
    encoder_class = WindowEncoder


class Qwen3VLForConditionalGeneration(QwenModel, transformers.Qwen3VLForConditionalGeneration):
    config_class = transformers.Qwen3VLConfig
    encoder_class = DeepStackEncoder
    projector_names = (MERGER, "model.visual.deepstack_merger_list")


class Qwen3VLMoeForConditionalGeneration(QwenModel, transformers.Qwen3VLMoeForConditionalGeneration):
    config_class = transformers.Qwen3VLMoeConfig
    encoder_class = DeepStackEncoder
    projector_names = Qwen3VLForConditionalGeneration.projector_names

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str], **keywords: object) -> TransformersModel:
        """The publisher stores the experts transposed, and transformers does not."""
        with swapped(Transpose, "convert", partialmethod(_transpose_to_fit, Transpose.convert)):
            return super().from_pretrained(path, **keywords)


def _transpose_to_fit(
    operation: Transpose, original: Callable[..., dict[str, Tensor]], *arguments: object, **keywords: Any
) -> dict[str, Tensor]:
    """transformers transposes what lacks its parameter's shape. Under ZeRO-3 all do, so that is undone here."""
    converted = original(operation, *arguments, **keywords)
    whole_shape = getattr(keywords["model"].get_parameter(keywords["full_layer_name"]), "ds_shape", None)
    for name, tensor in converted.items():
        if whole_shape is not None and tensor.shape != whole_shape:
            converted[name] = tensor.transpose(operation.dim0, operation.dim1).contiguous()
    return converted


class LinearAttentionModel(QwenModel):
    """What the dense Qwen3.5 and its mixture of experts share."""

    encoder_class = DeepStackEncoder
    # The published checkpoints store these two in float32.
    _keep_in_fp32_modules_strict = ["linear_attn.A_log", "linear_attn.norm.weight"]

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        for layer in self.get_decoder().layers:
            if layer.block_type == "linear_attention":
                mix_in(layer.linear_attn, SegmentDeltaNet)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **keywords: Any) -> None:
        """Also copy `mtp.*`, the head for speculative decoding, which transformers does not load."""
        draft_head = checkpoint.stored_tensors(Path(self.name_or_path), "mtp.") if self.name_or_path else {}
        if draft_head and keywords.get("is_main_process", True):
            keywords["state_dict"] = {**(keywords.get("state_dict") or self.state_dict()), **draft_head}
        super().save_pretrained(save_directory, **keywords)


class Qwen3_5ForConditionalGeneration(LinearAttentionModel, transformers.Qwen3_5ForConditionalGeneration):
    config_class = transformers.Qwen3_5Config


class Qwen3_5MoeForConditionalGeneration(LinearAttentionModel, transformers.Qwen3_5MoeForConditionalGeneration):
    config_class = transformers.Qwen3_5MoeConfig
