"""What the runner asks of a template. The bridge's templates provide it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn
from transformers import PreTrainedTokenizerBase

from swift_ext.data.records import Record
from swift_ext.families.spec import Preparer
from swift_ext.geometry.load import RowSize
from swift_ext.geometry.plan import RowPlan
from swift_ext.modeling.model import GenerativeModel
from swift_ext.runner.media import MediaLoader

Item = dict[str, Any]
"""An example with its media, in the form that the host's collator takes. The runner only adds keys to it."""


@dataclass(frozen=True)
class Example:
    """One thing to train on, planned from headers: a row, or one piece of a row that is split."""

    sequences: tuple[RowPlan, ...]
    """A preference or embedding row has several."""
    size: RowSize
    truncated: bool
    item: Item
    """Still without its media."""


class Template(Protocol):
    """Turns rows into token sequences for one checkpoint."""

    preparer: Preparer
    tokenizer: PreTrainedTokenizerBase

    @property
    def pad_id(self) -> int: ...

    @property
    def reply_opening(self) -> str:
        """What a model writes before its reply's own text, such as a space."""

    @property
    def reply_closing(self) -> str:
        """The end of the turn."""

    def examples(self, row: Record) -> list[Example]:
        """What the row becomes. Raises a `RowError` if it cannot be used."""

    def loaded(self, example: Example, media: MediaLoader, shared: int = 0) -> Item:
        """The example with its media, bar that in the first `shared` tokens, which the item before has too."""

    def filler(self) -> Item:
        """The shortest item that a generative model can take a loss on."""

    def adding_origin(self, row: Record) -> AbstractContextManager[None]:
        """Adds the row's origin to a `RowError` that leaves the block."""

    def get_base_model(self, model: nn.Module) -> GenerativeModel:
        """The model within its tuner's wrapper."""
