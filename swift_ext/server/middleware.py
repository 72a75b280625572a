"""What the server does around every route: it checks the key, bounds requests, and drops those nobody waits for."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from swift_ext.server.errors import ApiError

CLIENT_LEFT = 499
"""The status that servers log for a request whose client closed the connection."""
OPEN_ROUTES = ("/health", "/health/", "/ping", "/v1/models")
"""These need no key, as in ms-swift, and are answered however busy the server is."""


@dataclass
class BoundedRequests:
    """ASGI middleware. Only a request within the limits reaches a route, which is cancelled if its client leaves."""

    app: ASGIApp
    api_key: str | None
    max_requests: int
    max_bytes: int
    max_text_bytes: int
    _in_progress: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_ROUTES:
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            self._check_key(request)
            with self._counted():
                await self._serve(scope, await self._read(request), receive, send)
        except ApiError as error:
            await error.response()(scope, receive, send)
        except ClientDisconnect:
            await Response(status_code=CLIENT_LEFT)(scope, receive, send)

    def _check_key(self, request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if self.api_key and not secrets.compare_digest(given, f"Bearer {self.api_key}".encode()):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(message, HTTPStatus.UNAUTHORIZED, code="invalid_api_key")

    @contextmanager
    def _counted(self) -> Iterator[None]:
        if self._in_progress >= self.max_requests:
            message = (
                f"This server already has its limit of {self.max_requests} requests. "
                "Try again shortly, or have the operator raise SWIFT_EXT_MAX_REQUESTS."
            )
            raise ApiError(message, HTTPStatus.TOO_MANY_REQUESTS, code="rate_limit_exceeded")
        self._in_progress += 1
        try:
            yield
        finally:
            self._in_progress -= 1

    async def _read(self, request: Request) -> bytes:
        declared = request.headers.get("content-length", "")
        self._check(int(declared) if declared.isdecimal() else 0, 0)
        blocks, size, values = [], 0, 0
        async for block in request.stream():
            blocks.append(block)
            size += len(block)
            # Parsed, each JSON value takes tens of bytes. Base64 holds none of these marks, so they count as text.
            values += sum(map(block.count, b"[{,"))
            self._check(size, values)
        return b"".join(blocks)

    def _check(self, size: int, values: int) -> None:
        if size > self.max_bytes:
            raise _too_large(
                f"The request is over this server's limit of {self.max_bytes:,} bytes. "
                "Send less, give large media by URL, or have the operator raise SWIFT_EXT_MAX_REQUEST_MB."
            )
        if values > self.max_text_bytes:
            raise _too_large(
                f"The request's text and JSON are over this server's limit of {self.max_text_bytes:,} bytes. "
                "Send less, or have the operator raise SWIFT_EXT_MAX_TEXT_MB."
            )

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the route until it ends or the client leaves. Once the body is read, that is all `receive` can say."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        answering = False

        async def answer(message: Message) -> None:
            nonlocal answering
            answering = True
            await send(message)

        route = asyncio.ensure_future(self.app(scope, inbox.get, answer))
        left = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            route.cancel()
            left.cancel()
        with suppress(asyncio.CancelledError):
            await route
        if not answering:
            await Response(status_code=CLIENT_LEFT)(scope, receive, send)


def _too_large(message: str) -> ApiError:
    return ApiError(f"[too_large] {message}", HTTPStatus.REQUEST_ENTITY_TOO_LARGE, code="too_large")
