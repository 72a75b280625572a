"""Keeps the loss that training computes for each row, for `swift-ext audit`."""

from __future__ import annotations

import logging
from pathlib import Path

import numpy as np
from torch import Tensor

from swift_ext.errors import Origin, SetupError
from swift_ext.logs import dispensable
from swift_ext.redaction import redact
from swift_ext.runner.row_losses import LOSSES_FILE, VISIT, RowLosses, stamp, visits_of
from swift_ext.runner.survey import from_all_ranks
from swift_ext.training.batch_info import BatchInfo

logger = logging.getLogger("swift_ext")


class LossKeeper:
    """Collects this rank's losses. At a checkpoint, a rank that `saves` writes those of all ranks and earlier runs."""

    def __init__(self, saves: bool) -> None:
        self.saves = saves
        self.epoch = 1
        self._batches: list[tuple[tuple[Origin, ...], Tensor, Tensor]] = []
        """Of the step under way."""
        self._numbers: dict[str, int] = {}
        self._stamps: dict[str, str] = {}
        self._unsaved = bytearray()
        self._saved = RowLosses()

    def resume(self, checkpoint: str) -> None:
        """Go on from the checkpoint's record, bar the rows of files that have changed."""
        if not self.saves:
            return
        try:
            earlier = RowLosses.load(checkpoint) or RowLosses()
        except SetupError as error:
            logger.warning("%s `swift-ext audit` will know only the losses from here on.", error)
            return
        changed = earlier.changed_files()
        for name in changed:
            logger.warning(
                "%s has changed or moved, so `swift-ext audit` will know only its losses from here on.", name
            )
        self._saved = earlier.without(changed)

    def add_batch(self, info: BatchInfo, rows: Tensor, losses: Tensor) -> None:
        """Note each supervised token's row and loss. This starts their copy to the host, and does not wait for it."""
        if info.origins and len(info.origins) == info.rows:
            rows, losses = rows.to("cpu", non_blocking=True), losses.to("cpu", non_blocking=True)
            self._batches.append((info.origins, rows, losses))

    def restart_step(self) -> None:
        """Forget the batches of the step under way, which are about to be computed again."""
        self._batches.clear()

    def end_step(self, step: int, applied: bool) -> None:
        """Keep the losses of a step that changed the weights. The caller has read its loss, so the copies are done."""
        for origins, rows, losses in self._batches if applied else ():
            visits = visits_of(rows.numpy(), losses.numpy(), len(origins))
            visits["file"] = [self._number(origin.file) for origin in origins]
            visits["line"] = [origin.line for origin in origins]
            visits["epoch"], visits["step"] = self.epoch, step
            self._unsaved += visits.tobytes()
        self._batches.clear()

    def _number(self, file: str) -> int:
        if file not in self._numbers:
            name = redact(file)
            if name not in self._stamps:
                self._stamps[name] = stamp(name)
            self._numbers[file] = list(self._stamps).index(name)
        return self._numbers[file]

    def save(self, checkpoint: Path) -> None:
        """Write the record so far into `checkpoint`. All ranks must call this together."""
        parts = from_all_ranks([RowLosses(self._stamps, np.frombuffer(bytes(self._unsaved), VISIT))])
        self._unsaved.clear()
        if not self.saves:
            return
        self._saved = RowLosses.joined([self._saved, *parts])
        if len(self._saved.visits):
            with dispensable(LOSSES_FILE):
                self._saved.save(checkpoint)
