"""Joins a loaded transformers model to the runner. Its own `forward` gives the hidden states, and we apply the head."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

from swift_ext.errors import SetupError
from swift_ext.geometry.plan import IGNORE
from swift_ext.modeling.any_model.features import decoder_input, placed
from swift_ext.modeling.any_model.packs import Pack, prepare_decoder
from swift_ext.modeling.any_model.parts import PartNames
from swift_ext.modeling.any_model.verdict import Verdict
from swift_ext.modeling.devices import avoid_cudnn_attention
from swift_ext.modeling.inputs import BatchLayout, MediaBatch, ProcessedRow
from swift_ext.modeling.loss import HeadRule, Scoring, token_scores
from swift_ext.modeling.model import GenerativeModel
from swift_ext.modeling.precision import Float32Frequencies
from swift_ext.modeling.scan import route_scans
from swift_ext.modeling.transformers_models import TransformersModel, mix_in
from swift_ext.modeling.vision.stage import VisionStage
from swift_ext.swapping import swapped

RAMP = (2.0**-10, -50.0, -3.0, 1.0, 20.0, 2.0**20)
"""Put in place of the head's output, these show what the model does to it. The first gives a scale, the last a cap."""


class AnyModel(TransformersModel):
    """What `adopt` adds to a model. A call without our collator's `media` is transformers' own."""

    runs_own_forward = True
    verdict: Verdict
    _head_rule: HeadRule | None = None
    _prompts: Sequence[ProcessedRow] = ()
    """Of the call of `generate` that is running."""

    @property
    def batches_prompts(self) -> bool:
        return self.verdict.packs

    @property
    def shares_prefixes(self) -> bool:
        return self.verdict.shares

    def get_input_embeddings(self) -> nn.Module:
        return self.get_decoder().get_input_embeddings()

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        media: MediaBatch | None = None,
        layout: BatchLayout | None = None,
        targets: dict[str, Tensor] | None = None,
        scoring: Scoring | None = None,
        **others: Any,
    ) -> ModelOutput:
        """Full logits, and with `labels` their mean loss. With `scoring`, the scores of `targets` instead."""
        if media is None or input_ids is None:
            given = {"attention_mask": attention_mask, "position_ids": position_ids, "inputs_embeds": inputs_embeds}
            given.update(input_ids=input_ids, labels=labels)
            others.update({name: value for name, value in given.items() if value is not None})
            return self._own_forward(**others, logits_to_keep=logits_to_keep)
        if media.rows != len(input_ids) or not media.processed:
            raise ValueError("The batch does not hold what its rows were processed to. Pass the collator's output on.")

        own = self._hidden_states(media)
        slots = torch.cat([row.start + torch.arange(len(row.ids) - row.shared) for row in media.processed])
        hidden = own.new_zeros(input_ids.numel(), own.shape[-1]).index_copy(0, slots.to(own.device), own)
        head, rule = self.get_output_embeddings(), cast(HeadRule, self._head_rule)
        if scoring is not None and targets is not None:
            hidden = hidden.index_select(0, targets["index"].to(hidden.device))
            return token_scores(head, hidden, targets["ids"], replace(scoring, rule=rule))

        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits, loss = rule.apply(head(hidden.unflatten(0, input_ids.shape)[:, kept])), None
        if labels is not None:
            following = F.pad(labels[:, 1:], (0, 1), value=IGNORE).to(logits.device)
            loss = F.cross_entropy(logits.flatten(0, 1).float(), following.flatten(), ignore_index=IGNORE)
        return CausalLMOutputWithPast(loss, logits)

    def _own_forward(self, **inputs: Any) -> ModelOutput:
        if self.verdict.encodes_clips_first and inputs.get("pixel_values_videos") is not None:
            given = {name: value for name, value in inputs.items() if value is not None}
            encoded = self._prepare_multimodal_encoder_kwargs_for_generation(given)["mm_encoder_outputs"]
            inputs = {name: value for name, value in inputs.items() if not name.startswith("pixel_values")}
            inputs["mm_encoder_outputs"] = encoded
        return super(GenerativeModel, self).forward(**inputs)

    def _hidden_states(self, media: MediaBatch) -> Tensor:
        """`[tokens, hidden]` for the rows' own tokens. Padding is never computed."""
        rows = list(media.processed)
        tokens = sum(len(row.ids) - row.shared for row in rows)
        if not self.verdict.shares and any(row.shared for row in rows):
            raise SetupError(f"This batch shares a prefix. {self.verdict}")
        if media.processed_dummy is not None and self._needs_dummy():
            rows.append(media.processed_dummy)
        rows = self.with_features(rows)
        if self.verdict.packs and len(rows) > 1:
            return self._packed(rows)[:tokens]
        # ZeRO reduces gradients in the order in which they are complete, and the first call decides that order.
        order = sorted(range(len(rows)), key=lambda place: not rows[place].media)
        states = {place: self._alone(rows[place]) for place in order}
        return torch.cat([states[place] for place in range(len(rows))])[:tokens]

    def with_features(self, rows: Sequence[ProcessedRow]) -> list[ProcessedRow]:
        """The rows with features in place of all their pixels, if the feature cache is in use or media go apart."""
        store, needs_features = self.vision_stage.store, self.verdict.images_apart
        for row in rows:
            kinds = {item.span.media.kind for item in row.items}
            if "video" in kinds and (fault := self.verdict.refusal_of_video(with_images="image" in kinds)):
                raise SetupError(f"auto_ext cannot give this model the batch's video: {fault}.")
            needs_features |= "video" in kinds and self.verdict.clips_apart
            needs_features |= any(item.features is not None for item in row.items)
        if store is None and not needs_features:
            return list(rows)
        encoded = [self._encoded(row) for row in rows]
        if store is not None:
            for row, done in zip(rows, encoded, strict=True):
                new = [after for before, after in zip(row.items, done.items, strict=True) if before.features is None]
                store.put({item.key: cast(Tensor, item.features) for item in new if item.key})
        return encoded

    def _encoded(self, row: ProcessedRow) -> ProcessedRow:
        """The row once its own media have been through the model, up to the decoder."""
        items = list(row.items)
        if raw := [place for place, item in enumerate(items) if item.features is None]:
            inputs = {name: each[None] for name, each in row.media_tokens.items()}
            ids = inputs["input_ids"]
            # The decoder does not run, so any positions will do.
            inputs.update(row.media, attention_mask=torch.ones_like(ids), position_ids=torch.zeros_like(ids))
            inputs = self._on_device(inputs)
            embeds = decoder_input(self.get_decoder(), functools.partial(self._own_forward, **inputs, use_cache=False))
            features = embeds[self._is_pad(ids).to(embeds.device)]
            spans = [items[place].span for place in raw]
            counts = [int(self._is_pad(row.ids[span.start : span.end]).sum()) for span in spans]
            for place, own in zip(raw, features.split(counts), strict=True):
                items[place] = replace(items[place], features=own)
        return replace(row, items=tuple(items), media=row.geometry)

    def _is_pad(self, ids: Tensor) -> Tensor:
        """Which tokens take a feature. A processor may count their markers as an image's too, but no model does."""
        pads = [getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video")]
        return torch.isin(ids, ids.new_tensor([pad for pad in pads if pad is not None]))

    def _placing(self, rows: Sequence[ProcessedRow], ids: Tensor) -> AbstractContextManager[object]:
        """Within the block, the decoder gets the rows' features, if they have any, for the pad tokens of `ids`."""
        features = [item.features.to(self.device) for row in rows for item in row.items if item.features is not None]
        return placed(self.get_decoder(), self._is_pad(ids), torch.cat(features)) if features else nullcontext()

    def _needs_dummy(self) -> bool:
        """Whether a batch without images must still call every module, as other ranks' batches do."""
        if not torch.is_grad_enabled():
            return is_deepspeed_zero3_enabled()
        if dist.is_initialized() and dist.get_world_size() > 1:
            return True
        return any(each.requires_grad for part in (self.tower, *self.projectors) for each in part.parameters())

    def _alone(self, row: ProcessedRow) -> Tensor:
        with self._placing([row], row.ids[None]):
            return self._before_head(self._side_by_side([row]))

    def _packed(self, rows: Sequence[ProcessedRow]) -> Tensor:
        inputs = _joined([row.media for row in rows])
        for name in rows[0].by_token:
            inputs[name] = torch.cat([row.by_token[name][row.shared :] for row in rows])[None]
        positions = [self._positions(row)[..., row.shared :] for row in rows]
        # A row of text may have one axis where the others have several.
        axes = max((each.shape[:-1] for each in positions), key=len)
        inputs["position_ids"] = torch.cat([each.expand(*axes, -1) for each in positions], -1)
        # Without a mask, transformers would look for packed rows in the positions.
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        configs = [self.config.get_text_config()]
        configs += [module.config for module in self.get_decoder().modules() if "config" in vars(module)]
        distinct = list({id(config): config for config in configs}.values())
        pack = Pack([len(row.ids) for row in rows], [row.shared for row in rows], distinct)
        with pack.in_force(), self._placing(rows, inputs["input_ids"]):
            return self._before_head(inputs)

    def _positions(self, row: ProcessedRow) -> Tensor:
        """`[1, length]` or `[axes, 1, length]`, as the model would number the row alone."""
        inputs = {**row.geometry, **{name: each[None] for name, each in row.by_token.items()}}
        ids = inputs.pop("input_ids")
        self._forget_positions()
        return self._prepare_position_ids_for_generation(ids, {**inputs, "attention_mask": torch.ones_like(ids)})

    def _forget_positions(self) -> None:
        """A model with several axes keeps an offset from its last call."""
        if hasattr(self.base_model, "rope_deltas"):
            self.base_model.rope_deltas = None

    def _side_by_side(self, rows: Sequence[ProcessedRow]) -> dict[str, Any]:
        """The rows as the processor would batch them, padded on the left."""
        width, padded = max(len(row.ids) for row in rows), []
        for row in rows:
            by_token = {**row.by_token, "attention_mask": torch.ones_like(row.ids)}
            gap = width - len(row.ids)
            padded.append(
                {name: F.pad(each.movedim(0, -1), (gap, 0)).movedim(-1, 0)[None] for name, each in by_token.items()}
            )
        return {**_joined([row.media for row in rows]), **_joined(padded)}

    def _on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        moved = dict(inputs)
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                moved[name] = value.to(self.device, self.dtype if value.is_floating_point() else None)
        return moved

    def _before_head(self, inputs: Mapping[str, Any]) -> Tensor:
        """`[length, hidden]`: what the model hands its head for one sequence. The head itself gets a single token."""
        taken = []

        def take(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
            taken.append(arguments[0][0])
            return (arguments[0][:, :1].detach(),)

        head = self.get_output_embeddings()
        self._forget_positions()
        with ExitStack() as stack:
            stack.enter_context(head.register_forward_pre_hook(take))
            if self._head_rule is None:
                stack.enter_context(head.register_forward_hook(lambda _, __, output: _ramp_like(output)))
            logits = self._own_forward(**self._on_device(inputs), use_cache=False).logits
        if self._head_rule is None:
            self._head_rule = _rule_from(logits, type(self).__name__)
        return taken[0]

    def generate(self, *arguments: Any, media: MediaBatch | None = None, **keywords: Any) -> Any:
        """transformers' `generate`, which also takes a batch from our collator."""
        if media is None:
            return GenerationMixin.generate(self, *arguments, **keywords)
        ids = keywords["input_ids"]
        for name in ("position_ids", "layout"):
            keywords.pop(name, None)
        with torch.no_grad():
            rows = self.with_features(media.processed)
        keywords.update(self._on_device(self._side_by_side(rows)), input_ids=ids)
        config = keywords.get("generation_config")
        if config is not None and config.do_sample:
            # The model could not be trained on a reply in which a pad token stands for no image.
            config.suppress_tokens = [*(config.suppress_tokens or ()), *media.pad_ids]
        self._forget_positions()
        with swapped(self, "_prompts", rows), self._placing(rows, ids):
            return GenerationMixin.generate(self, *arguments, **keywords)

    def _expand_inputs_for_generation(self, *arguments: Any, **keywords: Any) -> Any:
        """Beams and samples repeat each prompt's images whole. transformers would repeat each tile or patch."""
        input_ids, repeated = super(GenerativeModel, self)._expand_inputs_for_generation(*arguments, **keywords)
        if self._prompts and (copies := len(input_ids) // len(self._prompts)) > 1:
            images = self._on_device(_joined([row.media for row in self._prompts for _ in range(copies)]))
            repeated.update({name: value for name, value in images.items() if name in repeated})
        return input_ids, repeated


def adopt(model: PreTrainedModel, verdict: Verdict) -> AnyModel:
    """Make a model that transformers has built an `AnyModel`. Its class keeps its name, which checkpoints record."""
    original: type = type(model)
    model.__class__ = _adopting(original, PartNames.of(model))
    adopted = cast(AnyModel, model)
    adopted.verdict, adopted.vision_stage = verdict, VisionStage()
    adopted.set_output_embeddings(adopted.get_output_embeddings())
    prepare_decoder(adopted.get_decoder())
    route_scans(adopted)
    for module in adopted.modules():
        if any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False)):
            mix_in(module, Float32Frequencies)
    avoid_cudnn_attention()
    return adopted


@functools.cache
def _adopting(original: type, names: PartNames) -> type:
    fields = {
        "__module__": original.__module__,
        "tower_name": names.tower,
        "projector_names": names.projectors,
        "decoder_name": names.decoder,
        "head_name": names.head,
        "unused_names": names.unused,
    }
    return type(original.__name__, (AnyModel, original), fields)


def _joined(batches: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Several outputs of the processor as one. Like it, this fills tensors of unequal sizes with zeros."""
    joined: dict[str, Any] = {}
    for name in dict.fromkeys(name for batch in batches for name in batch):
        parts = [batch[name] for batch in batches if name in batch]
        if not isinstance(parts[0], Tensor):
            joined[name] = [each for part in parts for each in part]
            continue
        largest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
        whole, done = parts[0].new_zeros(sum(map(len, parts)), *largest), 0
        for part in parts:
            whole[(slice(done, done + len(part)), *map(slice, part.shape[1:]))] = part
            done += len(part)
        joined[name] = whole
    return joined


def _ramp_like(logits: Tensor) -> Tensor:
    ramp = torch.tensor(RAMP, device=logits.device)
    return ramp[torch.arange(logits.shape[-1], device=logits.device) % len(RAMP)].expand(logits.shape).clone()


def _rule_from(logits: Tensor, model_name: str) -> HeadRule:
    """The rule that has turned the ramp into `logits`."""
    smallest, *_, largest = logits.flatten()[: len(RAMP)].tolist()
    scale = smallest / RAMP[0]
    rule = HeadRule(scale, largest if largest < scale * RAMP[-1] / 2 else None)
    if not torch.allclose(rule.apply(_ramp_like(logits)), logits.float(), rtol=1e-4):
        raise SetupError(
            f"{model_name} changes its logits by more than a scale and a cap, which auto_ext cannot follow. "
            "Use one of ms-swift's own model types, if it has one for this model."
        )
    return rule
