"""One file's worth of media."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from swift_ext.media import errors


@dataclass(frozen=True, repr=False)
class Source:
    """A local file at the absolute `path`, or else the bytes in `data`. `resolve` makes one.

    Two sources are equal if they name the same content, time span and page. `name` is only for messages.
    """

    name: str = field(compare=False)
    path: str | None = None
    data: bytes = b""
    start: float = 0.0
    end: float | None = None
    """The time span of a video to use. See `between`."""
    page: int | None = None
    """The page of a PDF or TIFF to use, counted from 1. See `at_page`."""
    passed_over: tuple[str, ...] = field(default=(), compare=False)
    """Later places in the search for a relative path that hold a file of the same name."""
    follows_links: bool = field(default=True, compare=False)
    """False once a guard has allowed `path`, so that a link that is put there later leads nowhere."""

    def __repr__(self) -> str:
        if self.page:
            return f"Source({self.name!r}).at_page({self.page})"
        return f"Source({self.name!r})" + ("" if self.is_whole else f".between({self.start}, {self.end})")

    @property
    def is_whole(self) -> bool:
        return not self.start and self.end is None

    def between(self, start: float | str | None, end: float | str | None) -> Source:
        """The video from `start` up to, but not including, `end`. It reads as a file cut at those times would.

        Both are seconds from the file's first frame, and None leaves that side open.
        """
        first = 0.0 if start is None else self._seconds("start", start)
        last = None if end is None else self._seconds("end", end)
        if last is not None and last <= first:
            raise errors.bad_time_span(self.name, f"is empty: it starts at {first:g} seconds and ends at {last:g}")
        return replace(self, start=first, end=last)

    def at_page(self, page: object) -> Source:
        """One page of the document, counted from 1. A table may spell the number as "2" or "2.0"."""
        digits = str(page).strip().removesuffix(".0")
        if not digits.isdecimal() or len(digits) > 9 or not int(digits):
            raise errors.bad_page(f"The page of {self.name} is {page!r:.40}.", "Give one whole number, counted from 1.")
        return replace(self, page=int(digits))

    def _seconds(self, side: str, given: object) -> float:
        try:
            seconds = float(str(given))
        except ValueError:
            seconds = math.nan
        if not 0 <= seconds < math.inf:
            raise errors.bad_time_span(self.name, f"has the {side} {given!r:.40}, which is not 0 or more seconds")
        return abs(seconds)  # -0.0 would have a digest of its own.

    @cached_property
    def data_digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()
