"""What the functions return."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from pathlib import Path

from swift_ext.api import notebook
from swift_ext.api.rows import with_short_names
from swift_ext.errors import SetupError
from swift_ext.json_files import JsonObject


@dataclass(frozen=True)
class Run:
    """A finished training job. As a path it is its folder, which `score` and `audit` take."""

    folder: Path
    history: list[dict[str, float]] = field(repr=False)
    """The figures that training has logged, such as `loss` and `eval_loss`, each with its `step`."""
    _checkpoint: Path | None = field(repr=False)

    @property
    def checkpoint(self) -> Path:
        """The best checkpoint on validation, or else the last."""
        if self._checkpoint is None:
            raise SetupError(f'{self.folder} has no checkpoint. Train with save_strategy="epoch" to keep one.')
        return self._checkpoint

    @property
    def losses(self) -> dict[int, float]:
        """The training loss at each logged step."""
        return notebook.series(self.history, "loss")

    def __fspath__(self) -> str:
        return str(self.folder)

    def _repr_html_(self) -> str:
        return notebook.captioned(str(self._checkpoint or self.folder), notebook.curve(self.history))


@dataclass(frozen=True)
class Report:
    """The result of a check, a score or an audit. A notebook shows its page."""

    command: str
    ok: bool
    """Whether the command's exit status is 0. For a check: every row can be trained on, and the job fits."""
    _content: JsonObject = field(repr=False)
    _page: str | None = field(repr=False)

    def to_dict(self) -> JsonObject:
        """What `--json` writes."""
        return copy.deepcopy(self._content)

    def _repr_html_(self) -> str | None:
        return self._page and notebook.framed(with_short_names(self._page))


@dataclass(frozen=True)
class Labels:
    """The result of `label`. A notebook shows its page."""

    table: Path
    ok: bool
    """False if every row has failed."""
    _page: str | None = field(repr=False)

    def _repr_html_(self) -> str | None:
        return self._page and notebook.framed(with_short_names(self._page))
