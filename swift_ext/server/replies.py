"""Turns what an engine generates into the replies that OpenAI's API promises."""

from __future__ import annotations

import base64
import re
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from swift_ext.data.records import Record
from swift_ext.server.call_forms import with_typed_arguments

TOOL_CALL = "<tool_call>"
"""Opens a call in every family's format."""
_EMPTY_REASONING = re.compile(r"<think>\s*</think>\s*")


@dataclass
class Reply:
    """One reply, whole or as it grows: without an empty reasoning block, a stop sequence, or a tool call's text."""

    stops: Sequence[str] = ()
    most_calls: int | None = 0
    """How many tool calls the client takes. None for any number."""
    tools: Sequence[Record] = ()
    notation: str | None = None
    """The agent template that the calls are written in."""
    _held: str = ""
    """Text that what follows may yet take out of the reply."""
    _has_begun: bool = False
    _has_stopped: bool = False

    def choice(self, generated: Record, index: int) -> Record:
        """An engine's choice, or the next piece of a streamed one, as the client gets it."""
        key = "delta" if "delta" in generated else "message"
        message, reason = generated[key], generated["finish_reason"]
        calls = (message["tool_calls"] or [])[: self.most_calls]
        calls = [with_typed_arguments(call, self.tools, self.notation) for call in calls]
        text: str | None = self._release(message["content"] or "", is_last=reason is not None)
        if self._has_stopped:
            reason, calls = "stop", []
        elif reason and calls:
            reason = "tool_calls" if reason == "stop" else reason
            text = text or None
        elif reason:
            text = f"{text}{self._held}"
        if key == "delta":
            calls = [{**call, "index": number} for number, call in enumerate(calls)]
        for token in (generated["logprobs"] or {}).get("content", ()):
            token.setdefault("top_logprobs", [])
        message = {**message, "content": text, "tool_calls": calls or None}
        return {**generated, "index": index, key: message, "finish_reason": reason}

    def _release(self, piece: str, is_last: bool) -> str:
        """The text that is now certain to be in the reply."""
        self._held += piece
        if not self._has_begun:
            if not is_last and _may_become_empty_reasoning(self._held):
                return ""
            self._has_begun = True
            if empty := _EMPTY_REASONING.match(self._held):
                self._held = self._held[empty.end() :]
        if found := [self._held.index(stop) for stop in self.stops if stop in self._held]:
            self._has_stopped = True
            return self._held[: min(found)]
        end = len(self._held)
        openers = [] if self.most_calls == 0 else [TOOL_CALL]
        if openers and TOOL_CALL in self._held:
            end = self._held.index(TOOL_CALL)
        if not is_last:
            end = min([end, *(_start_of_unfinished(self._held, mark) for mark in (*self.stops, *openers))])
        text, self._held = self._held[:end], self._held[end:]
        return text


def _may_become_empty_reasoning(text: str) -> bool:
    return not text[:1].isspace() and "<think></think>".startswith("".join(text.split()))


def _start_of_unfinished(text: str, mark: str) -> int:
    """Where the end of `text` begins to spell `mark`. Its length if it does not."""
    for start in range(max(0, len(text) - len(mark) + 1), len(text)):
        if mark.startswith(text[start:]):
            return start
    return len(text)


def envelope(kind: str, model: str) -> Record:
    """The keys that a response, and every chunk of one stream, begins with. `kind` is its `object`."""
    prefix = "chatcmpl" if kind.startswith("chat") else "cmpl"
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def total_usage(usages: Iterable[Record]) -> Record:
    prompt = completion = 0
    for usage in usages:
        prompt += usage["prompt_tokens"]
        completion += usage["completion_tokens"]
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def text_choice(choice: Record, offset: int = 0) -> Record:
    """A chat choice in the older form of `/v1/completions`. `offset` is the length of the text streamed before."""
    logprobs: Record | None = None
    if choice["logprobs"]:
        logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token in choice["logprobs"]["content"]:
            logprobs["tokens"].append(token["token"])
            logprobs["token_logprobs"].append(token["logprob"])
            logprobs["top_logprobs"].append({other["token"]: other["logprob"] for other in token["top_logprobs"]})
            logprobs["text_offset"].append(offset)
            offset += len(token["token"])
    text = (choice.get("message") or choice["delta"])["content"]
    return {"index": choice["index"], "text": text, "finish_reason": choice["finish_reason"], "logprobs": logprobs}


def embeddings(model: str, responses: Sequence[Record], encoding: str = "float") -> Record:
    """One response for the engine's, each of which holds one vector."""
    data = []
    for index, response in enumerate(responses):
        vector = response["data"][0]["embedding"]
        if encoding == "base64":
            vector = base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()
        data.append({"object": "embedding", "index": index, "embedding": vector})
    tokens = sum(response["usage"]["prompt_tokens"] for response in responses)
    return {"object": "list", "model": model, "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
