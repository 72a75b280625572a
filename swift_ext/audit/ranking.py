"""The rule that turns losses into a list of suspects. docs/prepare.md has the experiment that chose it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from swift_ext.errors import Origin
from swift_ext.runner.row_losses import RowLosses


@dataclass(frozen=True, slots=True)
class Suspect:
    """A row with the evidence against its label."""

    origin: Origin
    suspicion: float
    losses: dict[int, float]
    """The mean loss of its supervised tokens, by epoch."""


def rank(record: RowLosses) -> list[Suspect]:
    """Every row of the record, most suspect first."""
    visits = record.visits
    # A row has several visits in an epoch if it is split into pieces, or is drawn more than once.
    row_epochs, group = np.unique(visits[["file", "line", "epoch"]], return_inverse=True)
    mean_losses = np.bincount(group, visits["total"]) / np.bincount(group, visits["tokens"]).clip(min=1)
    surprises = np.full(len(row_epochs), -np.inf)
    np.maximum.at(surprises, group, visits["worst"])

    names, suspects = list(record.files), []
    _, starts = np.unique(row_epochs[["file", "line"]], return_index=True)
    for start, end in zip(starts, [*starts[1:], len(row_epochs)], strict=True):
        file, line, _ = row_epochs[start].tolist()
        losses = dict(zip(row_epochs["epoch"][start:end].tolist(), mean_losses[start:end].tolist(), strict=True))
        suspects.append(Suspect(Origin(names[file], line), float(surprises[start:end].mean()), losses))
    return sorted(suspects, key=lambda suspect: -suspect.suspicion)
