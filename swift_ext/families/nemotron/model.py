"""Nemotron Nano VL and Embed VL: a tile tower, a pixel shuffle, a projector and Llama."""

from __future__ import annotations

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaForCausalLM, LlamaModel
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from swift_ext.families.nemotron.config import NemotronConfig, NemotronEmbedVLConfig, NemotronNanoVLConfig, unsupported
from swift_ext.families.nemotron.towers import IMAGENET, SIGLIP, NemotronEncoder, RadioTower, SiglipTower
from swift_ext.json_files import optional_json
from swift_ext.modeling.attention import CuSeqLens, route_attention
from swift_ext.modeling.checkpoint import Shapes
from swift_ext.modeling.inputs import BatchLayout, MediaBatch
from swift_ext.modeling.model import GenerativeModel
from swift_ext.modeling.own_models import OwnModel
from swift_ext.modeling.precision import Float32Frequencies


class ExactRotaryEmbedding(Float32Frequencies, LlamaRotaryEmbedding):
    pass


class NemotronModel(OwnModel):
    """What the two models share."""

    tower_name, projector_names = "vision_model", ("mlp1",)

    def vision_encoder(self) -> NemotronEncoder:
        return NemotronEncoder(self.tower, self.projectors, column_major=self.config.ps_version == "v1")


def _assemble(model: NemotronModel, tower: RadioTower | SiglipTower, language_model: nn.Module, inner: int) -> None:
    config = model.config
    joined = tower.width * config.merge**2
    model.vision_model = tower
    model.mlp1 = nn.Sequential(
        nn.LayerNorm(joined), nn.Linear(joined, inner), nn.GELU(), nn.Linear(inner, config.llm_config.hidden_size)
    )
    model.language_model = language_model
    model.get_decoder().rotary_emb = ExactRotaryEmbedding(config.llm_config)
    route_attention(model.get_decoder())


def _share_kernel(config: NemotronConfig) -> None:
    config.llm_config._attn_implementation = config.vision_config._attn_implementation = config._attn_implementation


class Llama_Nemotron_Nano_VL(NemotronModel, GenerativeModel):
    config_class = NemotronNanoVLConfig
    base_model_prefix = "language_model"
    decoder_name, head_name = "language_model.model", "language_model.lm_head"
    _no_split_modules = ["LlamaDecoderLayer", "RadioBlock", "PatchGenerator"]

    def __init__(self, config: NemotronConfig) -> None:
        super().__init__(config)
        if (tags := getattr(config, "image_tag_type", "internvl")) != "internvl":
            raise unsupported("image_tag_type", tags, "'internvl'")
        _share_kernel(config)
        inner = getattr(config, "projector_hidden_size", config.llm_config.hidden_size)
        _assemble(self, RadioTower(config.vision_config), LlamaForCausalLM(config.llm_config), inner)
        self.set_output_embeddings(self.get_output_embeddings())
        self.post_init()

    @classmethod
    def adapt_config(cls, config: NemotronConfig, folder: Path, stored: Shapes) -> None:
        """The count of prefix tokens differs among C-RADIO's releases, and only some store `summary_idxs`."""
        prefix = stored.get("vision_model.radio_model.model.patch_generator.cls_token.token")
        config.vision_config.stored_prefix_tokens = prefix[0] if prefix else None
        config.vision_config.stored_summary_shape = stored.get("vision_model.radio_model.summary_idxs")


class LlamaNemotronVLModel(NemotronModel):
    """The embedder. Its Llama has no causal mask and no head."""

    config_class = NemotronEmbedVLConfig
    base_model_prefix = "language_model"
    decoder_name = "language_model"
    unused_names = ("vision_model.vision_model.head.",)
    renames = {"vision_model.": "vision_model.vision_model."}
    _no_split_modules = ["LlamaDecoderLayer", "SiglipEncoderLayer"]

    def __init__(self, config: NemotronConfig) -> None:
        super().__init__(config)
        for key, wanted in (("pooling", "avg"), ("select_layer", -1), ("bidirectional_attention", True)):
            if getattr(config, key, wanted) != wanted:
                raise unsupported(key, getattr(config, key), repr(wanted))
        _share_kernel(config)
        _assemble(self, SiglipTower(config.vision_config), LlamaModel(config.llm_config), config.llm_config.hidden_size)
        self.post_init()

    @classmethod
    def adapt_config(cls, config: NemotronConfig, folder: Path, stored: Shapes) -> None:
        config.vision_config.vision_use_head = any(name.startswith(cls.unused_names) for name in stored)
        kind = optional_json(folder / "processor_config.json").get("norm_type", "siglip")
        if kind not in ("siglip", "imagenet"):
            raise unsupported("norm_type", kind, "'siglip' and 'imagenet'")
        config.vision_config.pixel_statistics = SIGLIP if kind == "siglip" else IMAGENET

    def forward(
        self,
        input_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        media: MediaBatch | None = None,
        pixel_values: Tensor | None = None,
        tower_features: Tensor | None = None,
        layout: BatchLayout | None = None,
        output_hidden_states: bool | None = None,
        **_: object,
    ) -> BaseModelOutput:
        """`last_hidden_state` is `[rows, width]`: each row's mean token, at unit length, in float32."""
        if inputs_embeds is None and input_ids is not None and media is not None:
            inputs_embeds = self.embed(input_ids, media, pixel_values, tower_features)[0]
        if inputs_embeds is None or layout is None:
            raise ValueError("The embedder needs `media` and `layout`. Pass it the template's data_collator output.")
        cu_seqlens = CuSeqLens(layout.segments, causal=False)
        decoded = self.decode(
            inputs_embeds, None, cu_seqlens, position_ids=position_ids, output_hidden_states=output_hidden_states
        )
        parts = decoded.last_hidden_state.flatten(0, 1).split([segment.length for segment in layout.segments])
        pooled = torch.stack([parts[index].mean(0, dtype=torch.float32) for index in layout.last_segments])
        return BaseModelOutput(last_hidden_state=F.normalize(pooled, dim=-1), hidden_states=decoded.hidden_states)
