"""How a checkpoint was taught to write its replies. It remembers that beside its media limits."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields
from pathlib import Path

from swift_ext.errors import SetupError
from swift_ext.json_files import optional_json
from swift_ext.limits import SAVED_FILE


@dataclass(frozen=True)
class ReplyStyle:
    """Each setting is None where nobody has chosen. The first two are named as their flags."""

    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None
    box_format: str | None = None
    """The value of `QWENVL_BBOX_FORMAT`."""

    @classmethod
    def saved(cls, folder: str | os.PathLike[str]) -> ReplyStyle:
        """That of the checkpoint or adapter in `folder`. An older one has only the flags in its args.json."""
        return cls._in_file(Path(folder, SAVED_FILE)).or_else(cls._in_file(Path(folder, "args.json")))

    @classmethod
    def _in_file(cls, path: Path) -> ReplyStyle:
        stored = optional_json(path)
        for name, kind in (("enable_thinking", bool), ("preserve_thinking", bool), ("box_format", str)):
            if not isinstance(stored.get(name), kind | None):
                raise SetupError(f"{name} in {path} is {stored[name]!r}. Restore the file, or remove that key.")
        return cls(*(stored.get(each.name) for each in fields(cls)))

    def or_else(self, other: ReplyStyle) -> ReplyStyle:
        """These settings, and those of `other` where there is none."""
        return ReplyStyle(**{**other.chosen(), **self.chosen()})  # type: ignore[arg-type]

    def chosen(self) -> dict[str, bool | str]:
        """The settings that have a value, as they are stored."""
        return {name: value for name, value in vars(self).items() if value is not None}
