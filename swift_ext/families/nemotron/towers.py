"""Nemotron's towers, which see square tiles: C-RADIO for Nano VL and SigLIP for Embed VL."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.siglip.modeling_siglip import (
    SiglipEncoder,
    SiglipMultiheadAttentionPoolingHead,
    SiglipVisionEmbeddings,
)

from swift_ext.geometry.plan import MediaPlan
from swift_ext.modeling.attention import attend_rows
from swift_ext.modeling.vision.encoder import TileEncoder
from swift_ext.modeling.vision.tower import Tower, normalise

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIGLIP = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)


class NemotronEncoder(TileEncoder):
    """The pixel shuffle of `ps_version` v1 reads its windows column by column, and v2 row by row."""

    def __init__(self, tower: nn.Module, projectors: Sequence[nn.Module], column_major: bool) -> None:
        super().__init__(tower, projectors)
        self.column_major = column_major

    def project(self, features: Tensor, plans: Sequence[MediaPlan]) -> list[Tensor]:
        return [self.project_windows(features, plans, self.column_major)]


class RadioAttention(nn.Module):
    def __init__(self, config: PreTrainedConfig, width: int, heads: int) -> None:
        super().__init__()
        self.config, self.heads = config, heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.qkv(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.proj(attend_rows(query, key, value, self.config._attn_implementation or "sdpa").flatten(2))


class RadioBlock(GradientCheckpointingLayer):
    def __init__(self, config: PreTrainedConfig, width: int, heads: int, inner: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.attn = RadioAttention(config, width, heads)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential()
        for name, module in (("fc1", nn.Linear(width, inner)), ("act", nn.GELU()), ("fc2", nn.Linear(inner, width))):
            self.mlp.add_module(name, module)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attn(self.norm1(hidden))
        return hidden + self.mlp(self.norm2(hidden))


class PrefixTokens(nn.Module):
    """Class and register tokens. They take no position."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.zeros(count, width))

    def forward(self, patches: Tensor) -> Tensor:
        return torch.cat([self.token.to(patches.dtype).expand(len(patches), -1, -1), patches], dim=1)


class PatchGenerator(nn.Module):
    def __init__(self, patch: int, sizes: dict[str, Any]) -> None:
        super().__init__()
        self.patch, self.side, width = patch, sizes["table_side"], sizes["embed_dim"]
        self.embedder = nn.Linear(3 * patch**2, width, bias=False)
        self.pos_embed = nn.Parameter(torch.zeros(1, self.side**2, width))
        self.cls_token = PrefixTokens(sizes["prefix_tokens"], width)

    def forward(self, tiles: Tensor) -> Tensor:
        patches = tiles.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch)).permute(0, 2, 4, 1, 3, 5)
        embedded = self.embedder(patches.flatten(3).flatten(1, 2).to(self.pos_embed.dtype))
        # NVIDIA's code crops the table at random while training. Serving never does, so neither do we.
        table = self.pos_embed.unflatten(1, (self.side, self.side)).permute(0, 3, 1, 2).float()
        table = F.interpolate(table, patches.shape[1:3], mode="bilinear", align_corners=True)
        return self.cls_token(embedded + table.flatten(2).transpose(1, 2).to(embedded.dtype))


class RadioTower(Tower):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config = config
        sizes = config.sizes()
        self.width, self.prefix_tokens = sizes["embed_dim"], sizes["prefix_tokens"]
        # The publisher's names have levels that hold no logic.
        self.radio_model: Any = nn.Module()
        conditioner = self.radio_model.input_conditioner = nn.Module()
        conditioner.register_buffer("norm_mean", torch.tensor(CLIP_MEAN).view(3, 1, 1))
        conditioner.register_buffer("norm_std", torch.tensor(CLIP_STD).view(3, 1, 1))
        if config.stored_summary_shape is not None:
            self.radio_model.register_buffer("summary_idxs", torch.zeros(config.stored_summary_shape, dtype=torch.long))
        vit = self.radio_model.model = nn.Module()
        vit.patch_generator = PatchGenerator(config.patch_size, sizes)
        inner = int(self.width * sizes["mlp_ratio"])
        vit.blocks = nn.ModuleList(
            RadioBlock(config, self.width, sizes["num_heads"], inner) for _ in range(sizes["depth"])
        )
        vit.norm = nn.LayerNorm(self.width, eps=1e-6) if sizes["final_norm"] else nn.Identity()

    def forward(self, tiles: Tensor) -> Tensor:
        conditioner, vit = self.radio_model.input_conditioner, self.radio_model.model
        hidden = vit.patch_generator(normalise(tiles, conditioner.norm_mean, conditioner.norm_std))
        return vit.norm(self.run_layers(vit.blocks, hidden))[:, self.prefix_tokens :].flatten(0, 1)


class TileEmbeddings(SiglipVisionEmbeddings):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        del self.position_ids

    def forward(self, tiles: Tensor) -> Tensor:
        patches = self.patch_embedding(tiles.to(self.patch_embedding.weight.dtype)).flatten(2).transpose(1, 2)
        return patches + self.position_embedding(torch.arange(self.num_positions, device=tiles.device))


class SiglipTower(Tower):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config, self.width = config, config.hidden_size
        self.vision_model: Any = nn.Module()
        self.vision_model.embeddings = TileEmbeddings(config)
        self.vision_model.encoder = SiglipEncoder(config)
        self.vision_model.post_layernorm = nn.LayerNorm(self.width, eps=config.layer_norm_eps)
        if getattr(config, "vision_use_head", True):
            self.vision_model.head = SiglipMultiheadAttentionPoolingHead(config)

    def forward(self, tiles: Tensor) -> Tensor:
        parts = self.vision_model
        hidden = parts.embeddings(normalise(tiles, *getattr(self.config, "pixel_statistics", SIGLIP)))
        return parts.post_layernorm(self.run_layers(parts.encoder.layers, hidden, None)).flatten(0, 1)
