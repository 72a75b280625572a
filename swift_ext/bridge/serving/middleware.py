"""What the server does around every route: it bounds a request's body, and drops a request whose client has left."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

CLIENT_LEFT = 499
"""The status that servers log for a request whose client closed the connection."""


class _TooLarge(Exception):
    """A body that is over a limit."""


@dataclass
class BoundedRequests:
    """ASGI middleware. Only a body within the limits reaches a route, which is cancelled if its client leaves."""

    app: ASGIApp
    max_bytes: int
    max_text_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            body = await self._read(Request(scope, receive))
        except _TooLarge as error:
            refusal = {"message": f"[too_large] {error}", "object": "error"}
            await JSONResponse(refusal, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)(scope, receive, send)
        except ClientDisconnect:
            await Response(status_code=CLIENT_LEFT)(scope, receive, send)
        else:
            await self._serve(scope, body, receive, send)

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
            raise _TooLarge(
                f"The request is over this server's limit of {self.max_bytes:,} bytes. "
                "Send less, give large media by URL, or have the operator raise SWIFT_EXT_MAX_REQUEST_MB."
            )
        if values > self.max_text_bytes:
            raise _TooLarge(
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
