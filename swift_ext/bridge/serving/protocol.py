"""The bodies that the server takes: ms-swift's, with their media left as the client wrote it.

ms-swift's own classes read local files whole while they are parsed, before any limit applies.
"""

from __future__ import annotations

from dataclasses import dataclass

from swift.infer_engine import protocol


class _MediaAsWritten:
    @staticmethod
    def to_base64(mm_data: str) -> str:
        return mm_data

    def convert_to_base64(self) -> None:
        """Leave the content parts alone. ms-swift's walk over them also fails on a turn with no content."""


@dataclass
class ChatRequest(_MediaAsWritten, protocol.ChatCompletionRequest):
    max_completion_tokens: int | None = None
    """OpenAI's newer name for `max_tokens`, which it overrides."""

    def __post_init__(self) -> None:
        try:
            super().__post_init__()
        except (KeyError, TypeError):
            raise ValueError('tool_choice and each tool must hold {"function": {"name": ...}}.') from None
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens


@dataclass
class CompletionRequest(_MediaAsWritten, protocol.CompletionRequest):
    pass


@dataclass
class EmbeddingRequest(_MediaAsWritten, protocol.EmbeddingRequest):
    pass
