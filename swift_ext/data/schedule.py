"""Decides which rows are computed together. Training and the checker both take this one result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from swift_ext.geometry import packing
from swift_ext.geometry.packing import Group, Pack, Signature


@dataclass(frozen=True)
class Options:
    """The settings of a job that decide its packs."""

    packing: bool = False
    capacity: int = 0
    """The most tokens that a pack computes."""
    in_order: bool = False
    share: int = 1
    """How many rows the user allows to share a prefix."""
    seed: int = 0
    ranks: int = 1
    streaming: bool = False
    generative: bool = True
    full_logits: bool = False

    @property
    def obstacle(self) -> str:
        """Why this job cannot share prefixes, or "" if it can."""
        obstacles = {
            "only supervised fine-tuning of a generative model can share": not self.generative,
            "--streaming never sees the whole dataset": self.streaming,
            "this run's loss needs full logits": self.full_logits,
            "--packing is off": not self.packing,
        }
        return next((reason for reason, holds in obstacles.items() if holds), "")

    @property
    def sharing(self) -> int:
        """How many rows share a prefix at most. 1 when none do."""
        return 1 if self.obstacle else self.share


@dataclass(frozen=True)
class Schedule:
    """A job's packs. Each row is in exactly one, and without packing it is alone there."""

    packs: list[Pack]
    sharing: int
    why_not: str
    """Why no prefix is shared although the user asked for it, or ""."""

    @property
    def saved(self) -> int:
        """How many tokens sharing spares in each epoch."""
        return sum(group.saved for pack in self.packs for group in pack)


def schedule(lengths: Sequence[int], signatures: Sequence[Signature], options: Options) -> Schedule:
    """Pack the rows. `signatures` are read only if `options.sharing` is above 1."""
    if options.sharing > 1:
        groups = packing.find_groups(signatures, lengths, options.sharing, options.capacity, options.seed)
    else:
        groups = [Group((row,)) for row in range(len(lengths))]
    if options.packing:
        packs = packing.fill_packs(groups, lengths, options.capacity, options.in_order)
        packs = packing.divisible(packs, lengths, options.ranks)
    else:
        packs = [[group] for group in groups]
    return Schedule(packs, options.sharing, options.obstacle if options.share > 1 else "")
