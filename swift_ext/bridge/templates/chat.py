"""The template of the generative families: it generates from what earlier turns have computed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import StoppingCriteria, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from swift_ext.bridge.serving import adapters
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.families.spec import media_key
from swift_ext.geometry.plan import MediaPlan
from swift_ext.modeling.inputs import MediaItem
from swift_ext.modeling.model import GenerativeModel
from swift_ext.runner import recurrent
from swift_ext.runner.collate import Loaded
from swift_ext.runner.prefix_cache import MediaSpan, PrefixCache, Tokens


@dataclass(frozen=True)
class Turn(StoppingCriteria):
    """What the engine tells `generate` about a batch of requests. It stops generation once nobody is waiting."""

    adapter: str | None
    abandoned: Callable[[], bool]

    def __call__(self, input_ids: Tensor, scores: Tensor | None, **_: object) -> Tensor:
        return input_ids.new_full((len(input_ids),), self.abandoned(), dtype=torch.bool)


class ChatTemplate(MediaTemplate):
    prefix_cache: PrefixCache | None = None
    """The engine sets it. None where nothing is reused."""

    def set_mode(self, mode: str) -> None:
        super().set_mode(mode)
        if self.is_training and self.prefix_cache is not None:
            self.prefix_cache.clear()

    def _load(self, plan: MediaPlan) -> Loaded:
        """New media is decoded here, where a bad file fails only its own request."""
        if self.prefix_cache is None or self.is_training:
            return super()._load(plan)
        key = media_key(plan)
        return Loaded(None if self.prefix_cache.knows(key) else self.preparer.pixels(plan), key)

    def generate(self, model: nn.Module, *arguments: object, turn: Turn | None = None, **keywords: Any) -> Any:
        if turn is None:
            return super().generate(model, *arguments, **self._with_pixels(model, keywords))
        keywords["stopping_criteria"] = StoppingCriteriaList([*keywords.get("stopping_criteria", ()), turn])
        streamer = keywords.get("streamer")
        if streamer is None:
            return self._answer(model, turn, keywords)
        # The stream ends only once the model is free again, since the engine then starts on the next request.
        keywords["streamer"] = SimpleNamespace(put=streamer.put, end=lambda: None)
        try:
            return self._answer(model, turn, keywords)
        except Exception as error:
            # This is a thread of its own, so the error must travel to the reader.
            streamer.put(error)
        finally:
            streamer.end()

    def _answer(self, model: nn.Module, turn: Turn, keywords: dict[str, Any]) -> GenerateDecoderOnlyOutput:
        base, prefix_cache = self.get_base_model(model), self.prefix_cache
        with adapters.exclusive(base):
            if prefix_cache is not None:
                prefix_cache.follow(base)
            try:
                with adapters.switched(model, turn.adapter):
                    if prefix_cache is not None and _can_resume(model, base, keywords):
                        return self._resume(model, prefix_cache, turn.adapter, keywords)
                    return super().generate(model, **self._with_pixels(model, keywords))
            except torch.OutOfMemoryError:
                if prefix_cache is not None:
                    prefix_cache.clear()
                raise

    def _resume(
        self, model: nn.Module, prefix_cache: PrefixCache, adapter: str | None, keywords: dict[str, Any]
    ) -> GenerateDecoderOnlyOutput:
        """transformers gets the whole prompt, for penalties and counts, and feeds only what the cache lacks."""
        spans = tuple(MediaSpan(item.span.start, item.span.end, item.key) for item in keywords["media"].items)
        prompt = Tokens(keywords["input_ids"][0].cpu().numpy(), spans)
        cache, base = prefix_cache.resume(adapter, prompt), self.get_base_model(model)
        stage, stops = (
            base.vision_stage,
            self._stops(prompt) if recurrent.is_recurrent(base.get_decoder().config) else [],
        )
        snapshots = {stop: state for stop, state in prefix_cache.snapshots(adapter, prompt).items() if stop in stops}
        outputs, start = prefix_cache.features(adapter), 0 if cache is None else cache.get_seq_length()
        keywords = self._with_pixels(model, keywords, lambda item: item.span.end <= start or outputs.has(item.key))
        store, stage.store = stage.store, outputs
        try:
            for stop in stops:
                if stop > start:
                    cache = recurrent.prefill(base, keywords, cache, stop)
                    snapshots[stop] = recurrent.snapshot(cache)
            if cache is not None:
                keywords = {**keywords, "past_key_values": cache}
            output = super().generate(model, **keywords)
        finally:
            stage.store = store
        if output.past_key_values is not None:
            prefix_cache.keep(adapter, prompt, output.sequences[0], output.past_key_values, snapshots)
        return output

    def _stops(self, prompt: Tokens) -> list[int]:
        """Where later prompts are likely to part from this one, for a model that can resume only at chosen places.

        Another question follows the last image or clip. The next turn holds this reply without its reasoning block.
        """
        opening = max(1, len(self._tokenize(self.template_meta.non_thinking_prefix)))
        stops = {len(prompt.first(max(0, len(prompt) - opening))), *(span.end for span in prompt.spans[-1:])}
        return sorted(stop for stop in stops if 0 < stop < len(prompt))

    def _with_pixels(
        self, model: nn.Module, keywords: dict[str, Any], cached: Callable[[MediaItem], bool] = lambda _: False
    ) -> dict[str, Any]:
        """Decode the media that `_load` left out as known, unless a cache still has it for this request."""
        media, items, parts = keywords.get("media"), [], []
        if media is None or all(item.payload != "nothing" or cached(item) for item in media.items):
            return keywords
        encoder = self.get_base_model(model).vision_encoder()
        sizes = [encoder.pixel_count(item.span.media.grids) for item in media.items if item.payload == "pixels"]
        decoded = iter(keywords["pixel_values"].cpu().split(sizes) if sizes else ())
        for item in media.items:
            if item.payload == "pixels":
                parts.append(next(decoded))
            elif not cached(item):
                parts.append(self.preparer.pixels(item.span.media))
                item = replace(item, payload="pixels")
            items.append(item)
        pixels = torch.cat(parts).to(keywords["input_ids"].device)
        return {**keywords, "media": replace(media, items=tuple(items)), "pixel_values": pixels}


def _can_resume(model: nn.Module, base: GenerativeModel, keywords: dict[str, Any]) -> bool:
    """Whether this is one plain sequence, in which no token's keys and values depend on what follows it."""
    config = keywords["generation_config"]
    one_sequence = len(keywords["input_ids"]) == (config.num_beams or 1) == (config.num_return_sequences or 1) == 1
    plain_cache = config.use_cache is not False and not config.cache_implementation and not config.prefill_chunk_size
    rope = base.get_decoder().rotary_emb.rope_type
    tuner = getattr(model, "active_peft_config", None)
    return (
        one_sequence
        and plain_cache
        and all(item.key for item in keywords["media"].items)
        and rope not in ("dynamic", "longrope")
        and not getattr(tuner, "is_prompt_learning", False)
        and not getattr(tuner, "alora_invocation_tokens", None)
    )
