"""Static shapes for compiled towers."""

from __future__ import annotations

from collections.abc import Sequence


def smallest_fit(count: int, buckets: Sequence[int]) -> int | None:
    """The smallest bucket that holds `count`, or None if none does."""
    return min((bucket for bucket in buckets if bucket >= count), default=None)


def cover(count: int, buckets: Sequence[int]) -> list[int]:
    """Buckets that together hold `count`: largest first, and the remainder padded to the smallest."""
    chosen = []
    for bucket in sorted(buckets, reverse=True):
        times, count = divmod(count, bucket)
        chosen += [bucket] * times
    return [*chosen, min(buckets)] if count else chosen
