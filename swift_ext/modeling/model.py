"""The forward pass that every family shares: embed the text, encode the media into it, decode, and take the loss.

These classes add to a model and build none. `own_models` and `transformers_models` join them to the two kinds of model.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from swift_ext.geometry.plan import IGNORE
from swift_ext.modeling.attention import CuSeqLens
from swift_ext.modeling.devices import avoid_cudnn_attention
from swift_ext.modeling.experts import recording_routers, router_loss
from swift_ext.modeling.inputs import BatchLayout, MediaBatch
from swift_ext.modeling.loss import ChunkedHead, Scoring, TokenScores, token_scores
from swift_ext.modeling.vision.encoder import VisionEncoder
from swift_ext.modeling.vision.stage import VisionStage


class VisionLanguageModel(PreTrainedModel):
    """A tower, its projectors and a transformers decoder, each found by its module name."""

    tower_name: ClassVar[str]
    projector_names: ClassVar[tuple[str, ...]]
    decoder_name: ClassVar[str]
    encoder_class: ClassVar[type[VisionEncoder]]
    unused_names: ClassVar[tuple[str, ...]] = ()
    """Modules that the publisher stores and never runs. They are kept, and stay frozen."""
    runs_own_forward: ClassVar[bool] = False
    """Whether transformers' `forward` takes the pixels. Such a model has no encoder, caches or speed-ups of ours."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.vision_stage = VisionStage()
        avoid_cudnn_attention()

    @property
    def tower(self) -> nn.Module:
        return self.get_submodule(self.tower_name)

    @property
    def projectors(self) -> list[nn.Module]:
        return [self.get_submodule(name) for name in self.projector_names]

    def vision_encoder(self) -> VisionEncoder:
        """An encoder over the vision modules as they are now. A tuner may have replaced some since loading."""
        return self.encoder_class(self.tower, self.projectors)

    def get_decoder(self) -> PreTrainedModel:
        return self.get_submodule(self.decoder_name)

    def get_input_embeddings(self) -> nn.Module:
        return self.get_decoder().embed_tokens

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.get_decoder().embed_tokens = value

    def freeze_unused(self) -> None:
        """Freeze `unused_names`. They get no gradient, and DDP waits for one from all that ask for it."""
        for name, parameter in self.named_parameters():
            if name.startswith(self.unused_names):
                parameter.requires_grad_(False)

    def embed(
        self,
        input_ids: Tensor,
        media: MediaBatch,
        pixel_values: Tensor | None = None,
        tower_features: Tensor | None = None,
        *,
        start: int = 0,
        all_ranks_calling: bool = False,
    ) -> tuple[Tensor, dict[str, object]]:
        """The input embeddings with the media's features in them, and the decoder's other inputs from the media."""
        parts = self.vision_encoder(), self.get_input_embeddings()
        return self.vision_stage.embed(
            *parts, input_ids, media, pixel_values, tower_features, start=start, all_ranks_calling=all_ranks_calling
        )

    def decode(
        self, embeds: Tensor, attention_mask: Tensor | None, cu_seqlens: CuSeqLens | None, **keywords: Any
    ) -> BaseModelOutputWithPast:
        if cu_seqlens is not None:
            # transformers passes a 4-D mask on as it is, so an empty one keeps it from building a dense one.
            attention_mask = embeds.new_empty(0, 0, 0, 0)
            keywords.update(cu_seqlens=cu_seqlens, use_cache=False)
        elif attention_mask is None:
            # Without a mask it would look for packed rows in the positions, which repeat within an image.
            past = keywords.get("past_key_values")
            length = embeds.shape[1] + (0 if past is None else past.get_seq_length())
            attention_mask = embeds.new_ones(len(embeds), length, dtype=torch.long)
        return self.get_decoder()(inputs_embeds=embeds, attention_mask=attention_mask, **keywords)


class GenerativeModel(VisionLanguageModel, GenerationMixin):
    """A model with a language-model head."""

    head_name: ClassVar[str]

    @property
    def batches_prompts(self) -> bool:
        """Whether a prompt gets the same reply in a batch as alone."""
        return True

    @property
    def shares_prefixes(self) -> bool:
        """Whether a row gets the same scores in a prefix tree as alone."""
        return self.get_decoder().rotary_emb.rope_type not in ("dynamic", "longrope")

    def get_output_embeddings(self) -> nn.Module:
        return self.get_submodule(self.head_name)

    def set_output_embeddings(self, head: nn.Module) -> None:
        if type(head) is nn.Linear:
            head.__class__ = ChunkedHead
        self.set_submodule(self.head_name, head)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        media: MediaBatch | None = None,
        pixel_values: Tensor | None = None,
        tower_features: Tensor | None = None,
        layout: BatchLayout | None = None,
        targets: dict[str, Tensor] | None = None,
        scoring: Scoring | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        output_router_logits: bool | None = None,
        decoder_inputs: dict[str, object] | None = None,
        **others: object,
    ) -> CausalLMOutputWithPast | TokenScores:
        """Full logits, and with `labels` their mean loss. With `scoring`, the scores of `targets` instead.

        `media`, `layout` and `targets` are the collator's. `decoder_inputs` comes from `embed`, with `inputs_embeds`.
        """
        if media is None and (pixel_values is not None or others.get("pixel_values_videos") is not None):
            raise ValueError(
                f"{type(self).__name__} got pixels without `media`, which says where their features go. "
                "Pass it the whole output of the template's data_collator."
            )
        if inputs_embeds is None:
            start = 0 if past_key_values is None else past_key_values.get_seq_length()
            if media is not None and input_ids is not None and (not start or media.reaches(start)):
                inputs_embeds, decoder_inputs = self.embed(input_ids, media, pixel_values, tower_features, start=start)
            else:
                inputs_embeds = self.get_input_embeddings()(input_ids)
        with recording_routers(self.get_decoder()) if output_router_logits else nullcontext() as router_logits:
            decoded = self.decode(
                inputs_embeds,
                attention_mask,
                CuSeqLens(layout.segments, causal=True) if layout and layout.packed else None,
                position_ids=position_ids,
                past_key_values=past_key_values,
                use_cache=False if scoring else use_cache,
                output_hidden_states=output_hidden_states,
                output_attentions=output_attentions,
                **(decoder_inputs or {}),
            )
        hidden, head = decoded.last_hidden_state, self.get_output_embeddings()
        if scoring is not None and targets is not None:
            hidden = hidden.flatten(0, 1).index_select(0, targets["index"].to(hidden.device))
            scores = token_scores(head, hidden, targets["ids"], scoring)
            if router_logits and layout:
                scores.router_loss = router_loss(router_logits, layout, self.get_decoder().config)
            return scores

        logits = head(hidden[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep])
        loss = None
        if labels is not None:
            following = F.pad(labels[:, 1:], (0, 1), value=IGNORE).to(logits.device)
            loss = F.cross_entropy(logits.flatten(0, 1).float(), following.flatten(), ignore_index=IGNORE)
        return CausalLMOutputWithPast(loss, logits, decoded.past_key_values, decoded.hidden_states, decoded.attentions)

    def _expand_inputs_for_generation(self, *arguments: object, **keywords: object) -> tuple[Tensor, dict[str, object]]:
        """Beams and samples repeat the rows. The stage repeats their features, so the tower still runs once."""
        names = ("pixel_values", "tower_features") if "media" in keywords else ()
        once = {name: keywords.pop(name) for name in names if name in keywords}
        input_ids, repeated = super()._expand_inputs_for_generation(*arguments, **keywords)
        return input_ids, {**repeated, **once}
