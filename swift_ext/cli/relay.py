"""Reads a job's output: all of it goes to a log file, and what a person needs goes to the terminal."""

from __future__ import annotations

import io
import os
import re
import shutil
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import IO, TextIO

from swift_ext.launch import Event
from swift_ext.redaction import redact

PIECE = re.compile(rb"[^\r\n]+\n?|\n")
"""A line, or one drawing of a progress bar."""
BAR = re.compile(r".*?\[\d+:[\d:]+(<[\d:?]+)?, [^\]]*(/s|s/\w+)[^\]]*\](\x1b\[A)*")
"""A tqdm bar, up to its closing `[00:12<00:30, 2.5it/s]`. Other output may follow on the same line."""
METRICS = re.compile(r"\{'.*'global_step/max_steps': .*\}")
METRIC = re.compile(r"'([^']+)': '?([^,'}]*)")
MINOR_METRICS = re.compile("runtime|per_second|elapsed_time|remaining_time|train_speed|total_flos|_share|_seconds")
CAUSE = re.compile(r"(\[rank\d+\]: )?(?P<cause>[\w.]*(?<!ChildFailed)(Error|Exception): .+)|\S+: error: (?P<usage>.+)")
LAUNCHER_WARNING = "[WARNING:swift] "
"""ms-swift's launcher loads no plugin, so its warnings come as text and not as events."""
CLEAR_LINE = "\r\x1b[K"
SECONDS_BETWEEN_BARS = 30
"""Where the output is a file, in which a bar cannot be redrawn."""


class Relay:
    """The log starts as a temporary file, and moves to the output folder once the job has chosen that."""

    def __init__(self, terminal: TextIO, show_all: bool, log_name: str) -> None:
        self.terminal, self.show_all, self.log_name = terminal, show_all, log_name
        descriptor, name = tempfile.mkstemp(prefix="swift-ext-", suffix=".log")
        self.log_path, self._log = Path(name), os.fdopen(descriptor, "wb", buffering=0)
        self._moved = self._job_started = False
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
            self._show(f"swift-ext: The job failed. {self._explanation(status)}\nThe whole log is in {self.log_path}")
        if not self._moved and (explained or not status):
            self.log_path.unlink()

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
        self._log.write(f"{line}\n".encode())
        self._tail.append(line[:300])
        if cause := CAUSE.fullmatch(line):
            self._cause = cause["cause"] or cause["usage"]
        if self.show_all:
            self._show(line)
        elif metrics := METRICS.search(line):
            self._show(describe_metrics(metrics[0]))
        elif not self._job_started and line.startswith(LAUNCHER_WARNING):
            self._say(f"Warning: {line.removeprefix(LAUNCHER_WARNING)}")
        self._job_started |= line.startswith("run sh: ")

    def _take_bar(self, bar: str) -> None:
        due = time.monotonic() - self._bar_time > SECONDS_BETWEEN_BARS
        if self.terminal.isatty():
            self._draw_bar(bar)
        elif bar.startswith("Train: 100%") or (due and "[00:00" not in bar):
            self._bar_time = time.monotonic()
            self._say(bar, identity=bar.partition("[")[0])

    def _handle(self, event: Event) -> None:
        if event.kind == "output_dir":
            self._move_log(Path(event.text, self.log_name))
        elif event.kind == "say" and not self.show_all:
            self._say(event.text)
        elif event.kind in ("error", "crash") and not (self._failure and self._failure.kind in ("error", event.kind)):
            # The first rank to fail knows why. The others only lose their connection to it.
            self._failure = event

    def _move_log(self, path: Path) -> None:
        log = path.open("ab", buffering=0)
        log.write(self.log_path.read_bytes())
        self._log.close()
        self.log_path.unlink()
        self.log_path, self._log, self._moved = path, log, True
        self._show(f"The whole log goes to {path}")

    def _say(self, text: str, identity: str = "") -> None:
        """Show a message once, though every rank may send it."""
        if (identity or text) not in self._said:
            self._said.append(identity or text)
            self._show(text)

    def _show(self, text: str) -> None:
        if "100%|" in self._bar:
            self._draw_bar("")
        print(f"{CLEAR_LINE if self._bar else ''}{text}\n{self._bar}", end="", file=self.terminal, flush=True)

    def _draw_bar(self, bar: str) -> None:
        bar = bar[: shutil.get_terminal_size().columns - 1]
        if bar != self._bar:
            self._bar = bar
            print(CLEAR_LINE + self._bar, end="", file=self.terminal, flush=True)


def describe_metrics(printed: str) -> str:
    """The dictionary that the trainer prints at a logging step, as one short line."""
    metrics = dict(METRIC.findall(printed))
    step = metrics.pop("global_step/max_steps")
    shown = (f"{name} {_rounded(value)}" for name, value in metrics.items() if not MINOR_METRICS.search(name))
    return "  ".join([f"step {step}", *shown])


def _rounded(value: str) -> str:
    try:
        return f"{float(value):.4g}"
    except ValueError:
        return value
