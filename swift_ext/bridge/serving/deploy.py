"""`swift deploy`: an error reaches the client as a message, and not as a broken connection."""

from __future__ import annotations

import json
import logging
from collections.abc import AsyncIterable, AsyncIterator
from http import HTTPStatus
from typing import Any

from fastapi import Request
from fastapi.responses import StreamingResponse
from swift.infer_engine.protocol import ChatCompletionRequest
from swift.pipelines.infer.deploy import SwiftDeploy

from swift_ext.errors import RowError

logger = logging.getLogger("swift_ext")


class DeployPipeline(SwiftDeploy):
    """Answers a bad request with status 400, and ends a stream that fails with an error event."""

    def _register_app(self) -> None:
        self.app.add_exception_handler(
            RowError, lambda _, error: self.create_error_response(HTTPStatus.BAD_REQUEST, str(error))
        )
        super()._register_app()

    async def create_chat_completion(
        self, request: ChatCompletionRequest, raw_request: Request, *, return_cmpl_response: bool = False
    ) -> Any:
        response = await super().create_chat_completion(request, raw_request, return_cmpl_response=return_cmpl_response)
        if isinstance(response, StreamingResponse):
            response.body_iterator = _ending_with_error(response.body_iterator)
        return response


async def _ending_with_error(
    events: AsyncIterable[str | bytes | memoryview],
) -> AsyncIterator[str | bytes | memoryview]:
    """The status line has been sent by now. OpenAI's client reads `error`, and ms-swift's the other two keys."""
    try:
        async for event in events:
            yield event
    except Exception as error:
        bad_row = isinstance(error, RowError)
        logger.warning("A stream ended with an error: %s", error, exc_info=not bad_row)
        message = str(error) or type(error).__name__
        described = {"message": message, "type": "invalid_request_error" if bad_row else "server_error"}
        yield f"data: {json.dumps({'object': 'error', 'message': message, 'error': described})}\n\n"
