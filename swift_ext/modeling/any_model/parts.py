"""Finds the tower, the projectors, the decoder and the head of a transformers model."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from swift_ext.errors import SetupError
from swift_ext.modeling.any_model.sharding import unsharded


def is_image_text_type(config_type: object) -> bool:
    """Whether transformers has an image-text model for this `model_type` of a config.json."""
    return isinstance(config_type, str) and config_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """transformers' class for a configuration."""
    return getattr(transformers, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[config.model_type])


@dataclass(frozen=True)
class PartNames:
    """The module names of a model's parts."""

    tower: str
    projectors: tuple[str, ...]
    decoder: str
    head: str
    unused: tuple[str, ...]
    """What only audio passes through."""

    @classmethod
    def of_config(cls, config: PreTrainedConfig) -> PartNames:
        with torch.device("meta"), unsharded():
            return cls.of(model_class(config)(config))

    @classmethod
    def of(cls, model: PreTrainedModel) -> PartNames:
        names = {module: name for name, module in model.named_modules()}
        decoder, head = model.get_decoder(), model.get_output_embeddings()
        if head in decoder.children():
            decoder = getattr(decoder, "model", decoder)
        refusal = SetupError(
            f"{type(model).__name__} is no vision tower with a decoder and a head, which is all that auto_ext takes. "
            "Use one of ms-swift's own model types, if it has one for this model."
        )
        if model.config.is_encoder_decoder or head is None or decoder in (model, model.base_model):
            raise refusal

        beside = []
        for name, module in model.named_modules():
            holder = name.rpartition(".")[0]
            is_beside = not holder or names[decoder].startswith(f"{holder}.")
            is_text = not name or module is head or f"{names[decoder]}.".startswith(f"{name}.")
            if is_beside and not is_text and any(True for _ in module.parameters()):
                beside.append(name)
        unused = tuple(name for name in beside if "audio" in name or "sound" in name)
        visual = [name for name in beside if name not in unused]
        if not visual:
            raise refusal
        tower = names[model.get_encoder("image")]
        if tower not in visual:
            tower = visual[0]
        projectors = [name for name in visual if name != tower]
        projectors += [f"{tower}.{name}" for name, _ in model.get_submodule(tower).named_children() if "merger" in name]
        return cls(tower, tuple(projectors), names[decoder], names[head], unused)
