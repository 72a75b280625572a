"""ms-swift's transformers engine: it gets a history, each request fails alone, and nobody is answered in vain."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from swift.infer_engine import InferEngine, TransformersEngine
from swift.infer_engine.utils import StreamerMixin

from swift_ext import settings
from swift_ext.bridge.patches import around, family_of
from swift_ext.bridge.serving.adapters import load_adapter
from swift_ext.bridge.templates.chat import ChatTemplate, Turn
from swift_ext.modeling.caches.prefix import History

DEFAULT_CAP_GB = 4


@dataclass(frozen=True)
class _Ticket:
    """A request in the engine's queue. `left` is set once its client waits no longer."""

    request: Any
    left: threading.Event = field(default_factory=threading.Event)


@around(TransformersEngine, "__init__")
def _give_history(original: Any, self: Any, *arguments: Any, **keywords: Any) -> None:
    original(self, *arguments, **keywords)
    if isinstance(self.template, ChatTemplate):
        # A trainer's engine gets none: its weights keep changing, and training needs the memory.
        self.template.history = None if self.template.is_training else _new_history()


def _new_history() -> History | None:
    cap = settings.number_from_env("SWIFT_EXT_CHAT_REUSE_GB", whole=False) or DEFAULT_CAP_GB
    return History(int(cap * 1e9)) if settings.is_on("SWIFT_EXT_CHAT_REUSE") else None


@around(TransformersEngine, "_infer")
def _add_turn(original: Any, self: Any, infer_requests: list[Any], *arguments: Any, **keywords: Any) -> Any:
    if not isinstance(self.template, ChatTemplate):
        return original(self, infer_requests, *arguments, **keywords)
    their_hook = keywords.get("pre_infer_hook")

    def abandoned() -> bool:
        return all(isinstance(each, _Ticket) and each.left.is_set() for each in infer_requests)

    def hook(call: dict[str, Any]) -> dict[str, Any]:
        call = their_hook(call) if their_hook else call
        turn = Turn(load_adapter(self, call["adapter_request"]), abandoned)
        return {**call, "inputs": {**call["inputs"], "turn": turn}}

    if infer_requests and abandoned():
        raise ConnectionAbortedError("The client left while its request was waiting.")
    return original(self, infer_requests, *arguments, **{**keywords, "pre_infer_hook": hook})


@around(InferEngine, "_batch_encode")
def _fail_alone(original: Any, self: Any, infer_requests: list[Any], strict: bool) -> Any:
    """Queued requests come from different clients. Each is handed its own result, and raises it if it is an error."""
    if any(isinstance(each, _Ticket) for each in infer_requests):
        return original(self, [ticket.request for ticket in infer_requests], strict=False)
    return original(self, infer_requests, strict=strict)


@around(TransformersEngine, "infer_async")
async def _notice_leaving(original: Any, self: Any, infer_request: Any, *arguments: Any, **keywords: Any) -> Any:
    if not family_of(self):
        return await original(self, infer_request, *arguments, **keywords)
    ticket = _Ticket(infer_request)
    try:
        result = await original(self, ticket, *arguments, **keywords)
    except BaseException:
        ticket.left.set()
        raise
    if not isinstance(result, AsyncIterator):
        return result

    async def chunks() -> AsyncIterator[Any]:
        try:
            async for chunk in result:
                yield chunk
        finally:
            ticket.left.set()

    stream = chunks()
    # A stream that is dropped before it is first read never runs its `finally`.
    weakref.finalize(stream, ticket.left.set)
    return stream


@around(InferEngine, "async_iter_to_iter")
def _notice_closing(original: Any, self: Any, async_iter: Any, *arguments: Any, **keywords: Any) -> Any:
    """A task reads the stream on behalf of a plain iterator, and would go on after that is closed."""
    if not isinstance(self, TransformersEngine) or not family_of(self):
        return original(self, async_iter, *arguments, **keywords)
    reader: Future[Any] = Future()

    async def start() -> Any:
        reader.set_result(asyncio.current_task())
        return await async_iter

    def chunks() -> Iterator[Any]:
        try:
            yield from original(self, start(), *arguments, **keywords)
        finally:
            reader.add_done_callback(lambda done: _cancel(done.result()))

    return chunks()


def _cancel(task: asyncio.Task[Any]) -> None:
    if not task.done():
        task.get_loop().call_soon_threadsafe(task.cancel)


@around(StreamerMixin, "__next__")
def _raise_to_reader(original: Any, self: Any) -> Any:
    """Only `ChatTemplate.generate` puts an error among the tokens."""
    item = original(self)
    if isinstance(item, Exception):
        raise item
    return item


@around(TransformersEngine, "_infer_worker")
def _outlive_clients(original: Any, self: Any) -> None:
    """The engine's only worker would die of handing a result to a client whose event loop has closed."""
    while True:
        try:
            original(self)
        except RuntimeError as error:
            if not family_of(self) or str(error) != "Event loop is closed":
                raise
