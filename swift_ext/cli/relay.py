"""Relays a job's output: all of it goes to a log file, and what a person needs goes to the terminal."""

from __future__ import annotations

import io
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, TextIO

from swift_ext.cli.reader import OutputReader
from swift_ext.launch import Event


class Relay(OutputReader):
    """The log starts as a temporary file, and moves to the output folder once the job has chosen that."""

    def __init__(self, terminal: TextIO, show_all: bool, log_name: str) -> None:
        super().__init__(terminal)
        self.show_all, self.log_name = show_all, log_name
        self.log_path: Path | None = None
        self._log: IO[bytes] = io.BytesIO()
        with suppress(OSError):
            descriptor, name = tempfile.mkstemp(prefix="swift-ext-", suffix=".log")
            self.log_path, self._log = Path(name), os.fdopen(descriptor, "r+b", buffering=0)
        self._moved = self._log_failed = False

    def finish(self, status: int | None) -> None:
        """Say why the job failed, if it did. The status is None for a job that was stopped."""
        self._log.close()
        self.draw_bar("")
        explained = self.failure is not None and self.failure.kind == "error"
        if status and self.failure and explained:
            self.report(self.failure)
        elif status:
            text = f"The job failed. {self.explanation(status)}"
            if self.log_path and not self._log_failed:
                text += f"\nThe whole log is in {self.log_path}"
            self.report(Event("crash", text))
        if self.log_path and not self._moved and (explained or not status):
            self.log_path.unlink(missing_ok=True)

    def report(self, failure: Event) -> None:
        self.show(f"swift-ext: {failure.text}")

    def take_line(self, line: str) -> None:
        super().take_line(line)
        self._write_log(f"{line}\n".encode())
        if self.show_all:
            self.show(line)

    def take_event(self, event: Event) -> None:
        super().take_event(event)
        if event.kind == "output_dir" and not self._moved:
            self._move_log(Path(event.text, self.log_name))
        elif event.kind in ("say", "step", "checkpoint") and not self.show_all:
            self.say(event.text)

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
        self.show(f"The whole log goes to {path}")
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
        self.show(f"Warning: {path} cannot be written ({error.strerror}), so it will lack lines. The job goes on.")


class RelayToPython(Relay):
    """Passes the bars, the figures and a failure on to `swift_ext.api`, which shows them in its own way."""

    def take_bar(self, bar: str) -> None:
        self.write(f"{bar}\r")

    def take_event(self, event: Event) -> None:
        if event.kind in ("output_dir", "step", "checkpoint"):
            event.send()
        if event.kind not in ("step", "checkpoint"):
            super().take_event(event)

    def finish(self, status: int | None) -> None:
        if self.wrong_usage and not self.failure:
            self.failure = Event("error", self.wrong_usage)
        super().finish(status)

    def report(self, failure: Event) -> None:
        failure.send()
