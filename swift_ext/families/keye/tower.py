"""Keye's tower: a SigLIP encoder over patches of any grid, with 2-D rotary positions.

All images and clips of a batch form one sequence of patches, and attention keeps to each grid.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import vision_utils
from transformers.models.llama.modeling_llama import rotate_half
from transformers.models.siglip.modeling_siglip import (
    SiglipAttention,
    SiglipEncoderLayer,
    SiglipMultiheadAttentionPoolingHead,
)

from swift_ext.families.keye.config import KeyeVisionConfig
from swift_ext.geometry.plan import Grid, MediaPlan
from swift_ext.modeling.attention import CuSeqLens, attend, tower_segments
from swift_ext.modeling.vision.encoder import PatchEncoder
from swift_ext.modeling.vision.tower import Tower, interpolate_table, normalise

PACKING_TABLE_ROWS = 32768


class RotaryAttention(SiglipAttention):
    def forward(
        self, hidden_states: Tensor, rotation: tuple[Tensor, Tensor], cu_seqlens: CuSeqLens | Tensor, **_: object
    ) -> tuple[Tensor, None]:
        query, key, value = (
            project(hidden_states).unflatten(-1, (self.num_heads, -1))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        cos, sin = rotation
        query, key = ((x * cos + rotate_half(x) * sin).to(value.dtype) for x in (query.float(), key.float()))
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        dropout = self.dropout if self.training else 0.0
        output = attend(query, key, value, cu_seqlens, self.config._attn_implementation or "sdpa", self.scale, dropout)
        return self.out_proj(output.flatten(2)), None


class KeyeVisionLayer(SiglipEncoderLayer):
    def __init__(self, config: KeyeVisionConfig) -> None:
        super().__init__(config)
        self.self_attn.__class__ = RotaryAttention


class PatchEmbeddings(nn.Module):
    def __init__(self, config: KeyeVisionConfig) -> None:
        super().__init__()
        width, patch = config.hidden_size, config.patch_size
        self.side = config.image_size // patch
        self.patch_embedding = nn.Conv2d(3, width, patch, stride=patch)
        self.position_embedding = nn.Embedding(self.side**2, width)
        if config.stores_packing_table:
            self.packing_position_embedding = nn.Embedding(PACKING_TABLE_ROWS, width)

    def forward(self, patches: Tensor, taps: Tensor, weights: Tensor) -> Tensor:
        embedded = self.patch_embedding(patches.to(self.patch_embedding.weight.dtype)).flatten(1)
        position = interpolate_table(self.position_embedding, self.side, taps, weights)
        return embedded + position.to(embedded.dtype)


class KeyeVisionModel(nn.Module):
    """Holds the tower's modules under the publisher's names."""

    def __init__(self, config: KeyeVisionConfig) -> None:
        super().__init__()
        self.embeddings = PatchEmbeddings(config)
        layers = nn.ModuleList(KeyeVisionLayer(config) for _ in range(config.num_hidden_layers))
        self.encoder = nn.ModuleDict({"layers": layers})
        self.post_layernorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        if config.stores_head:
            self.head = SiglipMultiheadAttentionPoolingHead(config)


class KeyeTower(Tower):
    def __init__(self, config: KeyeVisionConfig) -> None:
        super().__init__()
        self.config = config
        self.vision_model = KeyeVisionModel(config)

    def forward(self, pixels: Tensor, taps: Tensor, weights: Tensor, places: Tensor, lengths: Tensor) -> Tensor:
        """`pixels` is `[patches, 3, 14, 14]`, `places` each patch's row and column, `lengths` the segments'."""
        config, parts = self.config, self.vision_model
        hidden = parts.embeddings(normalise(pixels, config.image_mean, config.image_std), taps, weights)
        half = config.hidden_size // config.num_attention_heads // 2
        steps = torch.arange(0, half, 2, dtype=torch.float32, device=places.device)
        angles = (places[:, :, None] * (1.0 / config.rope_theta ** (steps / half))).flatten(1).repeat(1, 2)[:, None]
        cu_seqlens = tower_segments(lengths)
        rotation = angles.cos(), angles.sin()
        layers = list(parts.encoder["layers"].children())
        hidden = self.run_layers(layers, hidden[None], None, rotation=rotation, cu_seqlens=cu_seqlens)
        return parts.post_layernorm(hidden[0])


class KeyeEncoder(PatchEncoder):
    """All frames of a grid attend to each other."""

    tower: KeyeTower

    def blank(self, plan: MediaPlan) -> Tensor:
        side = self.tower.config.patch_size
        return torch.zeros(plan.patches, 3, side, side, dtype=torch.uint8)

    def project(self, features: Tensor, plans: Sequence[MediaPlan]) -> list[Tensor]:
        return [self.project_windows(features, plans)]

    def patch_geometry(self, grid: Grid) -> list[Tensor]:
        """Four places in the position table, their weights, and the patch's row and column."""
        shape = torch.tensor([[grid.frames, grid.rows, grid.columns]])
        taps = vision_utils.get_vision_interpolation_indices_and_weights(shape, self.tower.vision_model.embeddings.side)
        places = torch.cartesian_prod(torch.arange(grid.rows), torch.arange(grid.columns))
        return [*taps, places.repeat(grid.frames, 1)]

    def segment_lengths(self, grid: Grid) -> list[Tensor]:
        return [torch.tensor([grid.patches])]
