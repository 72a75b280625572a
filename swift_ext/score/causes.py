"""Finds why a server differs from training, by asking both sides simpler and simpler forms of a row."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from swift_ext.bridge.serving.batches import Output
from swift_ext.bridge.serving.checkpoints import CheckpointSettings
from swift_ext.bridge.templates.question import Question
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.entries import as_list
from swift_ext.data.in_order import RowOrError
from swift_ext.data.records import Record
from swift_ext.errors import RowError
from swift_ext.score.asking import Asking
from swift_ext.score.client_rows import request_for
from swift_ext.score.endpoint import Endpoint

LARGEST_NOISE = 0.1
"""A rule of thumb for what 16-bit arithmetic does to a likely token's log-probability."""
MOST_MARKER_TOKENS = 2
"""A difference of this many tokens for each image is in the text around it."""
_TAGS = re.compile("<image>|<video>|<bbox>|<ref-object>")


def first_token_gap(served: Output, trained: Output) -> float | None:
    """The largest difference in log-probability among the server's likeliest first tokens. None if it gives none."""
    if not (served.first_token and trained.first_token):
        return None
    least = min(trained.first_token.values())
    gaps = []
    for token, value in served.first_token.items():
        # A part of a character has no text to be known by.
        if token and "\ufffd" not in token:
            gaps.append(abs(value - trained.first_token.get(token, min(least, value))))
    return max(gaps, default=None)


@dataclass(frozen=True)
class Diagnosis:
    """Each cause is a sentence or two, and begins with its name."""

    server: Endpoint
    asking: Asking
    member: CheckpointSettings

    @property
    def template(self) -> MediaTemplate:
        return self.asking.shared.template

    def of_lengths(self, unlike: Sequence[tuple[RowOrError, int]]) -> list[str]:
        """The causes for rows whose prompts have this many tokens more on the server. One row of each kind is tried."""
        examples = {}
        for row, excess in reversed(unlike):
            examples[tuple(bool(row.record.get(name)) for name in ("images", "videos", "tools"))] = row, excess
        causes: dict[str, str] = {}
        # A row with both kinds of media comes after those that tell them apart.
        for _, (row, excess) in sorted(examples.items(), key=lambda item: sum(item[0])):
            try:
                for name, text in self._causes(row, excess):
                    causes.setdefault(name, text)
            except RowError as error:
                causes.setdefault("unknown", f"A simpler form of {row.origin} cannot be asked: {error.message}")
        return [f"{name}. {text}" for name, text in causes.items()]

    def _causes(self, row: RowOrError, excess: int) -> Iterator[tuple[str, str]]:
        simpler = _without_media(row.record)
        rest = self._excess(simpler)
        if rest != excess:
            yield self._in_media(row, excess - rest)
        if rest and simpler["messages"][0]["role"] != "system":
            simpler = {**simpler, "messages": [{"role": "system", "content": "Be brief."}, *simpler["messages"]]}
            excess, rest = rest, self._excess(simpler)
            if rest != excess:
                trained = self.template.template_meta.default_system
                wanted = f"{trained!r:.200}" if trained else "none"
                yield "the system prompt", f"A row without one was trained with {wanted}, and the server has another."
        if rest and simpler.get("tools"):
            simpler = {**simpler, "tools": None}
            excess, rest = rest, self._excess(simpler)
            if rest != excess:
                yield "tools", "The server leaves them out of the prompt, or writes them in another way."
        if rest:
            yield self._in_text(simpler, rest)

    def _in_media(self, row: RowOrError, excess: int) -> tuple[str, str]:
        limits = self.template.preparer.limits
        count = sum(len(as_list(row.record.get(name))) for name in ("images", "videos"))
        found = f"The media of {row.origin} takes {abs(excess):,} tokens {'more' if excess > 0 else 'fewer'} there."
        if abs(excess) <= MOST_MARKER_TOKENS * count and not limits.max_pixels:
            return "the text around an image", f"{found} Serve with the command that `swift-ext export` prints."
        name = "frames" if row.record.get("videos") else "tiles" if limits.max_num else "image size"
        return name, f"{found} Give the server training's limits: {limits}."

    def _in_text(self, row: Record, excess: int) -> tuple[str, str]:
        options = row.get("chat_template_kwargs") or {}
        thinks = bool(options.get("enable_thinking", self.template.enable_thinking))
        flipped = {**row, "chat_template_kwargs": {**options, "enable_thinking": not thinks}}
        if self._length(flipped) - self._length(row) == excess:
            return "thinking", f"It is {'on' if thinks else 'off'} in training, and the other way on the server."
        return "the chat template", f"Even text alone differs by {abs(excess):,} tokens. Serve an export, with its own."

    def of_gap(self, row: RowOrError) -> str:
        """The cause where the lengths agree and the log-probabilities do not."""
        text_only = _without_media(row.record)
        question = Question.of(self.template, text_only)
        trained = self.asking.ask({self.member: [question]}, quiet=True)[self.member][question.key]
        served = self.server.ask({**request_for(text_only, self.template), "max_tokens": 1})
        gap = first_token_gap(served, trained) if isinstance(served, Output) and isinstance(trained, Output) else None
        if gap is not None and gap <= LARGEST_NOISE:
            return "the pixels. Text alone agrees, so the server resizes or reads media in another way than training."
        return "the weights. Text alone differs too: the server has another model, lacks the adapter, or is quantised."

    def _length(self, row: Record) -> int:
        return len(Question.of(self.template, row).plan)

    def _excess(self, row: Record) -> int:
        output = self.server.ask({**request_for(row, self.template), "max_tokens": 1})
        if isinstance(output, RowError):
            raise output
        return (output.prompt_tokens or 0) - self._length(row)


def _without_media(row: Record) -> Record:
    messages = []
    for message in row["messages"]:
        content = message["content"]
        messages.append({**message, "content": _TAGS.sub("", content) or "?"} if isinstance(content, str) else message)
    return {"messages": messages, **{name: row[name] for name in ("tools", "chat_template_kwargs") if name in row}}
