"""Run video and PDF jobs in child processes, where a deadline can stop native code and a crash costs one row.

`subprocess` starts them, as `multiprocessing` refuses to inside a loader's daemonic worker.
"""

from __future__ import annotations

import atexit
import os
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swift_ext.errors import RowError, SetupError
from swift_ext.media.source import Source
from swift_ext.media.video import wire
from swift_ext.settings import Settings

_MAX_IDLE = 8
_START_SECONDS = 120
_PROGRAM = """
import sys
sys.path[:] = sys.argv[3:]
from swift_ext.media.video.child import main
main(*map(int, sys.argv[1:3]))
"""


class _Child:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.channel, theirs = socket.socketpair()
        # An editable install may reach the package through an import hook rather than through sys.path.
        paths = [*map(str, sys.path), str(Path(__file__).parents[3])]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), str(self.owner), *paths],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )
        try:
            wire.receive(self.channel, time.monotonic() + _START_SECONDS)
        except (EOFError, OSError) as error:
            self.stop()
            raise SetupError(
                f"The decoding process did not start. Check that `{sys.executable} -c 'import av'` works."
            ) from error

    def stop(self) -> None:
        self.channel.close()
        if self.owner != os.getpid():
            # A fork's copy. Polling finds that the process is not ours, so that Popen forgets it quietly.
            self.process.poll()
            return
        self.process.kill()
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            # Stuck in the kernel, as on a dead network mount. Popen reaps it when it ends.
            return


# A deque's appends and pops are atomic, so threads need no lock that a fork could leave held.
_idle: deque[_Child] = deque()


def run(job: str, source: Source, arguments: tuple[object, ...], replies: int) -> Iterator[Any]:
    """The job's `replies` results. Time that the caller spends between them does not count towards the deadline."""
    limit = left = Settings.current().decode_timeout
    child = _take()
    finished = False
    try:
        for number in range(replies):
            deadline = None if left is None else time.monotonic() + left
            try:
                if number == 0:
                    wire.send(child.channel, (job, source, arguments), deadline)
                reply = wire.receive(child.channel, deadline)
            except TimeoutError:
                raise _timed_out(source.name, limit) from None
            except (EOFError, ConnectionError):
                raise _crashed(source.name) from None
            left = None if deadline is None else deadline - time.monotonic()
            # Hand the child back before the last result, as a caller need not ask for more after that.
            if isinstance(reply, RowError) or number == replies - 1:
                finished = True
                _give_back(child)
            if isinstance(reply, RowError):
                raise reply
            yield reply
    finally:
        if not finished:
            child.stop()


def stop_idle() -> None:
    while child := _pop_idle():
        child.stop()


def _take() -> _Child:
    while child := _pop_idle():
        if child.owner == os.getpid() and child.process.poll() is None:
            return child
        child.stop()
    return _Child()


def _pop_idle() -> _Child | None:
    try:
        return _idle.pop()
    except IndexError:
        return None


def _give_back(child: _Child) -> None:
    if len(_idle) < _MAX_IDLE:
        _idle.append(child)
    else:
        child.stop()


def _timed_out(name: str, limit: float | None) -> RowError:
    return RowError(
        "decode_timeout",
        f"Reading {name} took over {limit:g} seconds, and was stopped.",
        "Re-encode or shorten it, or raise SWIFT_EXT_DECODE_TIMEOUT.",
    )


def _crashed(name: str) -> RowError:
    return RowError(
        "decode_crashed",
        f"The decoder crashed, or was killed, while it read {name}.",
        "Re-encode the file, and check that the machine has memory to spare.",
    )


atexit.register(stop_idle)
os.register_at_fork(after_in_child=stop_idle)
