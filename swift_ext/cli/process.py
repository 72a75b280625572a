"""Runs a job's processes, and stops them all at SIGTERM or Ctrl-C.

A job is ms-swift's launcher, which passes no signal on, and beneath it the trainer, or torchrun and its ranks.
"""

from __future__ import annotations

import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import IO, NoReturn

import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
GRACE_SECONDS = 60
"""How long a job that handles SIGTERM may take to end, such as one that saves a checkpoint first."""


class Stopped(BaseException):
    """The user or a scheduler asked for the job to stop."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)


def run(line: Sequence[str], environment: Mapping[str, str], read: Callable[[IO[bytes]], None] | None) -> int:
    """Run `line` to its end, and return its exit status. `read` gets all its output; without it the terminal does."""
    pipe, errors = (subprocess.PIPE, subprocess.STDOUT) if read else (None, None)
    # The job inherits this, so Ctrl-C reaches it only through `_stop`, and not as a traceback in every process.
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    launcher = subprocess.Popen(line, env=environment, stdout=pipe, stderr=errors)
    signal.signal(signal.SIGINT, interrupt)
    reader = threading.Thread(target=read, args=[launcher.stdout], daemon=True)
    with _handling_signals(_raise_stopped):
        try:
            reader.start()
            return launcher.wait()
        except Stopped:
            _stop(launcher)
            raise
        finally:
            # A process that the job left behind may hold the pipe open.
            reader.join(timeout=10)


@contextmanager
def killing_children_at_signal() -> Iterator[None]:
    """For a command that starts jobs by itself, and keeps nothing of an unfinished one."""

    def kill(number: int, frame: FrameType | None) -> NoReturn:
        send(psutil.Process().children(recursive=True), signal.SIGKILL)
        raise Stopped(number)

    with _handling_signals(kill):
        yield


@contextmanager
def _handling_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    earlier = {number: signal.signal(number, handler) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, earlier[number])


def _raise_stopped(number: int, frame: FrameType | None) -> NoReturn:
    raise Stopped(number)


def _stop(launcher: subprocess.Popen[bytes]) -> None:
    """Ask the job to end, and kill what is left once it has, or after the grace time or a second signal."""
    everything: list[psutil.Process] = []
    with suppress(Stopped, psutil.NoSuchProcess, subprocess.TimeoutExpired):
        launcher.send_signal(signal.SIGSTOP)  # so that it starts nothing after the count
        everything = psutil.Process(launcher.pid).children(recursive=True)
        # Loader workers get no signal yet: a trainer that ends in good order would take their end for a fault.
        if leaders := psutil.Process(launcher.pid).children():
            send(leaders, signal.SIGTERM)
            launcher.send_signal(signal.SIGCONT)
            launcher.wait(GRACE_SECONDS)
    send(everything, signal.SIGKILL)
    launcher.kill()
    launcher.wait()


def send(processes: Sequence[psutil.Process], number: signal.Signals) -> None:
    """Signal those of `processes` that still run."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
