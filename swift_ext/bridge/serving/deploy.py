"""`swift deploy`: an error reaches the client as a message, and not as a broken connection."""

from __future__ import annotations

import json
import logging
from collections.abc import AsyncIterator
from functools import wraps
from http import HTTPStatus
from typing import Any

from fastapi.responses import StreamingResponse
from swift.pipelines.infer.deploy import SwiftDeploy

from swift_ext.bridge.patches import around, family_of
from swift_ext.errors import RowError

logger = logging.getLogger("swift_ext")


@around(SwiftDeploy, "_register_app")
def _report_errors(original: Any, self: Any) -> None:
    if family_of(self.args):
        complete = self.create_chat_completion

        @wraps(complete)
        async def reporting(*arguments: Any, **keywords: Any) -> Any:
            response = await complete(*arguments, **keywords)
            if isinstance(response, StreamingResponse):
                response.body_iterator = _ending_with_error(response.body_iterator)
            return response

        self.create_chat_completion = reporting
        self.app.add_exception_handler(
            RowError, lambda _, error: self.create_error_response(HTTPStatus.BAD_REQUEST, str(error))
        )
    original(self)


async def _ending_with_error(events: Any) -> AsyncIterator[str]:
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
