"""SmolVLM's model: a SigLIP tower over square tiles, a connector that joins patches into tokens, and Llama."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import transformers
from torch import Tensor

from swift_ext.geometry.plan import MediaPlan
from swift_ext.modeling.transformers_models import TransformersModel
from swift_ext.modeling.vision.encoder import TileEncoder
from swift_ext.modeling.vision.tower import Tower, normalise

MEAN = STD = (0.5, 0.5, 0.5)


class SmolVLMEncoder(TileEncoder):
    """Runs transformers' modules on whole tiles, which need none of its masks."""

    tower: transformers.Idefics3VisionTransformer

    def run_tower(self, *arguments: Tensor) -> Tensor:
        (tiles,) = arguments
        tower, embeddings = self.tower, self.tower.embeddings
        pixels = normalise(tiles, MEAN, STD).to(embeddings.patch_embedding.weight.dtype)
        hidden = embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2)
        hidden = hidden + embeddings.position_embedding(torch.arange(embeddings.num_positions, device=tiles.device))
        return tower.post_layernorm(Tower.run_layers(tower.encoder.layers, hidden, None)).flatten(0, 1)

    def project(self, features: Tensor, plans: Sequence[MediaPlan]) -> list[Tensor]:
        (connector,) = self.projectors
        by_tile = features.unflatten(0, (-1, plans[0].grids[0].patches))
        return [connector(by_tile.to(self.tower.post_layernorm.weight.dtype)).flatten(0, 1)]


class Idefics3ForConditionalGeneration(TransformersModel, transformers.Idefics3ForConditionalGeneration):
    """transformers' model, with the names of its parts."""

    tower_name, projector_names = "model.vision_model", ("model.connector",)
    decoder_name, head_name = "model.text_model", "lm_head"
    encoder_class = SmolVLMEncoder
