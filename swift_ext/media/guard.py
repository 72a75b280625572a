"""What media may be opened on behalf of a client who is not trusted. Without a guard in force, any may."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from swift_ext.errors import RowError
from swift_ext.media.source import Source

in_force: ContextVar[Guard | None] = ContextVar("media guard", default=None)


@dataclass
class Guard(ABC):
    """The rules for one conversation, and how much of its limits it has used. The server supplies the rules."""

    max_image_pixels: int
    max_total_pixels: int
    max_download_bytes: int
    """0 for no limit."""
    downloaded: int = 0
    _pixels: int = 0
    _counted: dict[int, Source] = field(default_factory=dict)

    @abstractmethod
    def allows_path(self, path: str) -> bool:
        """Whether a file may be read. `path` is absolute and holds no link, and need not exist."""

    @abstractmethod
    def check_url(self, url: str, address: str | None = None) -> None:
        """Raise a `RowError` unless `url` may be fetched: from `address` once connected, or else wherever it leads."""

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Within the block, all that this thread resolves and measures is subject to the guard."""
        token = in_force.set(self)
        try:
            yield
        finally:
            in_force.reset(token)

    def check_frame(self, source: Source, width: int, height: int) -> None:
        """Refuse an image or a video whose pictures are too large."""
        if width * height > self.max_image_pixels:
            raise RowError(
                "too_large",
                f"The picture in {source.name} is {width} x {height} pixels, over this server's limit of "
                f"{self.max_image_pixels:,}.",
                "Send it at a smaller size, or have the operator raise SWIFT_EXT_MAX_IMAGE_PIXELS.",
            )

    def count_image(self, source: Source, width: int, height: int) -> None:
        """Refuse an image that is too large, alone or with those before it."""
        self.check_frame(source, width, height)
        # A model may read a header twice, but a file that the client names twice is decoded twice.
        if id(source) not in self._counted:
            self._counted[id(source)] = source
            self._pixels += width * height
        if self._pixels > self.max_total_pixels:
            raise RowError(
                "too_large",
                f"The images together hold more than this server's limit of {self.max_total_pixels:,} pixels.",
                "Send fewer or smaller images, or have the operator raise SWIFT_EXT_MAX_REQUEST_PIXELS.",
            )

    def check_download(self, name: str, size: int) -> None:
        """Refuse a download of `size` bytes that is too large, alone or with those before it."""
        if self.max_download_bytes and self.downloaded + size > self.max_download_bytes:
            raise RowError(
                "too_large",
                f"With {name}, the downloads are over this server's limit of {self.max_download_bytes:,} bytes.",
                "Send less, or have the operator raise SWIFT_MAX_DOWNLOAD_SIZE_MB.",
            )
