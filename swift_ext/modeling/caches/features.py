"""A frozen tower's outputs on disk, shared by epochs, runs and ranks.

Format 1: `DIR/v1/KK/KEY.safetensors` holds the tensors `features` and `checksum`.
The features are a tower's, `[patches, width]`, or under keys of their own its projectors', `[n, tokens, hidden]`.
`DIR/v1/size` counts the bytes in use, and its lock keeps several processes under one cap.
"""

from __future__ import annotations

import fcntl
import hashlib
import logging
import os
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from swift_ext.outputs import whole_file

FORMAT = 1
MOST_PENDING_BYTES = 2**29
"""What may wait for the disk. It stays on the device until then."""

logger = logging.getLogger("swift_ext")


def tower_fingerprint(tensors: Iterable[tuple[str, Tensor]], description: str) -> str:
    """A hash of `description` and of a tower's named tensors. Under ZeRO-3 every rank must call this."""
    digest = hashlib.sha256(description.encode())
    for name, tensor in tensors:
        with _gathered(tensor):
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            digest.update(_bytes(tensor))
    return digest.hexdigest()


def _gathered(tensor: Tensor) -> AbstractContextManager[object]:
    if not hasattr(tensor, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters([tensor])


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _checksum(key: str, features: Tensor) -> int:
    return zlib.crc32(_bytes(features), zlib.crc32(f"{key} {features.dtype} {tuple(features.shape)}".encode()))


class FeatureCache:
    """Loader workers read it and the training process writes it. No fault of the disk stops training."""

    def __init__(self, folder: str | os.PathLike[str], tower: str, cap_bytes: int, projectors: str = "") -> None:
        """`tower` is a fingerprint. With one of the `projectors`, it is their output that is stored."""
        self.folder = Path(folder).expanduser().absolute() / f"v{FORMAT}"
        self.tower, self.projectors = tower, projectors
        self.cap_bytes = cap_bytes
        self._has_fallen_behind = False
        self._started = time.time()
        self._writing = True
        self._stale: list[tuple[float, int, Path]] | None = None
        self._writer: ThreadPoolExecutor | None = None
        self._pending: deque[tuple[Future[None], int]] = deque()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.folder.parent, self.tower, self.cap_bytes, self.projectors)

    def key(self, media_identity: str, projected: bool = False) -> str:
        """The name of the entry for this media under this tower, and if `projected`, these projectors."""
        model = f"{self.tower} {self.projectors}" if projected else self.tower
        return hashlib.sha256(f"{model} {media_identity}".encode()).hexdigest()

    def get(self, media_identity: str, projected: bool = False) -> Tensor | None:
        key = self.key(media_identity, projected)
        path = self._path(key)
        try:
            entry = load(path.read_bytes())
            if int(entry["checksum"]) != _checksum(key, entry["features"]):
                raise ValueError("its checksum is wrong")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, SafetensorError, KeyError, ValueError, RuntimeError) as error:
            logger.warning("The feature cache entry %s is damaged (%s), so it is computed again.", path, error)
            return None
        with suppress(OSError):
            os.utime(path)
        return entry["features"]

    def put(self, features: dict[str, Tensor]) -> None:
        """Store outputs by their media's identity. It never waits: what the disk has no time for is left out."""
        if not self._writing or not features:
            return
        while self._pending and self._pending[0][0].done():
            self._pending.popleft()[0].result()
        size = sum(each.nbytes for each in features.values())
        if self._pending and size + sum(waiting for _, waiting in self._pending) > MOST_PENDING_BYTES:
            if not self._has_fallen_behind:
                logger.warning("The feature cache's disk is slower than training, so it fills over several epochs.")
            self._has_fallen_behind = True
            return
        self._writer = self._writer or ThreadPoolExecutor(1, thread_name_prefix="feature-cache")
        self._pending.append((self._writer.submit(self._write_all, features), size))

    def flush(self) -> None:
        """Wait until all is written."""
        while self._pending:
            self._pending.popleft()[0].result()

    def limit_growth(self, spare_bytes: int) -> None:
        """Lower the cap, so that the folder grows by at most `spare_bytes`."""
        if spare_bytes < self.cap_bytes:
            self.cap_bytes = min(self.cap_bytes, spare_bytes + sum(size for _, size, _ in self._entries()))

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.safetensors"

    def _write_all(self, batch: dict[str, Tensor]) -> None:
        for media_identity, output in batch.items():
            key, features = self.key(media_identity, bool(self.projectors)), output.detach().cpu().contiguous()
            # An overflow may be this run's alone, and must not outlive it. Any would show in the extremes.
            if self._writing and torch.stack(features.aminmax()).isfinite().all():
                try:
                    self._write(key, save({"features": features, "checksum": torch.tensor(_checksum(key, features))}))
                except OSError as error:
                    self._stop(f"cannot be written ({error})")

    def _write(self, key: str, content: bytes) -> None:
        path = self._path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._locked() as counter:
            used = self._make_room(counter.read(), len(content) - (path.stat().st_size if path.exists() else 0))
            counter.seek(0)
            counter.truncate()
            counter.write(str(used))
        if not self._writing:
            return
        with whole_file(path) as partial:
            partial.write_bytes(content)

    @contextmanager
    def _locked(self) -> Iterator[IO[str]]:
        with open(self.folder / "size", "a+") as counter:
            fcntl.flock(counter, fcntl.LOCK_EX)
            try:
                counter.seek(0)
                yield counter
                counter.flush()
            finally:
                # A loader worker forked meanwhile has the file open too, so closing it would not free the lock.
                fcntl.flock(counter, fcntl.LOCK_UN)

    def _make_room(self, counted: str, needed: int) -> int:
        """The bytes in use once `needed` more are taken.

        Only entries that this run has not used make way. Epochs visit rows in a cycle, so evicting a used
        one would lose each entry just before its next turn.
        """
        used = int(counted) if counted.isdigit() else self.cap_bytes + 1
        if used + needed > self.cap_bytes and self._stale is None:
            self._stale = sorted(self._entries(), reverse=True)
            used = sum(size for _, size, _ in self._stale)
        while used + needed > self.cap_bytes and self._stale:
            _, size, path = self._stale.pop()
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < self._started - 1:
                    path.unlink()
                    used -= size
        if used + needed > self.cap_bytes:
            self._stop(
                f"has reached its cap of {self.cap_bytes / 1e9:.3g} GB (SWIFT_EXT_FEATURE_CACHE_GB, or the free disk)"
            )
            return used
        return used + needed

    def _entries(self) -> Iterator[tuple[float, int, Path]]:
        for pattern in ("??/*.safetensors", "??/*partial"):
            for path in self.folder.glob(pattern):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    yield status.st_mtime, status.st_size, path

    def _stop(self, reason: str) -> None:
        self._writing = False
        logger.warning("The feature cache in %s %s. Training goes on without adding to it.", self.folder, reason)
