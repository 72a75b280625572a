"""One file's worth of media."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True, repr=False)
class Source:
    """A local file at the absolute `path`, or else the bytes in `data`. `resolve` makes one.

    `name` is only for messages, and takes no part in equality.
    """

    name: str = field(compare=False)
    path: str | None = None
    data: bytes = b""

    def __repr__(self) -> str:
        return f"Source({self.name!r})"

    @cached_property
    def data_digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()
