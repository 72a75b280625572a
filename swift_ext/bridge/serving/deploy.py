"""`swift deploy`, safe to leave running: a client reaches only what the operator allows, within limits."""

from __future__ import annotations

import json
import logging
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AbstractContextManager, nullcontext
from http import HTTPStatus
from typing import Any

from fastapi import Request
from fastapi.responses import StreamingResponse
from swift.infer_engine import InferRequest, RequestConfig
from swift.pipelines.infer.deploy import SwiftDeploy

from swift_ext.bridge.serving.admission import Admission
from swift_ext.bridge.serving.middleware import BoundedRequests
from swift_ext.bridge.serving.protocol import ChatRequest, CompletionRequest, EmbeddingRequest
from swift_ext.data.records import Record
from swift_ext.errors import RowError
from swift_ext.media.errors import without_content
from swift_ext.redaction import redact_urls

logger = logging.getLogger("swift_ext")

MAX_SEQUENCES = 128
"""The most replies or beams for one request, as in OpenAI's API. Each takes a copy of the prompt's memory."""


class DeployPipeline(SwiftDeploy):
    """Guards every route, answers a bad request with status 400, and ends a stream that fails with an error event."""

    def _register_app(self) -> None:
        settings = self.template.settings
        self.admission = Admission(self.template, settings)
        self.app.add_middleware(BoundedRequests, settings.max_request_bytes, settings.max_text_bytes)
        super()._register_app()

    def _post_process(self, request_info: Record, response: object, return_cmpl_response: bool = False) -> object:
        """Keep the credentials in a request's URLs out of `--result_path`."""
        request_info["infer_request"] = redact_urls(request_info["infer_request"])
        return super()._post_process(request_info, response, return_cmpl_response)

    @staticmethod
    def _prepare_request_media(infer_request: InferRequest) -> AbstractContextManager[InferRequest]:
        """Do nothing. ms-swift checks and fetches the spellings that it knows, and `Admission` covers them all."""
        return nullcontext(infer_request)

    async def infer_async(self, request: InferRequest, config: RequestConfig, **options: object) -> object:
        """Answer one conversation, for any route."""
        if max(config.n, config.num_beams, config.best_of or 1) > MAX_SEQUENCES:
            raise RowError("too_large", f"n, best_of and num_beams may be at most {MAX_SEQUENCES}.", "Ask for fewer.")
        try:
            if self.args.infer_backend == "transformers":
                await self.admission.plan_ahead(request)
            return await self.infer_engine.infer_async(request, config, **options)
        except RowError as error:
            # The cause stays in the traceback, which only the server's log gets.
            raise without_content(error) from error

    async def create_chat_completion(
        self, request: ChatRequest, raw_request: Request, *, return_cmpl_response: bool = False
    ) -> Any:
        response = await super().create_chat_completion(request, raw_request, return_cmpl_response=return_cmpl_response)
        if isinstance(response, StreamingResponse):
            response.body_iterator = _ending_with_error(response.body_iterator)
        return response

    async def create_completion(self, request: CompletionRequest, raw_request: Request) -> Any:
        chat = ChatRequest.from_cmpl_request(request)
        return await self.create_chat_completion(chat, raw_request, return_cmpl_response=True)

    async def create_embedding(self, request: EmbeddingRequest, raw_request: Request) -> Any:
        return await self.create_completion(request, raw_request)

    async def infer_handler(self, raw_request: Request) -> Any:
        """ms-swift's route for batches, which builds its requests from JSON that nothing has validated."""
        try:
            return await super().infer_handler(raw_request)
        except (AssertionError, AttributeError, TypeError, ValueError) as error:
            logger.info("A batch was refused.", exc_info=True)
            return self.create_error_response(HTTPStatus.BAD_REQUEST, str(error))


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
        message = str(without_content(error) if isinstance(error, RowError) else error) or type(error).__name__
        described = {"message": message, "type": "invalid_request_error" if bad_row else "server_error"}
        yield f"data: {json.dumps({'object': 'error', 'message': message, 'error': described})}\n\n"
