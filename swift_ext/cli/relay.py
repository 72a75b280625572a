"""Reads a job's output: all of it goes to a log file, and what a person needs goes to the terminal."""

from __future__ import annotations

import io
import os
import re
import shutil
import tempfile
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO, TextIO

from swift_ext.launch import Event
from swift_ext.redaction import redact

PIECE = re.compile(rb"[^\r\n]+\n?|\n")
"""A line, or one drawing of a progress bar."""
BAR = re.compile(r".*?\[\d+:[\d:]+(<[\d:?]+)?, [^\]]*(/s|s/\w+)[^\]]*\](\x1b\[A)*")
"""A tqdm bar, up to its closing `[00:12<00:30, 2.5it/s]`. Other output may follow on the same line."""
CAUSE = re.compile(r"(\[rank\d+\]: )?(?P<cause>[\w.]*(?<!ChildFailed)(Error|Exception): .+)|\S+: error: (?P<usage>.+)")
CLEAR_LINE = "\r\x1b[K"
SECONDS_BETWEEN_BARS = 30
"""Where the output is a file, in which a bar cannot be redrawn."""


class Relay:
    """The log starts as a temporary file, and moves to the output folder once the job has chosen that."""

    def __init__(self, terminal: TextIO, show_all: bool, log_name: str) -> None:
        self.terminal, self.show_all, self.log_name = terminal, show_all, log_name
        self.log_path: Path | None = None
        self._log: IO[bytes] = io.BytesIO()
        with suppress(OSError):
            descriptor, name = tempfile.mkstemp(prefix="swift-ext-", suffix=".log")
            self.log_path, self._log = Path(name), os.fdopen(descriptor, "r+b", buffering=0)
        self._moved = self._log_failed = False
        self._failure: Event | None = None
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

    def finish(self, status: int | None) -> None:
        """Say why the job failed, if it did. The status is None for a job that was stopped."""
        self._log.close()
        self._draw_bar("")
        explained = self._failure is not None and self._failure.kind == "error"
        if status and self._failure and explained:
            self._show(f"swift-ext: {self._failure.text}")
        elif status:
            self._show(f"swift-ext: The job failed. {self._explanation(status)}")
            if self.log_path and not self._log_failed:
                self._show(f"The whole log is in {self.log_path}")
        if self.log_path and not self._moved and (explained or not status):
            self.log_path.unlink(missing_ok=True)

    def _explanation(self, status: int) -> str:
        if self._failure:
            return self._failure.text
        # ms-swift's launcher hands on -9 as 247.
        if status in (-9, 247):
            return "It was killed (SIGKILL), as the system does when memory runs out."
        return self._cause or "\n".join([f"Its exit status was {status}, and its last lines were:", *self._tail])

    def _take(self, piece: str) -> None:
        text, event = Event.split(piece)
        text = redact(text)
        if bar := BAR.match(text):
            self._take_bar(bar[0].replace("\x1b[A", ""))
            text = text[bar.end() :]
        if text.strip():
            self._take_line(text.removesuffix("\n"))
        if event:
            self._handle(event)

    def _take_line(self, line: str) -> None:
        self._write_log(f"{line}\n".encode())
        self._tail.append(line[:300])
        if cause := CAUSE.fullmatch(line):
            self._cause = cause["cause"] or cause["usage"]
        if self.show_all:
            self._show(line)

    def _take_bar(self, bar: str) -> None:
        due = time.monotonic() - self._bar_time > SECONDS_BETWEEN_BARS
        if self.terminal.isatty():
            self._draw_bar(bar)
        elif bar.startswith("Train: 100%") or (due and "[00:00" not in bar):
            self._bar_time = time.monotonic()
            self._say(bar, identity=bar.partition("[")[0])

    def _handle(self, event: Event) -> None:
        if event.kind == "output_dir" and not self._moved:
            self._move_log(Path(event.text, self.log_name))
        elif event.kind == "say" and not self.show_all:
            self._say(event.text)
        elif event.kind in ("error", "crash") and not (self._failure and self._failure.kind in ("error", event.kind)):
            # The first rank to fail knows why. The others only lose their connection to it.
            self._failure = event

    def _move_log(self, path: Path) -> None:
        try:
            log = path.open("ab", buffering=0)
        except OSError as error:
            self._report_log_failure(path, error)
            return
        self._log.seek(0)
        so_far = self._log.read()
        self._log.close()
        if self.log_path:
            self.log_path.unlink(missing_ok=True)
        self.log_path, self._log, self._moved = path, log, True
        self._show(f"The whole log goes to {path}")
        self._write_log(so_far)

    def _write_log(self, lines: bytes) -> None:
        """Were this to raise, nobody would read the job's output, and the job would end at its next line."""
        try:
            self._log.write(lines)
        except OSError as error:
            self._report_log_failure(self.log_path, error)

    def _report_log_failure(self, path: Path | None, error: OSError) -> None:
        if self._log_failed:
            return
        self._log_failed = True
        self._show(f"Warning: {path} cannot be written ({error.strerror}), so it will lack lines. The job goes on.")

    def _say(self, text: str, identity: str = "") -> None:
        """Show a message once, though every rank may send it."""
        if (identity or text) not in self._said:
            self._said.append(identity or text)
            self._show(text)

    def _show(self, text: str) -> None:
        if "100%|" in self._bar:
            self._draw_bar("")
        self._print(f"{CLEAR_LINE if self._bar else ''}{text}\n{self._bar}")

    def _draw_bar(self, bar: str) -> None:
        bar = bar[: shutil.get_terminal_size().columns - 1]
        if bar != self._bar:
            self._bar = bar
            self._print(CLEAR_LINE + self._bar)

    def _print(self, text: str) -> None:
        # A terminal whose connection has dropped fails too.
        with suppress(OSError):
            print(text, end="", file=self.terminal, flush=True)
