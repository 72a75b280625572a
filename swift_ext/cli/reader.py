"""Splits a command's output into lines, progress bars and events, and tells from them why it failed."""

from __future__ import annotations

import io
import re
import shutil
import time
from collections import deque
from contextlib import suppress
from typing import IO, TextIO

from swift_ext.launch import Event
from swift_ext.redaction import redact

PIECE = re.compile(rb"[^\r\n]+\n?|\n")
"""A line, or one drawing of a progress bar."""
BAR = re.compile(r".*?\[\d+:[\d:]+(<[\d:?]+)?, [^\]]*(/s|s/\w+)[^\]]*\](\x1b\[A)*")
"""A tqdm bar, up to its closing `[00:12<00:30, 2.5it/s]`. Other output may follow on the same line."""
CAUSE = re.compile(r"(\[rank\d+\]: )?(?P<cause>[\w.]*(?<!ChildFailed)(Error|Exception): .+)")
WRONG_USAGE = re.compile(r"(\S+\.py|swift-ext \w+|\S+ -m \S+): error: (?P<usage>.+)")
"""argparse's last line."""
CLEAR_LINE = "\r\x1b[K"
SECONDS_BETWEEN_BARS = 30
"""Where the output is a file, in which a bar cannot be redrawn."""


class OutputReader:
    """Draws the bars on `terminal`, and notes a failure. A subclass decides which lines and events to show."""

    def __init__(self, terminal: TextIO) -> None:
        self.terminal = terminal
        self.failure: Event | None = None
        """The failure that the command has reported, if any."""
        self.wrong_usage = ""
        self._cause = self._bar = ""
        self._bar_time = time.monotonic()
        self._tail: deque[str] = deque(maxlen=15)
        self._said: deque[str] = deque(maxlen=1000)

    def read(self, output: IO[bytes]) -> None:
        """Take in the output until it ends."""
        assert isinstance(output, io.BufferedReader)
        pending = b""
        with output:
            while chunk := output.read1():
                pieces = PIECE.findall(pending + chunk)
                ended = chunk.endswith((b"\r", b"\n")) or BAR.fullmatch(pieces[-1].decode(errors="replace").rstrip(" "))
                pending = b"" if ended else pieces.pop()
                for piece in pieces:
                    self._take(piece.decode(errors="replace"))
            self._take(pending.decode(errors="replace"))

    def explanation(self, status: int) -> str:
        """Why the command ended with `status`, as far as its output tells."""
        if self.failure:
            return self.failure.text
        # ms-swift's launcher hands on -9 as 247.
        if status in (-9, 247):
            return "It was killed (SIGKILL), as the system does when memory runs out."
        last_lines = "\n".join([f"Its exit status was {status}, and its last lines were:", *self._tail])
        return self.wrong_usage or self._cause or last_lines

    def _take(self, piece: str) -> None:
        text, event = Event.split(piece)
        # A nested bar moves the cursor up.
        text = redact(text).replace("\x1b[A", "")
        if bar := BAR.match(text):
            self.take_bar(bar[0])
            text = text[bar.end() :]
        if text.strip():
            self.take_line(text.removesuffix("\n"))
        if event:
            self.take_event(event)

    def take_line(self, line: str) -> None:
        self._tail.append(line[:300])
        if cause := CAUSE.fullmatch(line):
            self._cause = cause["cause"]
        elif usage := WRONG_USAGE.fullmatch(line):
            self.wrong_usage = usage["usage"]

    def take_bar(self, bar: str) -> None:
        due = time.monotonic() - self._bar_time > SECONDS_BETWEEN_BARS
        if self.terminal.isatty():
            self.draw_bar(bar)
        elif bar.startswith("Train: 100%") or (due and "[00:00" not in bar):
            self._bar_time = time.monotonic()
            self.say(bar, identity=bar.partition("[")[0])

    def take_event(self, event: Event) -> None:
        # The first rank to fail knows why. The others only lose their connection to it.
        if event.kind in ("error", "crash") and not (self.failure and self.failure.kind in ("error", event.kind)):
            self.failure = event

    def say(self, text: str, identity: str = "") -> None:
        """Show a message once, though every rank may send it."""
        if (identity or text) not in self._said:
            self._said.append(identity or text)
            self.show(text)

    def show(self, text: str) -> None:
        """Print `text` above the bar."""
        if "100%|" in self._bar:
            self.draw_bar("")
        self.write(f"{CLEAR_LINE if self._bar else ''}{text}\n{self._bar}")

    def draw_bar(self, bar: str) -> None:
        bar = bar[: shutil.get_terminal_size().columns - 1]
        if bar != self._bar:
            self._bar = bar
            self.write(CLEAR_LINE + self._bar)

    def write(self, text: str) -> None:
        # A terminal whose connection has dropped fails too.
        with suppress(OSError):
            print(text, end="", file=self.terminal, flush=True)
