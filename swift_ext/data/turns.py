"""Writes a conversation's reasoning as its chat format does, and finds the sequences that teach it as it is served.

A turn is all that the assistant writes in one go: its reasoning, its text and its calls.
"""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from swift_ext.data.messages import CLOSE, OPEN, REPLY_ROLES, parse_call, with_reasoning
from swift_ext.data.records import Message
from swift_ext.errors import RowError
from swift_ext.families.spec import ChatFormat

MOST_SEQUENCES = 256
"""For one row. Each holds all the turns before it, so their tokens grow with the square of their number."""

Place = Literal["history", "step", "last"]
"""Before the user's last message, after it, or at the very end of the conversation."""


def turns_of(messages: Sequence[Message]) -> list[slice]:
    """Where each of the assistant's turns is."""
    turns, start = [], 0
    for is_reply, run in groupby(messages, key=lambda message: message["role"] in REPLY_ROLES):
        stop = start + len(list(run))
        if is_reply:
            turns.append(slice(start, stop))
        start = stop
    return turns


def has_reasoning(messages: Sequence[Message]) -> bool:
    """Whether any reply reasons. An empty block is no reasoning."""
    for message in messages:
        if message["role"] == "assistant" and isinstance(message["content"], str):
            reasoning, closed, _ = message["content"].partition(CLOSE)
            if closed and reasoning.replace(OPEN, "").strip():
                return True
    return False


def takes_loss(turn: Sequence[Message], by_default: bool = True) -> bool:
    """Whether any of the turn is taught. `by_default` holds for a message with no `loss` of its own."""
    return any(by_default if message.get("loss") is None else message["loss"] for message in turn)


def check_reasoning(messages: Sequence[Message]) -> None:
    """Refuse a taught turn of which a thinking model's template would drop some text, or that never answers."""
    remedy = f"Write the reply as {OPEN}reasoning{CLOSE}answer, with each tag once."
    for turn in filter(takes_loss, (messages[place] for place in turns_of(messages))):
        texts = [message["content"] for message in turn if message["role"] == "assistant"]
        if not all(isinstance(text, str) for text in texts):
            continue
        before, closed, answer = "".join(texts).strip().partition(CLOSE)
        if not closed and before.startswith(OPEN):
            raise RowError("bad_reasoning", f"A reply's reasoning has no {CLOSE}, so it may have been cut off.", remedy)
        if CLOSE in answer:
            raise RowError("bad_reasoning", f"A reply has {CLOSE} twice.", remedy)
        if closed and OPEN in before and not before.startswith(OPEN):
            raise RowError("bad_reasoning", f"A reply has text before its {OPEN}.", remedy)
        if closed and not answer and turn[-1]["role"] != "tool_call":
            raise RowError("empty_reply", "A reply has nothing after its reasoning.", "Write the answer.")


@dataclass(frozen=True)
class TurnWriter:
    """Writes the assistant's turns in one chat format, under one row's options."""

    chat_format: ChatFormat
    preserve_thinking: bool | None = None
    """Whether history keeps its reasoning. None leaves that to the format."""
    adds_empty_block: bool = True

    @property
    def drops_reasoning(self) -> bool:
        return self.chat_format.drops_reasoning if self.preserve_thinking is None else not self.preserve_thinking

    @property
    def rewrites_turns(self) -> bool:
        """Whether a turn may read otherwise once the conversation has gone on."""
        return self.drops_reasoning or (self.chat_format.thinks and not self._blocks_every_step)

    @property
    def _blocks_every_step(self) -> bool:
        return self.chat_format.blocks_every_step or bool(self.preserve_thinking)

    def write(self, messages: Sequence[Message]) -> list[Message]:
        """The conversation with each turn as the format has it in that place."""
        last_query = max(_queries(messages), default=-1)
        written: list[Message] = []
        done = 0
        for turn in turns_of(messages):
            written += messages[done : turn.start]
            written += self._write_turn(messages[turn], _place(turn, last_query, len(messages)))
            done = turn.stop
        return [*written, *messages[done:]]

    def sequences(self, messages: list[Message], only_last: bool) -> list[list[Message]]:
        """Conversations that together teach each turn once, after the very prompt that a server would give it.

        With `only_last`, a turn before the last is taught only if it asks for a loss itself.
        """
        turns = turns_of(messages)
        taught = [turn for turn in turns if takes_loss(messages[turn], not only_last or turn.stop == len(messages))]
        if not self.rewrites_turns or not taught:
            return [messages]
        queries = _queries(messages)
        later_ends = [turn.stop for turn in taught[1:]] + [len(messages)]
        ends = [
            turn.stop
            for turn, later_end in zip(taught, later_ends, strict=True)
            if self._changes(messages, queries, turn, later_end)
        ]
        if taught[-1].stop not in ends:
            ends.append(len(messages))
        if len(ends) > MOST_SEQUENCES:
            detail = f"The row's turns need {len(ends)} sequences, and the limit is {MOST_SEQUENCES}."
            raise RowError("too_large", detail, "Split the row, or give --preserve_thinking true.")
        return [
            [*map(_without_loss, messages[:start]), *messages[start:end]]
            for start, end in zip([0, *ends], ends, strict=False)
        ]

    def _changes(self, messages: list[Message], queries: list[int], turn: slice, later_end: int) -> bool:
        """Whether the conversation up to `turn` reads otherwise once it has gone on to `later_end`."""
        asked = bisect_left(queries, turn.stop)
        if later_end == turn.stop:
            return False
        if asked == bisect_left(queries, later_end):
            return self._write_turn(messages[turn], "last") != self._write_turn(messages[turn], "step")
        exchange = messages[queries[asked - 1] if asked else 0 : turn.stop]
        return self.write(exchange) != self.write([*exchange, messages[queries[asked]]])[:-1]

    def _write_turn(self, given: Sequence[Message], place: Place) -> list[Message]:
        turn = [self._spelled(message) for message in given]
        turn = [message for message in turn if message["content"] is not None] or turn
        if turn[0]["role"] == "tool_call":
            turn.insert(0, {**turn[0], "role": "assistant", "content": ""})
        if not all(isinstance(message["content"], str) for message in turn):
            return turn  # Sampled tokens stay as they were sampled.
        is_dropped = place == "history" and self.drops_reasoning
        # The reasoning may run over several messages, as when its start takes no loss.
        while is_dropped and len(turn) > 1 and turn[1]["role"] == "assistant" and _is_open(turn[0]["content"]):
            turn[:2] = [{**turn[1], "content": turn[0]["content"] + turn[1]["content"]}]
        text, answer = self._write_text(turn[0]["content"], place, is_dropped)
        turn[0]["content"] = text
        for message, following in zip(turn, turn[1:], strict=False):
            if (message["role"], following["role"]) == ("assistant", "tool_call") and (
                answer or message is not turn[0]
            ):
                message["content"] += self.chat_format.before_calls
        return turn if text or len(turn) == 1 else turn[1:]

    def _write_text(self, text: str, place: Place, is_dropped: bool) -> tuple[str, str]:
        """A turn's opening text as it is written, and the part of it that counts as the answer."""
        reasoning, answer = "", text
        if CLOSE in text:
            reasoning = text.partition(CLOSE)[0].split(OPEN, 1)[-1]
            reasoning = reasoning.strip() if self.chat_format.trims_turns else reasoning.strip("\n")
            answer = text.rpartition(CLOSE)[2].lstrip("\n")
        if is_dropped:
            return answer, answer
        if not self.chat_format.thinks or _is_open(text) or not (self.adds_empty_block or CLOSE in text):
            return text, text
        if reasoning or place == "last" or self._blocks_every_step:
            return with_reasoning(reasoning, answer), answer
        return answer, answer

    def _spelled(self, message: Message) -> Message:
        """A copy of the message. A call's arguments are spelled as the format spells them."""
        if message["role"] != "tool_call" or not self.chat_format.python_literals:
            return dict(message)
        call = parse_call(message["content"])
        if not isinstance(call["arguments"], dict):
            detail = f"The arguments of {call['name']:.60} have no names, which this model's calls need."
            raise RowError("bad_tool_call", detail, 'Write them as {"name": value}.')
        for name, value in call["arguments"].items():
            if value is None or isinstance(value, bool):
                call["arguments"][name] = str(value)
        return {**message, "content": json.dumps(call, ensure_ascii=False)}


def _queries(messages: Sequence[Message]) -> list[int]:
    """Where the user speaks. A tool's response that is written out as a user's message does not count."""
    places = []
    for place, message in enumerate(messages):
        text = str(message["content"]).strip()
        if message["role"] == "user" and not (text.startswith("<tool_response>") and text.endswith("</tool_response>")):
            places.append(place)
    return places


def _place(turn: slice, last_query: int, length: int) -> Place:
    if turn.start < last_query:
        return "history"
    return "last" if turn.stop == length else "step"


def _is_open(text: str) -> bool:
    return text.startswith(OPEN) and CLOSE not in text


def _without_loss(message: Message) -> Message:
    return {**message, "loss": False} if message["role"] in REPLY_ROLES else message
