"""What a model is asked, and which prompts are best answered together."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

from swift_ext.errors import RowError
from swift_ext.families.spec import media_key
from swift_ext.geometry.plan import RowPlan
from swift_ext.runner.prefixes import Tokens

REMEDY = "Lower the media limits, or shorten the row."


@dataclass(frozen=True, eq=False)
class Prompt:
    """A token sequence to go on from, planned from headers alone."""

    plan: RowPlan
    blank: bool = False
    """Whether its images and frames are replaced by black ones of the same size."""

    @cached_property
    def tokens(self) -> Tokens:
        """Reads the media's files, to hash them."""
        return Tokens.of(self.plan, partial(media_key, digest=lambda _: "blank") if self.blank else media_key)

    @property
    def media_keys(self) -> tuple[str, ...]:
        """For each span, a hash of what the tower sees."""
        return tuple(span.key for span in self.tokens.spans)

    @cached_property
    def key(self) -> str:
        """Equal only where the model's whole input is."""
        return hashlib.sha256(repr((self.plan.ids, self.media_keys)).encode()).hexdigest()


def overlong(prompt: Prompt, most: int | None) -> RowError | None:
    """The error for a prompt that leaves a model of `most` tokens no room to reply."""
    if not most or len(prompt.plan) < most:
        return None
    return RowError(
        "not_answered", f"The prompt has {len(prompt.plan):,} tokens, and the model takes {most:,}.", REMEDY
    )


AnyPrompt = TypeVar("AnyPrompt", bound=Prompt)


def in_batches(prompts: Iterable[AnyPrompt], size: int) -> list[list[AnyPrompt]]:
    """Prompts about the same media lie together, and beside others of their length, so that little is padding."""
    about: defaultdict[tuple[str, ...], list[AnyPrompt]] = defaultdict(list)
    for prompt in sorted(prompts, key=lambda each: -len(each.plan)):
        about[prompt.media_keys].append(prompt)
    batches: list[list[AnyPrompt]] = []
    for group in about.values():
        for start in range(0, len(group), size):
            part = group[start : start + size]
            if batches and len(batches[-1]) + len(part) <= size:
                batches[-1] += part
            else:
                batches.append(part)
    return batches
