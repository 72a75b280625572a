"""ms-swift's transformers engine, for our models."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from swift.infer_engine import AdapterRequest, InferRequest, TransformersEngine
from swift.infer_engine.utils import StreamerMixin

from swift_ext.bridge.models import remembered_checkpoint
from swift_ext.bridge.patches import extend, family_of
from swift_ext.bridge.serving.adapters import exclusive, load_adapter, switched
from swift_ext.bridge.templates.chat import ChatTemplate, Turn
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.runner.prefix_cache import PrefixCache


@dataclass(frozen=True)
class _Ticket:
    """A request in the engine's queue. `left` is set once its client waits no longer."""

    request: InferRequest
    left: threading.Event = field(default_factory=threading.Event)


class Engine(TransformersEngine):
    """Reuses earlier turns, runs each request under its adapter, lets each fail alone, and answers nobody in vain."""

    def start(self) -> None:
        """Take the adapters' media limits, and give the template a prefix cache."""
        if folder := remembered_checkpoint(self.adapters):
            self.template: MediaTemplate = self.template.for_checkpoint(folder)
        if isinstance(self.template, ChatTemplate):
            # A trainer's engine gets none: its weights keep changing, and training needs the memory.
            capacity = None if self.template.is_training else self.template.settings.prefix_cache_bytes
            self.template.prefix_cache = None if capacity is None else PrefixCache(capacity)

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
        """Tell `ChatTemplate.generate` which adapter to use, and how to see that the clients have left."""
        if not isinstance(self.template, ChatTemplate):
            return super()._infer(infer_requests, *arguments, pre_infer_hook=pre_infer_hook, **keywords)

        def abandoned() -> bool:
            return all(isinstance(each, _Ticket) and each.left.is_set() for each in infer_requests)

        def add_turn(call: dict[str, Any]) -> dict[str, Any]:
            call = pre_infer_hook(call) if pre_infer_hook else call
            turn = Turn(load_adapter(self, call["adapter_request"]), abandoned)
            return {**call, "inputs": {**call["inputs"], "turn": turn}}

        if infer_requests and abandoned():
            raise ConnectionAbortedError("The client left while its request was waiting.")
        return super()._infer(infer_requests, *arguments, pre_infer_hook=add_turn, **keywords)

    def _batch_encode(self, infer_requests: list[InferRequest | _Ticket], strict: bool) -> object:
        """Queued requests come from different clients. Each gets its own result, and raises it if it is an error."""
        if any(isinstance(each, _Ticket) for each in infer_requests):
            return super()._batch_encode([ticket.request for ticket in infer_requests], strict=False)
        return super()._batch_encode(infer_requests, strict=strict)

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
    """Raise an error that `ChatTemplate.generate` has put among a stream's tokens."""
    item = original(streamer)
    if isinstance(item, Exception):
        raise item
    return item
