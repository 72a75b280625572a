"""What packing and shared prefixes save a job, or would save it if they were on."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

from swift_ext.geometry.load import RowSize
from swift_ext.runner import trees
from swift_ext.runner.prefixes import Tokens
from swift_ext.runner.schedule import Options, schedule

SUGGESTED_SHARING = 32


class PackingSummary(TypedDict):
    enabled: bool
    batch_size: int
    padding: int
    packs: int
    summary: str


class SharingSummary(TypedDict):
    enabled: bool
    rows: int
    saved: int
    more_with_media_first: int
    summary: str


def packing_and_sharing(
    options: Options, batch_size: int, sizes: Sequence[RowSize], starts: Sequence[Tokens]
) -> tuple[PackingSummary, SharingSummary | None]:
    """`sizes` and `starts` are the training examples'. Without `starts`, the job is of a kind that shares nothing."""
    lengths = [sum(size.lengths) for size in sizes]
    packed = options if options.packing else replace(options, packing=True, share=1)
    planned = schedule(lengths, starts, packed)
    packing = _packing(options, batch_size, sizes, len(planned.packs))
    if not starts:
        return packing, None
    return packing, _sharing(options, lengths, starts, planned.saved)


def _packing(options: Options, batch_size: int, sizes: Sequence[RowSize], packs: int) -> PackingSummary:
    padding = 0 if options.turns else _padding(sizes, batch_size, options.seed)
    share = padding / (padding + sum(sum(size.lengths) for size in sizes))
    puts = "puts" if options.packing else "would put"
    rows = len(options.turns or sizes)
    count = "1 pack" if packs == 1 else f"{packs:,} packs"
    if options.streaming:
        count = f"about {count}"
    summary = f"--packing {puts} {rows:,} rows in {count} of up to {options.capacity:,} tokens"
    if options.ranks > 1:
        summary += f", for {options.ranks} ranks"
    if padding:
        summary += f". Without it, batches of {batch_size} hold {padding:,} padding tokens ({share:.1%} of all)"
    return PackingSummary(
        enabled=options.packing, batch_size=batch_size, padding=padding, packs=packs, summary=f"{summary}."
    )


def _padding(sizes: Sequence[RowSize], batch_size: int, seed: int) -> int:
    """The padding tokens of one epoch without packing, in one random order."""
    order = random.Random(seed).sample(sizes, len(sizes))
    padding = 0
    for start in range(0, len(order), batch_size):
        lengths = [length for size in order[start : start + batch_size] for length in size.lengths]
        padding += max(lengths) * len(lengths) - sum(lengths)
    return padding


def _sharing(options: Options, lengths: Sequence[int], starts: Sequence[Tokens], saved: int) -> SharingSummary:
    """What sharing has `saved` in training, or else what it would save and why it is off."""
    enabled = options.sharing > 1
    most_rows = options.share if options.share > 1 else SUGGESTED_SHARING
    if options.turns:
        summary = f"The {len(lengths):,} sequences of {len(options.turns):,} rows' turns share their prefixes, which "
        summary += f"saves {saved:,} of {sum(lengths):,} tokens ({saved / sum(lengths):.1%})."
        return SharingSummary(enabled=True, rows=1, saved=saved, more_with_media_first=0, summary=summary)
    if not enabled:
        able = replace(options, packing=True, share=most_rows, streaming=False, full_logits=False)
        saved = schedule(lengths, starts, able).saved
    summary = trees.sharing_summary(starts, lengths, saved, most_rows)
    if obstacle := replace(options, packing=True).obstacle:
        summary += f" It is off: {obstacle}."
    elif not enabled:
        summary += f" It is off: it needs SWIFT_EXT_SHARE_PREFIX={most_rows} and --packing true."
    more = trees.saved_by_media_first(starts, most_rows)
    return SharingSummary(enabled=enabled, rows=most_rows, saved=saved, more_with_media_first=more, summary=summary)
