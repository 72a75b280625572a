"""The models that one `deploy` serves: the base model and each adapter, each under the template that trained it."""

from __future__ import annotations

import asyncio
import copy
import random
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from swift.infer_engine import AdapterRequest, InferEngine, InferRequest, RequestConfig
from transformers import LogitsProcessorList, PreTrainedTokenizerBase

from swift_ext.bridge.models import build_template
from swift_ext.bridge.patches import extend
from swift_ext.bridge.serving.adapters import load_adapter
from swift_ext.bridge.serving.admission import ServerGuard
from swift_ext.bridge.serving.engine import Engine
from swift_ext.bridge.serving.restored import flags_alone
from swift_ext.bridge.serving.sampling import Sampling
from swift_ext.bridge.templates.encoded import Encoded
from swift_ext.bridge.templates.rows import MediaTemplate, RowInput
from swift_ext.job import Job
from swift_ext.server.sampling import Penalties

_tokenizing = threading.RLock()


class ServedRequest(InferRequest):
    """A conversation, with its plan if that has been made ahead."""

    plan: Encoded | None = None


class ServedTemplate(MediaTemplate):
    """Plans each request under a guard. Every backend encodes with the template, and planning finds all media."""

    def plan(self, row: RowInput, **options: bool) -> Any:
        if isinstance(row, ServedRequest) and row.plan is not None:
            return row.plan
        with ServerGuard.of(self.settings).enforced():
            return super().plan(row, **options)

    def _tokenize(self, context: str, **keywords: Any) -> list[int]:
        """One text at a time, so that requests that are each within the limit cannot add up to far more memory."""
        with _tokenizing:
            return super()._tokenize(context, **keywords)

    def prepare_generate_kwargs(self, keywords: dict[str, Any], **options: object) -> dict[str, Any]:
        """Add the request's penalties. Any earlier, ms-swift would put its own processor in their place."""
        keywords = super().prepare_generate_kwargs(keywords, **options)
        if penalties := keywords.pop("penalties", None):
            keywords["logits_processor"] = LogitsProcessorList([*keywords.get("logits_processor", ()), penalties])
        return keywords


def served_template(job: Job, tokenizer: PreTrainedTokenizerBase, folder: str) -> ServedTemplate:
    """The template that the model or adapter in `folder` would get if it were served alone."""
    args = flags_alone(job.args, folder, tokenizer.model_info.model_dir)
    return extend(build_template(replace(job, args=args), tokenizer, folder), ServedTemplate)


class ServingEngine(Engine):
    """The transformers engine, whose one worker answers each batch under the template of the adapter that it names."""

    templates: Mapping[str | None, ServedTemplate]

    def _infer(  # type: ignore[override]
        self, infer_requests: list[Any], request_config: Sampling, adapter_request: AdapterRequest | None, **_: object
    ) -> object:
        view = _with_template(self, self.templates[adapter_request and adapter_request.name])
        return Engine._infer(
            view, infer_requests, request_config, adapter_request=adapter_request, pre_infer_hook=_apply_sampling
        )


def _apply_sampling(call: dict[str, Any]) -> dict[str, Any]:
    """Obey the settings that ms-swift's engine passes over."""
    asked, config, inputs = call["request_config"], call["generation_config"], call["inputs"]
    if isinstance(config, RequestConfig):  # An embedder generates nothing.
        return call
    # An unseeded request must not go on from where a seeded one has left the generator.
    torch.manual_seed(random.getrandbits(63) if asked.seed is None else asked.seed)
    if config.do_sample and asked.min_p is not None:
        config.min_p = asked.min_p
    if not config.do_sample and config.num_beams == 1 and asked.n > 1:
        config.do_sample, config.top_k = True, 1  # Greedy, in the only way that gives several replies.
    if not (asked.presence_penalty or asked.frequency_penalty or asked.logit_bias):
        return call
    length = inputs["input_ids"].shape[1]
    penalties = Penalties(length, asked.presence_penalty, asked.frequency_penalty, asked.logit_bias)
    return {**call, "inputs": {**inputs, "penalties": penalties}}


def _with_template(engine: InferEngine, template: MediaTemplate) -> InferEngine:
    """The same model, queue and caches, under another template."""
    view = copy.copy(engine)
    view.template = template
    return view


@dataclass(frozen=True)
class ServedModel:
    """What a request's `model` names."""

    name: str
    template: ServedTemplate
    adapter: AdapterRequest | None

    async def answer(self, engine: InferEngine, request: ServedRequest, sampling: Sampling) -> Any:
        """The engine's response, or its stream of chunks."""
        if isinstance(engine, ServingEngine):
            # Not in the thread that generates for everybody: no request then waits for another's download.
            request.plan = await asyncio.to_thread(self.template.plan, request, return_template_inputs=True)
        else:
            engine = _with_template(engine, self.template)
        return await engine.infer_async(request, sampling, adapter_request=self.adapter)


def prepare_engine(engine: Engine, models: list[ServedModel]) -> None:
    """Make the transformers engine serve `models`. Adapters are loaded now, so that a bad one stops the start."""
    templates = {}
    for model in models:
        load_adapter(engine, model.adapter)
        templates[model.adapter and model.adapter.name] = model.template
    extend(engine, ServingEngine).templates = templates
