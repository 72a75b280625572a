"""Errors in the form that OpenAI's clients read."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from http import HTTPStatus

from starlette.responses import JSONResponse

from swift_ext.errors import RowError
from swift_ext.media.errors import without_content
from swift_ext.redaction import redact

logger = logging.getLogger("swift_ext")

OPENAI_CODES = {"too_long": "context_length_exceeded"}
"""The causes for which clients know another name."""


@dataclass(eq=False)
class ApiError(Exception):
    """Why a request gets no reply. `param` is the field at fault, and `code` a stable name for the cause."""

    message: str
    status: int = HTTPStatus.BAD_REQUEST
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> ApiError:
        """What a client is told of any error. The rest of it goes to the server's log."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RowError):
            logger.info("A request was refused: %s", error)
            return cls(str(without_content(error)), code=OPENAI_CODES.get(error.cause, error.cause))
        logger.warning("A request failed.", exc_info=error)
        # This is how the engines refuse a setting or a prompt.
        if isinstance(error, ValueError):
            return cls(redact(str(error)))
        message = f"The server failed ({type(error).__name__}). Its log has the cause."
        return cls(message, HTTPStatus.INTERNAL_SERVER_ERROR)

    def body(self) -> dict[str, object]:
        """OpenAI's client reads `error`, and ms-swift's the other two keys."""
        kind = "invalid_request_error"
        if self.status == HTTPStatus.TOO_MANY_REQUESTS:
            kind = "rate_limit_error"
        elif self.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            kind = "server_error"
        message = self.message.encode(errors="backslashreplace").decode()
        error = {"message": message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error, "object": "error", "message": message}

    def response(self) -> JSONResponse:
        headers = {"Retry-After": "1"} if self.status == HTTPStatus.TOO_MANY_REQUESTS else None
        return JSONResponse(self.body(), self.status, headers)
