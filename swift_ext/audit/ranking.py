"""The rule that turns losses into a list of suspects. docs/prepare.md has the experiment that chose it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import median_filter

from swift_ext.errors import Origin
from swift_ext.runner.row_losses import RowLosses

NEIGHBOURS = 33
"""How many visits in a row tell what is usual at that point of training."""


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
    np.maximum.at(surprises, group, _surprises(visits))

    names, suspects = list(record.files), []
    _, starts = np.unique(row_epochs[["file", "line"]], return_index=True)
    for start, end in zip(starts, [*starts[1:], len(row_epochs)], strict=True):
        file, line, _ = row_epochs[start].tolist()
        losses = dict(zip(row_epochs["epoch"][start:end].tolist(), mean_losses[start:end].tolist(), strict=True))
        # In its first epoch a row may meet a model that does not yet know the task.
        telling = surprises[start + 1 : end] if end - start > 1 else surprises[start:end]
        suspects.append(Suspect(Origin(names[file], line), float(telling.mean()), losses))
    return sorted(suspects, key=lambda suspect: -suspect.suspicion)


def _surprises(visits: np.ndarray) -> np.ndarray:
    """By how much each visit's worst token is worse than was usual at the time, since all losses start high."""
    worst = np.ascontiguousarray(visits["worst"])
    if len(worst) < NEIGHBOURS:
        return worst - np.median(worst)
    return worst - median_filter(worst, NEIGHBOURS, mode="reflect")
