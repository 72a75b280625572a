"""Answers a dataset's rows in batches, computing nothing twice.

A tower runs once for each image, for all adapters that leave it alone. Rows about one image are prefilled once as far
as their tokens agree, and that cache is copied for each row. The rest is the engine's own generation.
"""

from __future__ import annotations

import base64
import copy
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from swift.infer_engine import RequestConfig
from swift.template import StdTemplateInputs, TemplateInputs
from swift.utils import to_device
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from swift_ext.bridge.serving.adapters import switched
from swift_ext.bridge.serving.checkpoints import CheckpointSettings, SharedModel
from swift_ext.bridge.templates.encoded import row_plan
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.bridge.templates.sequences import PlannedInputs
from swift_ext.data.records import Record
from swift_ext.errors import RowError
from swift_ext.families.spec import media_key
from swift_ext.geometry.plan import MediaPlan, RowPlan
from swift_ext.runner.collate import Loaded, LoadedRow, collate

Batch = dict[str, Any]
"""The model's keyword arguments."""


@dataclass(frozen=True, eq=False)
class Prompt:
    """What a model is asked, planned from headers alone."""

    plan: RowPlan
    inputs: StdTemplateInputs
    blank: bool = False
    """Whether its images and frames are replaced by black ones of the same size."""

    @classmethod
    def of(cls, template: MediaTemplate, row: Record, *, passage: bool = False) -> Prompt:
        """The row without its last reply. Raises a `RowError` if it cannot be asked."""
        asked = {
            name: value for name, value in row.items() if not name.startswith(("rejected_", "positive_", "negative_"))
        }
        with template.naming(row):
            if template.family.task == "causal_lm" and asked["messages"][-1]["role"] == "assistant":
                asked["messages"] = asked["messages"][:-1]
            given = TemplateInputs.from_dict(asked) if passage else asked
            if passage:
                PlannedInputs.of(given.chosen).side = "passage"  # type: ignore[union-attr]
            encoded = template.plan(given, return_template_inputs=True)
            prompt = cls(RowPlan(row_plan(encoded).ids, spans=row_plan(encoded).spans), encoded["template_inputs"])
            # Hashing reads the files, so an unreadable one fails its row here.
            assert prompt.key
        return prompt

    def blanked(self) -> Prompt:
        return replace(self, blank=True)

    @cached_property
    def media_keys(self) -> tuple[str, ...]:
        """For each span, a hash of what the tower sees."""
        plans = (span.media for span in self.plan.spans)
        return tuple(media_key(plan, lambda _: "blank") if self.blank else media_key(plan) for plan in plans)

    @cached_property
    def key(self) -> str:
        """Equal only where the model's whole input is."""
        return hashlib.sha256(repr((self.plan.ids, self.media_keys)).encode()).hexdigest()

    @property
    def opening(self) -> tuple[tuple[str, ...], tuple[int, ...]]:
        """Its media, and its tokens up to the end of the last. Prompts with the same opening share a prefill."""
        return self.media_keys, tuple(self.plan.ids[: self.plan.spans[-1].end if self.plan.spans else None])


@dataclass(frozen=True)
class Output:
    """A reply, or an embedding as base64."""

    text: str
    cut: bool = False
    """Whether the limit on new tokens ended it."""

    @property
    def vector(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.text), np.float32)


def in_batches(prompts: Iterable[Prompt], size: int) -> list[list[Prompt]]:
    """Prompts about the same media lie together, and beside others of their length, so that little is padding."""
    about: defaultdict[tuple[str, ...], list[Prompt]] = defaultdict(list)
    for prompt in sorted(prompts, key=lambda each: -len(each.plan)):
        about[prompt.media_keys].append(prompt)
    batches: list[list[Prompt]] = []
    for group in about.values():
        for start in range(0, len(group), size):
            part = group[start : start + size]
            if batches and len(batches[-1]) + len(part) <= size:
                batches[-1] += part
            else:
                batches.append(part)
    return batches


class Answerer:
    """Runs the members of `shared` on one batch after another. Only the latest batch's media is kept."""

    def __init__(self, shared: SharedModel, request: RequestConfig | None) -> None:
        self.shared, self.template, self.request = shared, shared.template, request
        self.engine = shared.engine
        self.base = self.template.get_base_model(self.engine.model)
        self._pixels: dict[str, Tensor | RowError] = {}
        self._features: dict[tuple[str | None, str], Tensor] = {}
        """By the adapter that changes the tower, if one does, and the media's key."""

    def decode(self, prompts: Sequence[Prompt]) -> None:
        """Start on a batch: read its media, and forget all other."""
        wanted = {
            key: (span.media, prompt.blank)
            for prompt in prompts
            for key, span in zip(prompt.media_keys, prompt.plan.spans, strict=True)
        }
        self._features = {name: features for name, features in self._features.items() if name[1] in wanted}
        self._pixels = {key: pixels for key, pixels in self._pixels.items() if key in wanted}
        new = [key for key in wanted if key not in self._pixels]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self._pixels.update(zip(new, pool.map(lambda key: self._read(*wanted[key]), new), strict=True))

    def _read(self, plan: MediaPlan, blank: bool) -> Tensor | RowError:
        if blank:
            encoder = self.base.vision_encoder()
            smallest = encoder.blank(self.template.preparer.dummy())
            return smallest.new_zeros(encoder.pixel_count(plan.grids), *smallest.shape[1:])
        try:
            return self.template.preparer.pixels(plan)
        except RowError as error:
            return error

    @torch.inference_mode()
    def answer(self, member: CheckpointSettings, prompts: Sequence[Prompt]) -> dict[Prompt, Output | RowError]:
        """What `member` gives for some prompts of the batch. Each fails alone."""
        results: dict[Prompt, Output | RowError] = {
            prompt: fault
            for prompt in prompts
            for key in prompt.media_keys
            if isinstance(fault := self._pixels[key], RowError)
        }
        if sound := [prompt for prompt in prompts if prompt not in results]:
            adapter = self.shared.adapter_name(member)
            with switched(self.engine.model, adapter):
                results.update(self._halving(sound, adapter))
        return results

    def _halving(self, prompts: Sequence[Prompt], adapter: str | None) -> dict[Prompt, Output | RowError]:
        """A batch that is too large for the memory, or holds a row too long for the model, is tried in halves."""
        try:
            rows = self._with_features(prompts, adapter)
            return dict(self._embed(rows) if self.request is None else self._generate(rows))
        except (torch.OutOfMemoryError, ValueError) as error:
            if len(prompts) == 1:
                detail = f"The model fails on the row ({type(error).__name__}: {str(error)[:300]})."
                return {prompts[0]: RowError("not_answered", detail, "Lower the media limits, or shorten the row.")}
        middle = len(prompts) // 2
        return {**self._halving(prompts[:middle], adapter), **self._halving(prompts[middle:], adapter)}

    def _with_features(self, prompts: Sequence[Prompt], adapter: str | None) -> dict[Prompt, LoadedRow]:
        encoder = self.base.vision_encoder()
        tower = adapter if any(adapter in name.split(".") for name, _ in encoder.tower_tensors()) else None
        unseen = {
            key: span.media
            for prompt in prompts
            for key, span in zip(prompt.media_keys, prompt.plan.spans, strict=True)
            if (tower, key) not in self._features
        }
        if unseen:
            pixels = torch.cat([each for key in unseen if isinstance(each := self._pixels[key], Tensor)])
            grids = [grid for plan in unseen.values() for grid in plan.grids]
            calls = encoder.calls(pixels.to(next(encoder.tower.parameters()).device), grids, buckets=())
            output = torch.cat([encoder.run_tower(*call.arguments)[: call.patches] for call in calls])
            parts = output.split([plan.patches for plan in unseen.values()])
            self._features.update({(tower, key): part for key, part in zip(unseen, parts, strict=True)})
        return {
            prompt: LoadedRow(prompt.plan, [Loaded(self._features[tower, key]) for key in prompt.media_keys])
            for prompt in prompts
        }

    def _collate(self, rows: Iterable[LoadedRow]) -> Batch:
        batch = collate(list(rows), self.template.preparer, self.template.tokenizer.pad_token_id, pad_left=True)
        moved = to_device(batch, self.engine.model.device)
        return dict(self.template.pre_forward_hook(self.engine.model, None, moved)[1])

    def _embed(self, rows: dict[Prompt, LoadedRow]) -> Iterable[tuple[Prompt, Output]]:
        vectors = self.engine.model(**self._collate(rows.values()))["last_hidden_state"].float().cpu().numpy()
        return zip(rows, (Output(base64.b64encode(vector.tobytes()).decode()) for vector in vectors), strict=True)

    def _generate(self, rows: dict[Prompt, LoadedRow]) -> Iterable[tuple[Prompt, Output]]:
        groups: defaultdict[object, list[Prompt]] = defaultdict(list)
        for prompt in rows:
            groups[prompt.opening].append(prompt)
        if len(groups) == len(rows) or not self._can_share():
            return self._continue(list(rows), self._collate(rows.values()))
        starts = [_common_start(group) for group in groups.values()]
        leaders = [rows[group[0]] for group in groups.values()]
        first = self._collate(
            LoadedRow(replace(row.plan, ids=row.plan.ids[:start]), row.loaded)
            for row, start in zip(leaders, starts, strict=True)
        )
        cache = self.engine.model(**first, use_cache=True, logits_to_keep=1).past_key_values
        # Attention ignores padding between a prefix and the rest. A recurrent state or a sliding window would not.
        can_pad = all(type(layer) is DynamicLayer for layer in cache.layers)
        together: defaultdict[int, dict[Prompt, int]] = defaultdict(dict)
        for index, group in enumerate(groups.values()):
            for prompt in group:
                together[0 if can_pad else len(prompt.plan) - starts[index]][prompt] = index
        return [
            result
            for places in together.values()
            for result in self._continue(
                list(places), self._after(first, cache if can_pad else copy.deepcopy(cache), places, starts)
            )
        ]

    def _can_share(self) -> bool:
        """Whether a prefix's keys and values are the same whatever follows, and generation can start from them."""
        config = self.engine.generation_config
        return (
            self.shared.members[0].can_switch
            and self.shared.args.num_beams == 1
            and config.use_cache is not False
            and not (config.cache_implementation or config.prefill_chunk_size)
            and self.base.get_decoder().rotary_emb.rope_type not in ("dynamic", "longrope")
        )

    def _after(self, first: Batch, cache: Cache, places: dict[Prompt, int], starts: Sequence[int]) -> Batch:
        """Each prompt as its row of the prefilled batch `first`, then padding, then the rest of its tokens."""
        index = torch.tensor(list(places.values()), device=first["input_ids"].device)
        cache.reorder_cache(index)
        width = max(len(prompt.plan) - starts[place] for prompt, place in places.items())

        def joined(name: str, values: Iterable[Sequence[int] | np.ndarray], padding: int) -> Tensor:
            """`values` are `[..., length]` for each prompt, and the result is `[..., prompts, columns]`."""
            rests = [
                torch.as_tensor(each)[..., starts[place] :] for each, place in zip(values, places.values(), strict=True)
            ]
            padded = [torch.nn.functional.pad(rest, (width - rest.shape[-1], 0), value=padding) for rest in rests]
            before = first[name].index_select(-2, index)
            return torch.cat([before, torch.stack(padded, -2).to(before).view(*before.shape[:-1], width)], -1)

        plans = [prompt.plan for prompt in places]
        return {
            "input_ids": joined("input_ids", (plan.ids for plan in plans), self.template.tokenizer.pad_token_id),
            "attention_mask": joined("attention_mask", ([1] * len(plan) for plan in plans), 0),
            "position_ids": joined("position_ids", map(self.template.preparer.positions, plans), 0),
            "past_key_values": cache,
        }

    def _continue(self, prompts: Sequence[Prompt], batch: Batch) -> Iterable[tuple[Prompt, Output]]:
        """Generate as the engine does once it has a batch."""
        engine, request = self.engine, copy.copy(self.request)
        engine.set_default_max_tokens(request, batch)
        config = engine._prepare_generation_config(request)
        engine._add_stop_words(config, request)
        inputs = [prompt.inputs for prompt in prompts]
        responses = engine._infer_full(
            batch, generation_config=config, adapter_request=None, request_config=request, template_inputs=inputs
        )
        choices = (response.choices[0] for response in responses)
        outputs = [Output(choice.message.content, choice.finish_reason == "length") for choice in choices]
        return zip(prompts, outputs, strict=True)


def _common_start(group: Sequence[Prompt]) -> int:
    """How many tokens all begin with. Each keeps one to predict its reply from."""
    return len(os.path.commonprefix([prompt.plan.ids[:-1] for prompt in group]))
