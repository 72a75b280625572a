"""The decoding process: it serves jobs, one at a time, for as long as its parent lives."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from swift_ext.errors import RowError
from swift_ext.media import errors
from swift_ext.media.image import pdf
from swift_ext.media.source import Source
from swift_ext.media.video import wire
from swift_ext.media.video.sample import sample
from swift_ext.media.video.scan import scan

_JOBS: dict[str, Callable[..., Iterator[object]]] = {
    "scan": scan,
    "sample": sample,
    "pdf_sizes": pdf.sizes_job,
    "pdf_page": pdf.page_job,
}


def main(descriptor: int, parent: int) -> None:
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    with socket.socket(fileno=descriptor) as channel, suppress(EOFError, ConnectionError):
        wire.send(channel, "ready")
        while True:
            _serve(channel, *wire.receive(channel))


def _serve(channel: socket.socket, job: str, source: Source, arguments: tuple[object, ...]) -> None:
    for reply in _replies(job, source, arguments):
        wire.send(channel, reply)


def _replies(job: str, source: Source, arguments: tuple[object, ...]) -> Iterator[object]:
    try:
        yield from _JOBS[job](source, *arguments)
    except RowError as error:
        yield error
    except Exception as error:  # PyAV raises plain Python errors too, over values that it finds in a file.
        yield errors.damaged(source.name, repr(error))


def _follow(parent: int) -> None:
    """Exit with the parent, even from inside FFmpeg. Linux's own signal for this follows a thread, not a process."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)
