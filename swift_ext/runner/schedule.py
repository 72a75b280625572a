"""Decides which rows are computed together. Training and the checker both take this one result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from swift_ext.families.spec import media_key
from swift_ext.geometry import packing
from swift_ext.geometry.packing import Group, Pack, Signature
from swift_ext.geometry.plan import RowPlan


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

    def described(self) -> dict[str, object]:
        """The settings in force, under the names that the user sets them by."""
        return {
            "--packing": self.packing,
            "--packing_length": self.capacity if self.packing else None,
            "--packing_strategy": "sequential" if self.packing and self.in_order else "binpack",
            "SWIFT_EXT_SHARE_PREFIX": self.sharing,
        }


@dataclass(frozen=True)
class Schedule:
    """A job's packs. Each row is in exactly one, and without packing it is alone there."""

    packs: list[Pack]
    sharing: int
    """The sharing in force. `Options.obstacle` says why it is 1 where the user asked for more."""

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
    return Schedule(packs, options.sharing)


def same_prefix(first: RowPlan, second: RowPlan, prefix: int) -> bool:
    """Whether both rows begin with the same `prefix` tokens and the same pixels, as their files are now."""
    ours, theirs = ([span for span in row.spans if span.start < prefix] for row in (first, second))
    return (
        min(len(first), len(second)) > prefix
        and first.ids[:prefix] == second.ids[:prefix]
        and len(ours) == len(theirs)
        and all(
            a.end == b.end <= prefix and (a.media == b.media or media_key(a.media) == media_key(b.media))
            for a, b in zip(ours, theirs, strict=True)
        )
    )
