"""Keeps ranks in step: all stop together, and a filler counts in nothing that they exchange."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device, slice_tensors
from torch import Tensor
from transformers.trainer_pt_utils import nested_concat

from swift_ext.errors import RowError
from swift_ext.runner.collate import Batch
from swift_ext.runner.survey import from_all_ranks
from swift_ext.training.batch_info import FILLER, INFO, info_of


def on_any_rank(holds: bool, device: torch.device) -> bool:
    """Whether `holds` is true on at least one rank."""
    return sum_over_ranks([holds], device)[0] > 0


def sum_over_ranks(values: Sequence[float], device: torch.device) -> list[float]:
    """Each of `values`, summed over all ranks."""
    if not dist.is_initialized():
        return list(values)
    totals = torch.tensor(values, dtype=torch.float32, device=device)
    dist.all_reduce(totals)
    return totals.tolist()


def gather_predictions(own: Tensor, filler: bool) -> Tensor:
    """All ranks' rows of a tensor, or of a tuple of them, but for fillers'. Ranks may have different numbers."""
    own = send_to_device(own, "cpu")
    parts = from_all_ranks([] if filler else [own])
    return reduce(nested_concat, parts) if parts else slice_tensors(own, slice(0))


def gather_metric(own: Tensor, filler: bool) -> Tensor:
    """The same for one value or one for each row, on the device that `own` is on."""
    return gather_predictions(torch.atleast_1d(own.detach()), filler).to(own.device)


def weigh_batches(batches: Sequence[Batch], by_rows: bool, device: torch.device) -> int:
    """Complete the info of one optimiser step's batches, and return how many rows all ranks have in it.

    With `by_rows` a batch's loss is the mean over its rows, and is weighted so that each row of the step counts alike.
    """
    infos = [info_of(batch) for batch in batches]
    rounds = sum_over_ranks([info.rows for info in infos], device)
    total = int(sum(rounds))
    everyones = len(batches) * (dist.get_world_size() if dist.is_initialized() else 1)
    for batch, info, round_rows in zip(batches, infos, rounds, strict=True):
        if by_rows and total:
            info = replace(info, loss_weight=info.rows * everyones / total)
        batch[INFO] = replace(info, all_fillers=not round_rows)
    return total


class _Wrapper:
    """Stands in for a loader."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self.batches = batches

    def __getattr__(self, name: str) -> object:
        return getattr(self.batches, name)

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]


class SynchronisedLoader(_Wrapper):
    """Batches that every rank has, or else one error that every rank raises.

    torchrun ends only the ranks of the node on which one failed; those on other nodes would wait for it.
    """

    def __init__(self, batches: Iterable[Batch], device: torch.device) -> None:
        super().__init__(batches)
        self.device = device

    def __iter__(self) -> Iterator[Batch]:
        batches = iter(self.batches)
        while True:
            batch = failure = None
            try:
                batch = next(batches, None)
            except Exception as error:
                failure = error
            if on_any_rank(failure is not None, self.device):
                raise _shared_failure(failure)
            if batch is None:
                return
            yield batch


def _shared_failure(own: Exception | None) -> Exception:
    """A rank's own error, or else the last line of the first one on another rank."""
    reports = []
    if own is not None:
        last_line = str(own).strip().rpartition("\n")[2]
        reports.append((dist.get_rank(), last_line))
    rank, message = from_all_ranks(reports)[0]
    return own or RowError(message=f"Rank {rank} stopped the job: {message}")


class FilledLoader(_Wrapper):
    """A stream's batches for all `ranks`, and then fillers until each has had as many."""

    def __init__(self, batches: Iterable[Batch], ranks: int) -> None:
        super().__init__(batches)
        self.ranks = ranks

    def __iter__(self) -> Iterator[Batch]:
        count = 0
        for batch in self.batches:
            count += 1
            yield batch
        for _ in range(-count % self.ranks):
            yield {**batch, INFO: FILLER}
