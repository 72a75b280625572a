"""Keye's tower: a SigLIP encoder over patches of any grid, with 2-D rotary positions.

All images and clips of a batch form one sequence of patches, and attention keeps to each grid.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import rotate_half
from transformers.models.siglip.modeling_siglip import (
    SiglipAttention,
    SiglipEncoderLayer,
    SiglipMultiheadAttentionPoolingHead,
)

from swift_ext.families.keye.config import KeyeVisionConfig
from swift_ext.geometry.buckets import smallest_fit
from swift_ext.geometry.plan import Grid, MediaPlan
from swift_ext.geometry.segments import separate
from swift_ext.modeling.attention import CuSeqLens, attend
from swift_ext.modeling.vision.encoder import TowerCall, VisionEncoder
from swift_ext.modeling.vision.tower import Tower, normalise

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
        # The table is read through its module, so that ZeRO-3 gathers it.
        table = self.position_embedding(torch.arange(self.side**2, device=taps.device)).float()
        position = table[taps[:, 0]] * weights[:, :1]
        for tap in range(1, 4):
            position = position.addcmul(table[taps[:, tap]], weights[:, tap, None])
        return embedded + position.to(embedded.dtype)


class KeyeTower(Tower):
    def __init__(self, config: KeyeVisionConfig) -> None:
        super().__init__()
        self.config = config
        # The publisher's names have two levels that hold no logic.
        self.vision_model: Any = nn.Module()
        self.vision_model.embeddings = PatchEmbeddings(config)
        self.vision_model.encoder = nn.Module()
        self.vision_model.encoder.layers = nn.ModuleList(
            KeyeVisionLayer(config) for _ in range(config.num_hidden_layers)
        )
        self.vision_model.post_layernorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        if config.stores_head:
            self.vision_model.head = SiglipMultiheadAttentionPoolingHead(config)

    def forward(self, pixels: Tensor, taps: Tensor, weights: Tensor, places: Tensor, lengths: Tensor) -> Tensor:
        """`pixels` is `[patches, 3, 14, 14]`, `places` each patch's row and column, `lengths` the segments'."""
        config, parts = self.config, self.vision_model
        hidden = parts.embeddings(normalise(pixels, config.image_mean, config.image_std), taps, weights)
        half = config.hidden_size // config.num_attention_heads // 2
        steps = torch.arange(0, half, 2, dtype=torch.float32, device=places.device)
        angles = (places[:, :, None] * (1.0 / config.rope_theta ** (steps / half))).flatten(1).repeat(1, 2)[:, None]
        compiling = torch.compiler.is_compiling()
        cu_seqlens = lengths if compiling else CuSeqLens(separate(lengths.tolist()), causal=False, device=hidden.device)
        rotation = angles.cos(), angles.sin()
        hidden = self.run_layers(parts.encoder.layers, hidden[None], None, rotation=rotation, cu_seqlens=cu_seqlens)
        return parts.post_layernorm(hidden[0])


class KeyeEncoder(VisionEncoder):
    """Its buckets count a batch's patches."""

    tower: KeyeTower

    def blank(self, plan: MediaPlan) -> Tensor:
        side = self.tower.config.patch_size
        return torch.zeros(plan.patches, 3, side, side, dtype=torch.uint8)

    def project(self, features: Tensor, plans: Sequence[MediaPlan]) -> list[Tensor]:
        return [self.project_windows(features, plans)]

    def pixel_count(self, grids: Sequence[Grid]) -> int:
        return sum(grid.patches for grid in grids)

    def calls(self, pixels: Tensor, grids: Sequence[Grid], buckets: Sequence[int], least: int = 1) -> list[TowerCall]:
        side = self.tower.vision_model.embeddings.side
        per_grid = {grid: _patch_geometry(grid, side) for grid in set(grids)}
        geometry = [torch.cat([per_grid[grid][part] for grid in grids]) for part in range(3)]
        tensors = [pixels, *(each.to(pixels.device, non_blocking=True) for each in geometry)]
        lengths = torch.tensor([grid.patches for grid in grids])
        bucket = smallest_fit(len(pixels), buckets)
        if bucket is None:
            return [TowerCall((*tensors, lengths), len(pixels))]
        # Padding repeats real patches, so it is no likelier to overflow than they are.
        index = torch.arange(bucket, device=pixels.device) % len(pixels)
        padding = bucket - len(pixels)
        most_segments = bucket // self.tower.config.spatial_merge_size**2 + 1
        lengths = F.pad(F.pad(lengths, (0, 1), value=padding), (0, most_segments - len(grids) - 1))
        return [TowerCall((*(each[index] for each in tensors), lengths), len(pixels), padding, static=True)]


def _patch_geometry(grid: Grid, side: int) -> list[Tensor]:
    """For each patch: four places in the position table, their weights, and the patch's row and column.

    The taps are bilinear resizing with corners not aligned, in a form whose shape is only the patch count.
    """

    def axis(count: int) -> tuple[Tensor, Tensor]:
        place = ((torch.arange(count, dtype=torch.float32) + 0.5) * (side / count) - 0.5).clamp(min=0)
        low = place.floor()
        beyond = place - low
        return torch.stack([low, low + 1], 1).long().clamp(max=side - 1), torch.stack([1 - beyond, beyond], 1)

    (y, y_weight), (x, x_weight) = axis(grid.rows), axis(grid.columns)
    taps = (y[:, None, :, None] * side + x[None, :, None, :]).reshape(-1, 4)
    weights = (y_weight[:, None, :, None] * x_weight[None, :, None, :]).reshape(-1, 4)
    places = torch.cartesian_prod(torch.arange(grid.rows), torch.arange(grid.columns))
    return [each.repeat(grid.frames, 1) for each in (taps, weights, places)]
