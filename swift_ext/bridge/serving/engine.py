"""ms-swift's transformers engine, for our models."""

from __future__ import annotations

import asyncio
import copy
import os
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from swift.infer_engine import AdapterRequest, InferRequest, RequestConfig, TransformersEngine
from swift.infer_engine.utils import StreamerMixin
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, StoppingCriteria

from swift_ext.bridge.models import remembered_checkpoint
from swift_ext.bridge.patches import extend, family_of
from swift_ext.bridge.serving.adapters import load_adapter
from swift_ext.bridge.serving.sampling import form_of
from swift_ext.bridge.templates.chat import ChatTemplate
from swift_ext.bridge.templates.encoded import Encoded, row_plan
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.forms import ReplyForm
from swift_ext.runner.adapters import exclusive, switched
from swift_ext.runner.generate import Decoding, History, generate
from swift_ext.runner.media import Loaded, MediaLoader, MediaStore
from swift_ext.runner.prefix_cache import PrefixCache
from swift_ext.runner.prompts import Prompt
from swift_ext.runner.reply import Reply

COLLATED = ("input_ids", "attention_mask", "position_ids", "layout", "media")
"""What ms-swift collates for `generate`. It reads lengths from these, and the runner lays out its own."""


@dataclass(frozen=True)
class _Ticket:
    """A request in the engine's queue. `left` is set once its client waits no longer."""

    request: InferRequest
    left: threading.Event = field(default_factory=threading.Event)


@dataclass
class _Requests(StoppingCriteria):
    """One batch on its way through ms-swift's engine. It stops generation once nobody is waiting."""

    given: Sequence[InferRequest | _Ticket]
    media: MediaStore
    prompts: list[Prompt] = field(default_factory=list)
    """Of the requests that could be planned."""
    form: ReplyForm | None = None

    @property
    def is_queued(self) -> bool:
        return any(isinstance(each, _Ticket) for each in self.given)

    @property
    def is_abandoned(self) -> bool:
        return self.is_queued and all(isinstance(each, _Ticket) and each.left.is_set() for each in self.given)

    def unwrapped(self) -> list[InferRequest]:
        return [each.request if isinstance(each, _Ticket) else each for each in self.given]

    def __call__(self, input_ids: Tensor, scores: Tensor | None, **_: object) -> Tensor:
        return input_ids.new_full((len(input_ids),), self.is_abandoned, dtype=torch.bool)


class Engine(TransformersEngine):
    """Generates through the runner, each request under its adapter. Each fails alone, and none is answered in vain."""

    prefix_cache: PrefixCache | None = None
    """What earlier turns have computed. None where nothing is reused."""

    def start(self) -> None:
        """Take the adapters' media limits, and make room for earlier turns."""
        if folder := remembered_checkpoint(self.adapters):
            self.template: MediaTemplate = self.template.for_checkpoint(folder)
        # A trainer's engine keeps none: its weights keep changing, and training needs the memory.
        if isinstance(self.template, ChatTemplate) and not self.template.is_training:
            capacity = self.template.settings.prefix_cache_bytes
            self.prefix_cache = None if capacity is None else PrefixCache(capacity)

    def decoding(self, request: RequestConfig, prompts: Sequence[Prompt]) -> Decoding:
        """How this engine would generate for `request`, for a caller that has planned its prompts itself."""
        request = copy.copy(request)
        self.set_default_max_tokens(request, {"input_ids": max((prompt.plan.ids for prompt in prompts), key=len)})
        config = self._prepare_generation_config(request)
        self._add_stop_words(config, request)
        keywords = self.template.prepare_generate_kwargs({"generation_config": config}, model=self.model)
        with_logprobs = getattr(request, "with_confidence", False)
        return Decoding(config, keywords["stopping_criteria"], form=form_of(request), with_logprobs=with_logprobs)

    def _get_adapter_names(self, adapter_request: AdapterRequest | None) -> None:
        """Load the adapter, but name none: `adapters.switched` makes it the active one."""
        super()._get_adapter_names(adapter_request)

    def _infer_forward(
        self, inputs: dict[str, object], adapter_request: AdapterRequest | None, *arguments: object, **keywords: object
    ) -> object:
        name = load_adapter(self, adapter_request)
        with exclusive(self.template.get_base_model(self.model)), switched(self.model, name):
            return super()._infer_forward(inputs, adapter_request, *arguments, **keywords)

    def _infer(
        self,
        infer_requests: list[InferRequest | _Ticket],
        *arguments: object,
        pre_infer_hook: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        **keywords: object,
    ) -> object:
        """Have `ChatTemplate.generate` call `_answer`, with the batch's prompts and adapter."""
        requests = _Requests(infer_requests, MediaStore(MediaLoader(self.template.preparer)))
        if not isinstance(self.template, ChatTemplate):
            return super()._infer(requests, *arguments, pre_infer_hook=pre_infer_hook, **keywords)

        def add_answer(call: dict[str, Any]) -> dict[str, Any]:
            call = pre_infer_hook(call) if pre_infer_hook else call
            requests.form = form_of(call["request_config"])
            answer = partial(self._answer, requests, load_adapter(self, call["adapter_request"]))
            return {**call, "inputs": {**call["inputs"], "answer": answer}}

        if requests.is_abandoned:
            raise ConnectionAbortedError("The client left while its request was waiting.")
        return super()._infer(requests, *arguments, pre_infer_hook=add_answer, **keywords)

    def _batch_encode(self, requests: _Requests, strict: bool) -> tuple[list[Encoded], list[tuple[int, Exception]]]:
        """Queued requests come from different clients. Each gets its own result, and raises it if it is an error."""
        strict = strict and not requests.is_queued
        if not isinstance(self.template, ChatTemplate):
            return super()._batch_encode(requests.unwrapped(), strict=strict)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            futures = [pool.submit(self._plan, request, requests.media) for request in requests.unwrapped()]
        rows, errors = [], []
        for place, future in enumerate(futures):
            try:
                prompt, encoded = future.result()
            except Exception as error:
                if strict:
                    raise
                errors.append((place, error))
            else:
                requests.prompts.append(prompt)
                rows.append(encoded)
        return rows, errors

    def _plan(self, request: InferRequest, media: MediaStore) -> tuple[Prompt, Encoded]:
        """New media is decoded here, where a bad file fails only its own request."""
        encoded = self.template.plan(request, return_template_inputs=True)
        prompt = Prompt(row_plan(encoded))
        with self.template.adding_origin(request):
            for span, key in zip(prompt.plan.spans, prompt.media_keys, strict=True):
                if self.prefix_cache is None or not self.prefix_cache.knows(key):
                    media.load(span.media, key)
        return prompt, {**encoded, "loaded": [Loaded()] * len(prompt.plan.spans)}

    def _answer(self, requests: _Requests, adapter: str | None, **keywords: Any) -> dict[str, Tensor | None] | None:
        """Stands in for transformers' `generate`."""
        streamer = keywords.get("streamer")
        if streamer is None:
            replies = self._generate(requests, adapter, **keywords)
            return _as_generated(keywords["input_ids"], replies, self.template.pad_id)
        # The stream ends only once the model is free again, since the engine then starts on the next request.
        keywords["streamer"] = SimpleNamespace(put=streamer.put, end=lambda: None)
        try:
            self._generate(requests, adapter, **keywords)
        except Exception as error:
            # This is a thread of its own, so the error must travel to the reader.
            streamer.put(error)
        finally:
            streamer.end()
        return None

    def _generate(
        self,
        requests: _Requests,
        adapter: str | None,
        generation_config: GenerationConfig,
        stopping_criteria: Sequence[StoppingCriteria] = (),
        **keywords: object,
    ) -> list[Reply]:
        observers = {name: value for name, value in keywords.items() if name not in COLLATED}
        decoding = Decoding(generation_config, [*stopping_criteria, requests], observers, requests.form)
        base, history = self.template.get_base_model(self.model), None
        with exclusive(base):
            if self.prefix_cache is not None:
                self.prefix_cache.clear_if_changed(base)
                opening = self.template._tokenize(self.template.template_meta.non_thinking_prefix)
                history = History(self.prefix_cache, adapter, len(opening))
            try:
                with switched(self.model, adapter):
                    return generate(self.model, self.template, requests.prompts, decoding, requests.media, history)
            except torch.OutOfMemoryError:
                if self.prefix_cache is not None:
                    self.prefix_cache.clear()
                raise

    async def infer_async(self, infer_request: InferRequest, *arguments: object, **keywords: object) -> object:
        """Queue the request with a ticket that says when its client has left."""
        ticket = _Ticket(infer_request)
        try:
            result = await super().infer_async(ticket, *arguments, **keywords)
        except BaseException:
            ticket.left.set()
            raise
        if not isinstance(result, AsyncIterator):
            return result

        async def chunks() -> AsyncIterator[object]:
            try:
                async for chunk in result:
                    yield chunk
            finally:
                ticket.left.set()

        stream = chunks()
        # A stream that is dropped before it is first read never runs its `finally`.
        weakref.finalize(stream, ticket.left.set)
        return stream

    def async_iter_to_iter(
        self, async_iter: Awaitable[object], *arguments: object, **keywords: object
    ) -> Iterator[object]:
        """Stop the task that reads a stream for a plain iterator once that iterator is closed."""
        reader: Future[asyncio.Task[object] | None] = Future()

        async def start() -> object:
            reader.set_result(asyncio.current_task())
            return await async_iter

        try:
            yield from super().async_iter_to_iter(start(), *arguments, **keywords)
        finally:
            reader.add_done_callback(lambda done: _cancel(done.result()))

    def _infer_worker(self) -> None:
        """Keep the engine's only worker alive when it hands a result to a client whose event loop has closed."""
        while True:
            try:
                super()._infer_worker()
            except RuntimeError as error:
                if str(error) != "Event loop is closed":
                    raise


def _as_generated(prompts: Tensor, replies: Sequence[Reply], pad_id: int) -> dict[str, Tensor | None]:
    """The replies as transformers returns them: after their padded `prompts`, and with logits by step."""
    ids = pad_sequence([prompts.new_tensor(reply.ids) for reply in replies], batch_first=True, padding_value=pad_id)
    sequences = torch.cat([prompts.repeat_interleave(len(replies) // len(prompts), 0), ids], 1)
    logits = [reply.logits for reply in replies if reply.logits is not None]
    return {"sequences": sequences, "logits": pad_sequence(logits) if logits else None}


def _cancel(task: asyncio.Task[object] | None) -> None:
    if task is not None and not task.done():
        task.get_loop().call_soon_threadsafe(task.cancel)


def extend_engine(
    original: Callable[..., None], engine: TransformersEngine, *arguments: object, **keywords: object
) -> None:
    """Make an engine an `Engine` once it is known to hold one of our models."""
    original(engine, *arguments, **keywords)
    if family_of(engine):
        extend(engine, Engine).start()


def raise_to_reader(original: Callable[[StreamerMixin], object], streamer: StreamerMixin) -> object:
    """Raise an error that `Engine._answer` has put among a stream's tokens."""
    item = original(streamer)
    if isinstance(item, Exception):
        raise item
    return item
