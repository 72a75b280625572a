"""Runs one command in a process of its own, shows its progress, and raises its failure."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from swift_ext.api import notebook
from swift_ext.api.keywords import CommandLine
from swift_ext.api.rows import with_short_names
from swift_ext.cli import job, process
from swift_ext.cli.reader import OutputReader
from swift_ext.errors import ORIGIN_KEY, Origin, RowError, SetupError
from swift_ext.launch import PYTHON_MODULE, TRAINING_COMMANDS, Event, as_argument, refuse_windows

PROGRAM = (*PYTHON_MODULE, "swift_ext.api.child")


@dataclass
class Outcome:
    """What a command has told of its work."""

    status: int = 0
    folder: Path | None = None
    checkpoint: Path | None = None
    history: list[dict[str, float]] = field(default_factory=list)
    written: list[Path] = field(default_factory=list)


def call(line: CommandLine, scratch: str = "") -> Outcome:
    """Run `line` to its end. A mistake raises a `SetupError` or a `RowError`, any other failure a `RuntimeError`.

    `scratch` is a folder that is about to be deleted, so lines that point to it are not shown.
    """
    refuse_windows()
    listener = _Listener(scratch)
    if line.command in TRAINING_COMMANDS:
        for warning in job.override_warnings(line.config(), apart_from=line.variables):
            listener.show(warning)
    # In a session of its own, it gets an interrupt once: from here, and not from the terminal or Jupyter too.
    child = subprocess.Popen(
        [*PROGRAM, line.command, *line.words],
        env=_environment(line),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert child.stdin and child.stdout
    try:
        listener.read(child.stdout)
        listener.outcome.status = child.wait()
    except BaseException:
        _stop(child)
        if listener.outcome.folder:
            listener.show(f"Stopped. The checkpoints so far are in {as_argument(listener.outcome.folder)}")
        raise
    finally:
        child.stdin.close()
        listener.close()
    listener.raise_failure()
    return listener.outcome


def _environment(line: CommandLine) -> dict[str, str]:
    # A notebook's own backend for plots needs its kernel.
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "MPLBACKEND": "agg"}
    environment.update(line.variables)
    if "NPROC_PER_NODE" in environment and not {"NNODES", "MASTER_PORT"} & environment.keys():
        environment["MASTER_PORT"] = _free_port()
    return environment


def _free_port() -> str:
    """For the ranks to meet at. Another call's may be using torchrun's default."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Stop the command as Ctrl-C would. What is left after its grace time, or at a second interrupt, is killed."""
    everything: list[psutil.Process] = []
    with suppress(KeyboardInterrupt, ProcessLookupError, psutil.NoSuchProcess, subprocess.TimeoutExpired):
        everything = psutil.Process(child.pid).children(recursive=True)
        os.killpg(child.pid, signal.SIGINT)
        child.wait(process.GRACE_SECONDS + 15)
    process.send(everything, signal.SIGKILL)
    child.kill()
    child.wait()


class _Listener(OutputReader):
    """Shows the command's lines. In a notebook, one display takes the place of its bars and of the lines of losses."""

    def __init__(self, scratch: str) -> None:
        super().__init__(sys.stdout)
        self._scratch = scratch
        self.outcome = Outcome()
        self._display = notebook.Progress() if notebook.is_running() else None
        self._in_usage = self._has_finished = False

    def show(self, text: str) -> None:
        super().show(with_short_names(text))

    def take_line(self, line: str) -> None:
        super().take_line(line)
        # Before its error, argparse lists every flag.
        self._in_usage |= line.startswith("usage: ")
        if not self._in_usage and not (self._scratch and self._scratch in line):
            self.show(line)

    def take_bar(self, bar: str) -> None:
        if self._display:
            self._display.show_bar(bar)
        else:
            super().take_bar(bar)

    def take_event(self, event: Event) -> None:
        super().take_event(event)
        if event.kind == "output_dir":
            self.outcome.folder = Path(event.text).absolute()
        elif event.kind == "wrote":
            self.outcome.written.append(Path(event.text).absolute())
        elif event.kind == "finished":
            self._has_finished = True
        elif event.kind == "checkpoint":
            self._take_checkpoint(event)
        elif event.kind == "step":
            self._take_step(event)

    def _take_checkpoint(self, event: Event) -> None:
        """The event's further lines are commands for a shell."""
        self.show(event.text.partition("\n")[0])
        if event.data["path"]:
            self.outcome.checkpoint = Path(event.data["path"]).absolute()

    def _take_step(self, event: Event) -> None:
        self.outcome.history.append(event.data)
        if self._display:
            self._display.show_step(event.text, self.outcome.history)
        else:
            self.show(event.text)

    def close(self) -> None:
        self.draw_bar("")
        if self._display:
            self._display.close()

    def raise_failure(self) -> None:
        """Raise what the command has failed with. A status of 1 after its work is done is only a verdict."""
        if self._has_finished:
            return
        text = with_short_names(self.explanation(self.outcome.status))
        if self.failure and (row := self.failure.data):
            origin = Origin.of({ORIGIN_KEY: with_short_names(row["origin"])})
            raise RowError(row["cause"], with_short_names(row["detail"]), row["remedy"], origin)
        if self.failure.kind == "error" if self.failure else self.wrong_usage:
            raise SetupError(text)
        raise RuntimeError(text)
