"""What the trainer knows about a batch besides the model's inputs."""

from __future__ import annotations

from dataclasses import dataclass

from swift_ext.errors import Origin

INFO = "swift_ext_info"
"""The key of a batch's `BatchInfo`."""


@dataclass(frozen=True)
class BatchInfo:
    """What a batch holds.

    Ranks compute in step. One that has no row for a round gets a *filler*: a batch that runs but counts for nothing.
    """

    origins: tuple[Origin, ...] = ()
    rows: int = 0
    targets: int = 0
    """The supervised tokens. Of a preference pair, those of the chosen reply."""
    filler: bool = False
    all_fillers: bool = False
    """Whether every rank has a filler in this round."""
    loss_weight: float = 1.0
    """What the batch's loss is multiplied by in training."""


FILLER = BatchInfo(filler=True, loss_weight=0.0)


def info_of(batch: object) -> BatchInfo:
    """A batch's info. GRPO's batches are lists of rows until they have their completions, and have none."""
    return batch.get(INFO, BatchInfo()) if isinstance(batch, dict) else BatchInfo()
