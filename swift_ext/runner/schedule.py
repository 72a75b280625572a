"""Decides which rows are computed together. Training and the checker both take this one result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from swift_ext.geometry import packing
from swift_ext.geometry.packing import Group, Pack
from swift_ext.job import Job
from swift_ext.runner.prefixes import Tokens
from swift_ext.runner.trees import find_groups, groups_by_row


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
    share_turns: bool = False
    """Whether the sequences that one row's turns become may share their prefix, with or without packing."""
    turns: Sequence[int] = field(default=(), repr=False)
    """How many sequences each row has, where they do."""

    @classmethod
    def of(cls, job: Job, max_length: int) -> Options:
        """`max_length` is the template's, which is the model's own where the job gives none."""
        return cls(
            packing=job.packing,
            capacity=job.pack_length or max_length,
            in_order=job.packs_in_order,
            # Preference trainers share within each row, and never between rows.
            share=1 if job.is_rlhf else job.settings.share_prefix,
            seed=job.data_seed,
            ranks=job.ranks,
            streaming=job.streaming,
            generative=job.teaches_replies,
            full_logits=job.full_logits,
            share_turns=job.settings.shares_turns and job.truncation != "split",
        )

    @property
    def may_share_turns(self) -> bool:
        """Whether each row is to be a tree of its own. Sharing between rows, where it is on, covers that too."""
        return self.share_turns and self.sharing == 1 and not replace(self, packing=True).obstacle

    def with_turns(self, counts: Sequence[int]) -> Options:
        """The options for rows that have `counts` sequences each."""
        return replace(self, turns=counts) if self.may_share_turns and max(counts, default=1) > 1 else self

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


def schedule(lengths: Sequence[int], tokens: Sequence[Tokens], options: Options) -> Schedule:
    """Pack the rows. `tokens` are what each may share, and are read only where the options share."""
    if options.sharing > 1:
        groups = find_groups(tokens, lengths, options.sharing, options.capacity, options.seed)
    elif options.turns:
        groups = groups_by_row(tokens, lengths, options.turns, options.capacity)
    else:
        groups = [Group((row,)) for row in range(len(lengths))]
    if options.packing:
        packs = packing.fill_packs(groups, lengths, options.capacity, options.in_order)
        packs = packing.divisible(packs, lengths, options.ranks)
    else:
        packs = [[group] for group in groups]
        if len(packs) < options.ranks:
            packs = packing.divisible(packs, lengths, options.ranks)
    return Schedule(packs, options.sharing)
