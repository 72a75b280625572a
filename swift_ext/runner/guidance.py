"""Holds generation to a reply's form, by ruling out each token that its grammar does not allow."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import llguidance.hf
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from swift_ext.errors import SetupError
from swift_ext.forms import ReplyForm
from swift_ext.runner.template import Template

TAIL_TOKENS = 16

_vocabularies: WeakKeyDictionary[PreTrainedTokenizerBase, dict[tuple[int, int], LLTokenizer]] = WeakKeyDictionary()
"""Each takes about a second to build."""


def opens_reasoning(template: Template, prompt: Sequence[int]) -> bool:
    """Whether the prompt ends with a `<think>` that the reply is to go on from."""
    tail = [token for token in prompt if token != template.pad_id][-TAIL_TOKENS:]
    return bool(template.tokenizer.decode(tail).rstrip().endswith("<think>"))


def grammar_after(template: Template, prompt: Sequence[int], form: ReplyForm) -> str:
    """The grammar of a reply to `prompt`."""

    def token_of(text: str) -> int | None:
        ids = template.tokenizer.encode(text, add_special_tokens=False)
        return ids[0] if len(ids) == 1 else None

    return form.grammar(template.reply_opening, opens_reasoning(template, prompt), token_of)


def closing_ids(template: Template) -> list[int]:
    """The tokens that end a reply."""
    return list(template.tokenizer.encode(template.reply_closing, add_special_tokens=False))


class HeldToForm(LogitsProcessor):
    """For one call of `generate`, without beams."""

    def __init__(self, template: Template, form: ReplyForm) -> None:
        self.template, self.form, self.end_id = template, form, closing_ids(template)[-1]
        self._matchers: dict[int, LLMatcher] | None = None
        """By row, for the replies that have not ended."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._matchers is None:
            self._matchers = self._start(input_ids.tolist(), scores.shape[1])
        else:
            last = input_ids[:, -1].tolist()
            for row, matcher in list(self._matchers.items()):
                if last[row] in (self.end_id, self.template.pad_id):
                    del self._matchers[row]
                else:
                    matcher.consume_token(last[row])
        allowed = torch.ones(scores.shape, dtype=torch.bool)
        for row, matcher in self._matchers.items():
            allowed[row] = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)[
                : scores.shape[1]
            ]
            if matcher.is_error():
                reason = matcher.get_error().partition("\n")[0]
                raise SetupError(f"A reply cannot be held to its form ({reason}). Simplify the schema or pattern.")
        return scores.masked_fill(~allowed.to(scores.device), -torch.inf)

    def _start(self, prompts: list[list[int]], logits: int) -> dict[int, LLMatcher]:
        tokenizer = self.template.tokenizer
        known, key = _vocabularies.setdefault(tokenizer, {}), (max(logits, len(tokenizer)), self.end_id)
        if key not in known:
            known[key] = llguidance.hf.from_tokenizer(tokenizer, *key)
        grammars = [grammar_after(self.template, prompt, self.form) for prompt in prompts]
        compiled = {grammar: LLMatcher(known[key], grammar, log_level=0) for grammar in set(grammars)}
        return {row: compiled[grammar].deep_copy() for row, grammar in enumerate(grammars)}
