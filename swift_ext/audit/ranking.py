"""The rule that turns losses into a list of suspects. docs/prepare.md has the experiment that chose it."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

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
    _, firsts, row = np.unique(
        visits["file"].astype(np.int64) << 32 | visits["line"], return_index=True, return_inverse=True
    )
    # A row has several visits in an epoch if it is split into pieces, or is drawn more than once.
    row_epochs, group = np.unique(row.astype(np.int64) << 32 | visits["epoch"], return_inverse=True)
    mean_losses = (np.bincount(group, visits["total"]) / np.bincount(group, visits["tokens"]).clip(min=1)).tolist()
    highest = np.full(len(row_epochs), -np.inf)
    np.maximum.at(highest, group, _surprises(visits).astype(float))
    surprises, epochs = highest.tolist(), (row_epochs % 2**32).tolist()

    names, suspects = list(record.files), []
    bounds = pairwise([0, *np.bincount(row_epochs >> 32).cumsum().tolist()])
    for (file, line), (start, end) in zip(visits[["file", "line"]][firsts].tolist(), bounds, strict=True):
        losses = dict(zip(epochs[start:end], mean_losses[start:end], strict=True))
        # In its first epoch a row may meet a model that does not yet know the task.
        telling = surprises[start + 1 : end] or surprises[start:end]
        suspects.append(Suspect(Origin(names[file], line), fmean(telling), losses))
    return sorted(suspects, key=lambda suspect: -suspect.suspicion)


def _surprises(visits: np.ndarray) -> np.ndarray:
    """By how much each visit's worst token is worse than was usual at the time, since all losses start high."""
    worst = np.ascontiguousarray(visits["worst"])
    if len(worst) < NEIGHBOURS:
        return worst - np.median(worst)
    return worst - median_filter(worst, NEIGHBOURS, mode="reflect")
