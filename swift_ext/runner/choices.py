"""Answers with the likeliest of some choices. All are continuations of their prompt, so one pass scores them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice, product

import numpy as np
import torch
from torch import Tensor, nn

from swift_ext.geometry.plan import IGNORE, RowPlan
from swift_ext.runner.collate import LoadedRow, collate, on_device
from swift_ext.runner.guidance import closing_ids, opens_reasoning
from swift_ext.runner.logprobs import score_rows, with_tower_outputs
from swift_ext.runner.media import MediaStore
from swift_ext.runner.prefixes import Tokens, common_length
from swift_ext.runner.prompts import Prompt
from swift_ext.runner.reply import Reply
from swift_ext.runner.template import Template
from swift_ext.runner.trees import worth_sharing

MOST_ROWS_IN_A_PACK = 256

Endings = Sequence[list[int]]
Reason = Callable[[Sequence[Prompt]], list[Reply]]
"""Generates each prompt's reasoning, up to its closing tag and an end token."""
Score = Callable[[Sequence[Prompt], Endings], Tensor]
"""`[prompts, endings]`: the log-probability of each ending after each prompt."""


def choose(
    template: Template, prompts: Sequence[Prompt], choices: Sequence[str], reason: Reason, score: Score
) -> list[Reply]:
    """Each prompt's likeliest choice, after its reasoning if it opens any. `reason` and `score` are a backend's."""
    reasoning = [prompt for prompt in prompts if opens_reasoning(template, prompt.plan.ids)]
    direct = [prompt for prompt in prompts if prompt not in reasoning]
    replies = dict(zip(reasoning, reason(reasoning) if reasoning else (), strict=True))

    gap = template.tokenizer.encode("\n\n", add_special_tokens=False)
    reasoned = {prompt: [*reply.ids[:-1], *gap] for prompt, reply in replies.items() if reply.ended}
    for written, opening in ((dict.fromkeys(direct, list[int]()), template.reply_opening), (reasoned, "")):
        if not written:
            continue
        endings = [_ending(template, opening + choice) for choice in choices]
        asked = [_followed_by(prompt, ids) for prompt, ids in written.items()]
        for prompt, shares in zip(written, score(asked, endings).double().softmax(-1), strict=True):
            ids = [*written[prompt], *endings[int(shares.argmax())]]
            replies[prompt] = Reply(ids, ended=True, probabilities=shares.tolist())
    return [replies[prompt] for prompt in prompts]


def _ending(template: Template, reply: str) -> list[int]:
    """The tokens that training teaches for `reply`. With the end of the turn, "1" gets none of the odds of "10"."""

    def encode(text: str) -> list[int]:
        return list(template.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    # Some tokenizers put a space before the start of a text, which a reply is not.
    return encode(f"\n{reply}")[len(encode("\n")) :] + closing_ids(template)


def _followed_by(prompt: Prompt, ids: list[int]) -> Prompt:
    return replace(prompt, plan=replace(prompt.plan, ids=[*prompt.plan.ids, *ids])) if ids else prompt


def score_endings(
    model: nn.Module, template: Template, media: MediaStore, prompts: Sequence[Prompt], endings: Endings
) -> Tensor:
    """A `Score` on this process's model. A pack is a prefix tree: media, then each question, then each ending."""
    base = template.get_base_model(model)
    order = sorted(range(len(prompts)), key=lambda place: (prompts[place].media_keys, prompts[place].plan.ids))
    pairs = product(order, range(len(endings)))
    scores = torch.empty(len(prompts), len(endings))
    while pack := list(islice(pairs, MOST_ROWS_IN_A_PACK if base.shares_prefixes else 1)):
        rows = _rows([(prompts[place], endings[ending]) for place, ending in pack], media)
        batch = collate(rows, template.preparer, template.pad_id, packed=base.shares_prefixes)
        batch = with_tower_outputs(on_device(batch, base.device), media.tower_outputs)
        scores[tuple(torch.tensor(pack).T)] = score_rows(model, batch).logps.sum(1).cpu()
    return scores


def _rows(pairs: Sequence[tuple[Prompt, list[int]]], media: MediaStore) -> list[LoadedRow]:
    """Each prompt with its ending, which alone is supervised, and with what it shares with the row before."""
    rows, before = [], Tokens(np.empty(0, np.int32))
    for prompt, ending in pairs:
        plan = RowPlan([*prompt.plan.ids, *ending], [IGNORE] * len(prompt.plan) + ending, None, prompt.plan.spans)
        tokens = Tokens(np.append(prompt.tokens.ids, ending), prompt.tokens.spans).shareable()
        loaded = [media.load(span.media, key) for span, key in zip(plan.spans, prompt.media_keys, strict=True)]
        rows.append(LoadedRow(plan, loaded, worth_sharing(common_length(before, tokens), tokens, len(plan))))
        before = tokens
    return rows
