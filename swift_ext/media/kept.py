"""Keeps a run's downloads on disk, so that planning, every epoch, worker and rank share one fetch of each URL."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from swift_ext.outputs import whole_file

_HANDED_ON = "SWIFT_EXT_RUN_DOWNLOADS"
"""No setting: it tells the run's own child processes how many bytes to leave free, and the folder."""


@contextmanager
def keeping_downloads(folder: str | os.PathLike[str] | None = None, owner: bool = True) -> Iterator[None]:
    """Within the block, a URL is fetched once. The files lie in `folder`, or in a temporary one.

    They take at most half of the disk's free space. Of the processes that share a folder, the `owner` empties it.
    """
    with ExitStack() as stack:
        if folder is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="swift-ext-", ignore_cleanup_errors=True))
        elif owner:
            shutil.rmtree(folder, ignore_errors=True)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        path = Path(folder).absolute()
        existing = next(each for each in (path, *path.parents) if each.exists())
        os.environ[_HANDED_ON] = f"{shutil.disk_usage(existing).free // 2}:{path}"
        stack.callback(lambda: os.environ.pop(_HANDED_ON, None))
        yield


def fetch_once(url: str, fetch: Callable[[], bytes]) -> bytes:
    """What `fetch` gives, or gave to any process of this run. A disk that fails costs only another fetch."""
    spare, _, folder = os.environ.get(_HANDED_ON, "").partition(":")
    if not folder:
        return fetch()
    # By its hash, since a URL may hold a signature.
    path = Path(folder, hashlib.sha256(url.encode(errors="surrogatepass")).hexdigest())
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(path.open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Closing would not unlock it while a process that another thread has forked holds a copy.
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            if kept := path.read_bytes():
                return kept
        data = fetch()
        with suppress(OSError):
            if shutil.disk_usage(folder).free - len(data) > int(spare):
                with whole_file(path) as staged:
                    staged.write_bytes(data)
        return data
