"""Puts planned prompts through vLLM's engine. Importing this module imports vLLM."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from functools import partial
from itertools import product

import torch
from swift.infer_engine import AdapterRequest, RequestConfig, VllmEngine
from torch import Tensor
from vllm import CompletionOutput, SamplingParams

from swift_ext.bridge.serving.sampling import form_of, with_form
from swift_ext.bridge.templates.encoded import Encoded
from swift_ext.bridge.templates.servers import for_server
from swift_ext.errors import RowError
from swift_ext.forms import ReplyForm
from swift_ext.geometry.plan import RowPlan
from swift_ext.runner.choices import Endings, choose
from swift_ext.runner.prompts import Prompt
from swift_ext.runner.reply import Reply


class VllmBatch:
    """Some prompts under one adapter. Each one's media is prepared once, however many requests it takes."""

    def __init__(self, engine: VllmEngine, config: RequestConfig, adapter: AdapterRequest | None) -> None:
        self.engine, self.template, self.config, self.adapter = engine, engine.template, config, adapter
        self._prepared: dict[tuple[object, ...], Encoded] = {}

    def prepare(self, prompt: Prompt) -> RowError | None:
        """Decode the prompt's media, and return its fault if it has one."""
        try:
            self._encoded(prompt)
        except RowError as error:
            return error
        return None

    def answer(self, prompts: Sequence[Prompt]) -> list[Reply]:
        form = form_of(self.config)
        if form and form.choices:
            return choose(self.template, prompts, form.choices, partial(self._generate, ReplyForm()), self._score)
        return self._generate(form, prompts)

    def _encoded(self, prompt: Prompt, more: Sequence[int] = ()) -> Encoded:
        """The prompt as vLLM takes it, followed by `more` tokens."""
        plan = prompt.plan
        media_end = plan.spans[-1].end if plan.spans else 0
        key = prompt.media_keys, *plan.ids[:media_end]
        if key not in self._prepared:
            start = RowPlan(plan.ids[:media_end], spans=plan.spans)
            self._prepared[key] = for_server(start, self.template.preparer, "vllm", self.template.config)
        start_encoded = self._prepared[key]
        return {**start_encoded, "input_ids": [*start_encoded["input_ids"], *plan.ids[media_end:], *more]}

    def _generate(self, form: ReplyForm | None, prompts: Sequence[Prompt]) -> list[Reply]:
        requests = []
        for prompt in prompts:
            config = with_form(self.config, form)
            config.logprobs = True
            self.engine.set_default_max_tokens(config, {"input_ids": prompt.plan.ids})
            params = self.engine._prepare_generation_config(config)
            self.engine._add_stop_words(params, config)
            requests.append((self._encoded(prompt), params))
        outputs = self._run(requests)
        return [Reply(list(each.token_ids), each.finish_reason == "stop", logprobs=_logprobs(each)) for each in outputs]

    def _score(self, prompts: Sequence[Prompt], endings: Endings) -> Tensor:
        """A request forces one token. Asked for a prompt's log-probabilities, vLLM would not use its prefix cache."""
        starts = dict.fromkeys(tuple(ending[:end]) for ending in endings for end in range(1, len(ending) + 1))
        steps = list(product(prompts, starts))
        requests = []
        for prompt, (*before, token) in steps:
            params = SamplingParams(max_tokens=1, temperature=0, logprobs=0, allowed_token_ids=[token])
            requests.append((self._encoded(prompt, before), params))
        logprobs = {step: _logprobs(output)[0] for step, output in zip(steps, self._run(requests), strict=True)}

        def total(prompt: Prompt, ending: list[int]) -> float:
            return sum(logprobs[prompt, tuple(ending[:end])] for end in range(1, len(ending) + 1))

        return torch.tensor([[total(prompt, ending) for ending in endings] for prompt in prompts])

    def _run(self, requests: Sequence[tuple[Encoded, SamplingParams]]) -> list[CompletionOutput]:
        names = [uuid.uuid4().hex for _ in requests]
        for name, (encoded, params) in zip(names, requests, strict=True):
            self.engine._add_request(encoded, params, name, self.adapter)
        finished = {}
        while self.engine.engine.has_unfinished_requests():
            finished.update({each.request_id: each.outputs[0] for each in self.engine.engine.step() if each.finished})
        return [finished[name] for name in names]


def _logprobs(output: CompletionOutput) -> list[float]:
    return [place[token].logprob for token, place in zip(output.token_ids, output.logprobs, strict=True)]
