"""Generates replies to planned prompts, computing no start twice. Inference, scoring, validation and GRPO all call it.

Prompts of a batch that begin alike are prefilled once. A prompt on its own goes on from what earlier turns computed.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    Cache,
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)
from transformers.cache_utils import DynamicLayer
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from swift_ext.errors import SetupError
from swift_ext.forms import ReplyForm
from swift_ext.runner import recurrent
from swift_ext.runner.choices import choose, score_endings
from swift_ext.runner.collate import Batch, LoadedRow, collate, on_device
from swift_ext.runner.guidance import HeldToForm
from swift_ext.runner.logprobs import with_tower_outputs
from swift_ext.runner.media import Loaded, MediaStore
from swift_ext.runner.prefix_cache import PrefixCache
from swift_ext.runner.prefixes import Tokens, common_start
from swift_ext.runner.prompts import Prompt
from swift_ext.runner.reply import LogprobRecorder, Reply
from swift_ext.runner.template import Template

PREFILL_TOKENS = 1024
"""After a cache, attention needs a mask of new tokens by all tokens. So a long prompt goes on in pieces this long."""


@dataclass(frozen=True)
class Decoding:
    """How tokens are chosen, and when to stop."""

    config: GenerationConfig
    stopping_criteria: Sequence[StoppingCriteria] = ()
    """Unused so far. Each call of the model's `generate` gets copies, since they keep a state for each row."""
    observers: Mapping[str, object] = field(default_factory=dict)
    """Further keywords of `generate`, such as a streamer. They see the batch whole and padded on the left."""
    form: ReplyForm | None = None
    with_logprobs: bool = False


@dataclass(frozen=True)
class History:
    """The earlier turns that a prompt may go on from."""

    cache: PrefixCache
    adapter: Hashable
    reply_opening: int
    """How many of a prompt's last tokens open the reply, and will be written otherwise in the next turn."""


def generate(
    model: nn.Module,
    template: Template,
    prompts: Sequence[Prompt],
    decoding: Decoding,
    media: MediaStore,
    history: History | None = None,
    share: bool = True,
) -> list[Reply]:
    """A reply to each prompt, or `num_return_sequences` to each. Without `share`, each computes all its tokens."""
    run = _Generation(model, template, decoding, media)
    with torch.no_grad():
        if decoding.form and decoding.form.choices:
            reason = partial(generate, model, template, decoding=replace(decoding, form=ReplyForm()), media=media)
            score = partial(score_endings, model, template, media)
            return choose(template, prompts, decoding.form.choices, reason, score)
        if history is None or not run.can_go_on_from_cache():
            return run.batch(prompts, share)
        media.tower_outputs = history.cache.tower_outputs(history.adapter, prompts)
        if len(prompts) == 1:
            return run.resumed(prompts[0], history)
        replies = run.batch(prompts, share)
        history.cache.keep_tower_outputs(history.adapter, media.tower_outputs)
        return replies


class _Generation:
    """One call of `generate`."""

    def __init__(self, model: nn.Module, template: Template, decoding: Decoding, media: MediaStore) -> None:
        self.model, self.template, self.decoding, self.media = model, template, decoding, media
        self.base = template.get_base_model(model)

    def can_go_on_from_cache(self) -> bool:
        """Whether no token's keys and values depend on what follows it, and `generate` can start from them."""
        if self.base.runs_own_forward:
            return False
        config, tuner = self.decoding.config, getattr(self.model, "active_peft_config", None)
        obstacles = (
            (config.num_beams or 1) > 1,
            (config.num_return_sequences or 1) > 1,
            config.use_cache is False,
            config.cache_implementation,
            config.prefill_chunk_size,
            not self.base.shares_prefixes,
            getattr(tuner, "is_prompt_learning", False),
            getattr(tuner, "alora_invocation_tokens", None),
            # There every call of the model is a collective, so no rank may make one more.
            is_fsdp_managed_module(self.model) or is_fsdp_managed_module(self.base),
        )
        return not any(obstacles)

    def batch(self, prompts: Sequence[Prompt], share: bool) -> list[Reply]:
        if len(prompts) > 1 and not self.base.batches_prompts:
            if "streamer" in self.decoding.observers:
                raise SetupError("This model answers one prompt at a time. To stream, give --max_batch_size 1.")
            return [reply for prompt in prompts for reply in self.batch([prompt], share)]
        groups = self._groups(prompts) if share else []
        if 0 < len(groups) < len(prompts):
            return self._shared(prompts, groups)
        return self._decode(self._collate([self._load(prompt) for prompt in prompts]))[0]

    def _groups(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """The places of the prompts that begin with the same media. No groups if the batch cannot share."""
        if self.decoding.observers or not self.can_go_on_from_cache():
            return []
        # ZeRO-3's ranks generate in step, so each must call `generate` once. Equal prompts never need more calls.
        only_equal = is_deepspeed_zero3_enabled() and dist.is_initialized()
        groups = defaultdict(list)
        for place, prompt in enumerate(prompts):
            tokens = prompt.tokens
            media_end = tokens.spans[-1].end if tokens.spans else 0
            if len(tokens) <= max(media_end, 1):
                # The last token is left for `generate`, and an image or clip cannot be cut.
                return []
            opening = tokens.ids if only_equal or not media_end else tokens.ids[:media_end]
            groups[tokens.spans, opening.tobytes()].append(place)
        return list(groups.values())

    def _shared(self, prompts: Sequence[Prompt], groups: list[list[int]]) -> list[Reply]:
        """Prefill each group's common start once, and copy that cache for each of its prompts."""
        starts = [common_start([prompts[place].tokens for place in group]) for group in groups]
        leaders = [self._load(prompts[group[0]]) for group in groups]
        prefilled = self._collate([_cut(row, start) for row, start in zip(leaders, starts, strict=True)])
        cache = self.model(**prefilled, use_cache=True, logits_to_keep=1).past_key_values

        # Attention ignores padding between a start and the rest. A recurrent state or a sliding window would not.
        can_pad = all(type(layer) is DynamicLayer for layer in cache.layers)
        group_of = {place: index for index, group in enumerate(groups) for place in group}
        calls = defaultdict(list)
        for place, prompt in enumerate(prompts):
            rest = len(prompt.plan) - starts[group_of[place]]
            calls[0 if can_pad else rest].append(place)

        replies: dict[int, Reply] = {}
        for places in calls.values():
            own_cache = cache if len(calls) == 1 else copy.deepcopy(cache)
            rows = [group_of[place] for place in places]
            batch = self._after(prefilled, own_cache, rows, [prompts[place] for place in places], starts)
            replies.update(zip(places, self._decode(batch)[0], strict=True))
        return [replies[place] for place in range(len(prompts))]

    def _after(
        self, prefilled: Batch, cache: Cache, rows: list[int], prompts: Sequence[Prompt], starts: Sequence[int]
    ) -> Batch:
        """Each prompt as its row of the prefilled batch, then padding, then the rest of its tokens."""
        index = torch.tensor(rows, device=prefilled["input_ids"].device)
        # Unlike `batch_repeat_interleave`, this also copies the state of recurrent layers.
        cache.reorder_cache(index)
        width = max(len(prompt.plan) - starts[row] for prompt, row in zip(prompts, rows, strict=True))

        def joined(name: str, values: list[np.ndarray], padding: int) -> Tensor:
            """`values` are `[..., length]` for each prompt, and the result is `[..., prompts, columns]`."""
            rests = [torch.tensor(each[..., starts[row] :]) for each, row in zip(values, rows, strict=True)]
            padded = torch.stack([F.pad(rest, (width - rest.shape[-1], 0), value=padding) for rest in rests], -2)
            before = prefilled[name].index_select(-2, index)
            return torch.cat([before, padded.to(before).view(*before.shape[:-1], width)], -1)

        positions = [self.template.preparer.positions(prompt.plan) for prompt in prompts]
        return {
            "input_ids": joined("input_ids", [prompt.tokens.ids for prompt in prompts], self.template.pad_id),
            "attention_mask": joined("attention_mask", [np.ones(len(prompt.plan)) for prompt in prompts], 0),
            "position_ids": joined("position_ids", positions, 0),
            "past_key_values": cache,
        }

    def resumed(self, prompt: Prompt, history: History) -> list[Reply]:
        """transformers gets the whole prompt, for penalties and counts, and feeds only what the cache lacks."""
        tokens = prompt.tokens
        cache = history.cache.resume(history.adapter, tokens)
        known = 0 if cache is None else cache.get_seq_length()
        longest_new_span = max((span.end - span.start for span in tokens.spans if span.end > known), default=0)
        if longest_new_span > max(known, PREFILL_TOKENS):
            # A span cannot be fed in pieces, and its mask would cost more than the cache saves.
            cache, known = None, 0
        batch = self._collate([self._load(prompt, known)])

        wanted = self._snapshot_places(tokens, history.reply_opening)
        stored = history.cache.snapshots(history.adapter, tokens)
        snapshots = {place: stored[place] for place in wanted if place in stored}
        for end in _prefill_ends(tokens, known, wanted):
            cache = self._prefill(batch, cache, end)
            if end in wanted:
                snapshots[end] = recurrent.snapshot(cache)

        replies, output = self._decode(batch if cache is None else {**batch, "past_key_values": cache})
        # Kept first, these are dropped first.
        history.cache.keep_tower_outputs(history.adapter, self.media.tower_outputs or {})
        if output.past_key_values is not None:
            history.cache.keep(history.adapter, tokens, output.sequences[0], output.past_key_values, snapshots)
        return replies

    def _snapshot_places(self, tokens: Tokens, reply_opening: int) -> list[int]:
        """Where later prompts are likely to part from this one, for a model that can resume only at chosen places.

        Another question follows the last image or clip. The next turn holds this reply without its reasoning block.
        """
        if not recurrent.is_recurrent(self.base.get_decoder().config):
            return []
        places = {tokens.border(max(0, len(tokens) - max(1, reply_opening)))}
        places.update(span.end for span in tokens.spans[-1:])
        return sorted(place for place in places if 0 < place < len(tokens))

    def _prefill(self, batch: Batch, cache: Cache | None, end: int) -> Cache:
        """Feed the model a collated prompt from where `cache` ends up to column `end`, and return the cache."""
        cache = DynamicCache(config=self.base.config) if cache is None else cache
        fed = slice(cache.get_seq_length(), end)
        piece = {
            "input_ids": batch["input_ids"][:, fed],
            "position_ids": batch["position_ids"][..., fed],
            "attention_mask": batch["attention_mask"][:, :end],
        }
        self.model(**{**batch, **piece}, past_key_values=cache, use_cache=True, logits_to_keep=1)
        return cache

    def _load(self, prompt: Prompt, known: int = 0) -> LoadedRow:
        """The prompt with its media, bar that in the first `known` tokens."""
        loaded = []
        for span, key in zip(prompt.plan.spans, prompt.media_keys, strict=True):
            loaded.append(Loaded(key=key) if span.end <= known else self.media.load(span.media, key))
        return LoadedRow(prompt.plan, loaded)

    def _collate(self, rows: Sequence[LoadedRow]) -> Batch:
        template = self.template
        batch = collate(rows, template.preparer, template.pad_id, pad_left=True)
        return with_tower_outputs(on_device(batch, self.base.device), self.media.tower_outputs)

    def _decode(self, batch: Batch) -> tuple[list[Reply], GenerateDecoderOnlyOutput]:
        """The one call of transformers' `generate`."""
        config = copy.copy(self.decoding.config)
        config.return_dict_in_generate = True
        ends = _ReplyEnds(config, StoppingCriteriaList(map(copy.copy, self.decoding.stopping_criteria)))
        criteria = ends.criteria if (config.num_beams or 1) > 1 else StoppingCriteriaList([ends])
        keywords: dict[str, Any] = {**batch, **self.decoding.observers}
        processors = keywords["logits_processor"] = LogitsProcessorList(keywords.get("logits_processor", ()))
        if self.decoding.form:
            processors.append(HeldToForm(self.template, self.decoding.form))
        if self.decoding.with_logprobs:
            processors.append(recorder := LogprobRecorder())
        output = self.model.generate(  # type: ignore[operator]
            **keywords, generation_config=config, stopping_criteria=criteria
        )
        replies = ends.replies(output, batch["input_ids"].shape[1])
        return recorder.added_to(replies, output.sequences) if self.decoding.with_logprobs else replies, output


class _ReplyEnds(StoppingCriteria):
    """Counts each reply's tokens up to its end token or stop word. Padding cannot be told from them later."""

    def __init__(self, config: GenerationConfig, criteria: StoppingCriteriaList) -> None:
        self.criteria = criteria
        self.end_ids = torch.tensor([] if config.eos_token_id is None else config.eos_token_id).long().flatten()
        self.lengths: Tensor | None = None
        self.ended = torch.tensor(False)

    def __call__(self, input_ids: Tensor, scores: Tensor | None, **_: object) -> Tensor:
        if self.lengths is None:
            self.lengths = torch.zeros_like(input_ids[:, 0])
            self.end_ids, self.ended = self.end_ids.to(input_ids.device), self.lengths.bool()
        self.lengths += ~self.ended
        self.ended = self.ended | torch.isin(input_ids[:, -1], self.end_ids) | self.criteria(input_ids, scores)
        return self.ended

    def replies(self, output: GenerateDecoderOnlyOutput, prompt_width: int) -> list[Reply]:
        """Beams change places as they grow, so they are not counted, and keep their padding."""
        generated = output.sequences[:, prompt_width:]
        if self.lengths is None:
            lengths = [generated.shape[1]] * len(generated)
            ended = torch.isin(generated.cpu(), self.end_ids).any(1).tolist()
        else:
            lengths, ended = self.lengths.tolist(), self.ended.tolist()
        replies = []
        for row, length in enumerate(lengths):
            logits = torch.stack([step[row] for step in output.logits[:length]]) if output.logits else None
            replies.append(Reply(generated[row, :length].tolist(), ended[row], logits))
        return replies


def _cut(row: LoadedRow, length: int) -> LoadedRow:
    """The row's first tokens, which hold all of its media."""
    return replace(row, plan=replace(row.plan, ids=row.plan.ids[:length]))


def _prefill_ends(tokens: Tokens, known: int, wanted: Sequence[int]) -> list[int]:
    """Where the pieces end in which a prompt is fed after its first `known` tokens. `generate` feeds the last."""
    ends = {place for place in wanted if place > known}
    # With nothing before it, the first piece needs no mask.
    masked_from = known or min(ends, default=len(tokens))
    ends.update(map(tokens.border, range(masked_from + PREFILL_TOKENS, len(tokens), PREFILL_TOKENS)))
    return sorted(end for end in ends if end > known)
