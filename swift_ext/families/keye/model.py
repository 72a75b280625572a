"""Keye-VL: the tower, a two-layer projector, and Qwen3 with 3-D rotary positions."""

from __future__ import annotations

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Qwen3Model
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from swift_ext.families.keye.config import KeyeConfig, KeyeVL1_5Config
from swift_ext.families.keye.tower import KeyeEncoder, KeyeTower
from swift_ext.json_files import optional_json
from swift_ext.modeling.attention import route_attention
from swift_ext.modeling.checkpoint import Shapes
from swift_ext.modeling.loss import ChunkedHead
from swift_ext.modeling.model import GenerativeModel
from swift_ext.modeling.own_models import OwnModel
from swift_ext.modeling.precision import Float32Frequencies

HEAD = "visual.vision_model.head."
PACKING_TABLE = "visual.vision_model.embeddings.packing_position_embedding."


class SpatialRotaryEmbedding(Float32Frequencies, Qwen3RotaryEmbedding):
    """Consecutive sections of the frequencies turn with time, row and column."""

    config: KeyeConfig

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        turned = super().forward(x, position_ids)
        if position_ids.ndim == 2:
            return turned
        sections = self.config.sections() * 2
        return tuple(
            torch.cat([part[index % 3] for index, part in enumerate(each.split(sections, -1))], -1) for each in turned
        )


class KeyeProjector(nn.Module):
    """Takes `[tokens, 4 * width]`. Preview normalises each patch, and 1.5 the joined window."""

    def __init__(self, config: KeyeConfig, norm_per_patch: bool) -> None:
        super().__init__()
        width = config.vision_config.hidden_size
        joined = width * config.vision_config.spatial_merge_size**2
        self.norm_width = width if norm_per_patch else joined
        self.pre_norm = nn.LayerNorm(self.norm_width, eps=1e-5)
        self.linear_1 = nn.Linear(joined, joined)
        self.linear_2 = nn.Linear(joined, config.hidden_size)

    def forward(self, windows: Tensor) -> Tensor:
        normalised = self.pre_norm(windows.view(-1, self.norm_width)).view_as(windows)
        return self.linear_2(F.gelu(self.linear_1(normalised)))


class KeyeForConditionalGeneration(OwnModel, GenerativeModel):
    config_class = KeyeConfig
    base_model_prefix = "model"
    tower_name, projector_names, decoder_name, head_name = "visual", ("mlp_AR",), "model", "lm_head"
    encoder_class = KeyeEncoder
    unused_names = (HEAD, PACKING_TABLE)
    norm_per_patch = True
    _no_split_modules = ["Qwen3DecoderLayer", "KeyeVisionLayer"]
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: KeyeConfig) -> None:
        super().__init__(config)
        config.sections()
        config.vision_config._attn_implementation = config._attn_implementation
        self.mlp_AR = KeyeProjector(config, self.norm_per_patch)
        self.visual = KeyeTower(config.vision_config)
        self.model = Qwen3Model(config)
        self.model.rotary_emb = SpatialRotaryEmbedding(config)
        route_attention(self.model)
        self.lm_head = ChunkedHead(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def adapt_config(cls, config: KeyeConfig, folder: Path, stored: Shapes) -> None:
        preprocessor = optional_json(folder / "preprocessor_config.json")
        for name in {"image_mean", "image_std"} & set(preprocessor):
            setattr(config.vision_config, name, tuple(preprocessor[name]))


class KeyeVL1_5ForConditionalGeneration(KeyeForConditionalGeneration):
    config_class = KeyeVL1_5Config
    norm_per_patch = False

    @classmethod
    def adapt_config(cls, config: KeyeConfig, folder: Path, stored: Shapes) -> None:
        """The sources disagree on whether 1.5 stores the unused tensors, so it keeps whichever it finds."""
        super().adapt_config(config, folder, stored)
        config.vision_config.stores_head = any(name.startswith(HEAD) for name in stored)
        config.vision_config.stores_packing_table = any(name.startswith(PACKING_TABLE) for name in stored)
