"""How many rows each file gives to a split, and which share of the split that is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from swift_ext.errors import Origin

MOST_DESCRIBED = 12


@dataclass(frozen=True)
class FileShare:
    """One file's part in a split."""

    file: str
    rows: int
    """The different rows that the split takes from the file."""
    drawn: int
    """The same, with each repeat counted."""
    share: float
    """`drawn`, out of all the split's."""

    def __str__(self) -> str:
        repeats = f" drawn {self.drawn:,} times" if self.drawn != self.rows else ""
        return f"{self.file}: {self.rows:,} {'row' if self.rows == 1 else 'rows'}{repeats} ({self.share:.0%})"


def shares_of(origins: Iterable[Origin]) -> list[FileShare]:
    """Each file's part in a split whose rows have these origins, the largest first."""
    rows, drawn = Counter[str](), Counter[str]()
    for origin, times in Counter(origins).items():
        rows[origin.file] += 1
        drawn[origin.file] += times
    return shares_by_count(rows, drawn)


def shares_by_count(rows: Mapping[str, int], drawn: Mapping[str, int]) -> list[FileShare]:
    """The same from counts by file."""
    total = sum(drawn.values()) or 1
    largest_first = sorted(rows, key=lambda file: (-drawn[file], file))
    return [FileShare(file, rows[file], drawn[file], drawn[file] / total) for file in largest_first]


def describe_shares(shares: Sequence[FileShare]) -> str:
    """The shares in one line. The smallest of many files are summed."""
    parts = [str(each) for each in shares[:MOST_DESCRIBED]]
    if rest := shares[MOST_DESCRIBED:]:
        rows, share = sum(each.rows for each in rest), sum(each.share for each in rest)
        parts.append(f"{len(rest):,} more files: {rows:,} rows ({share:.0%})")
    return "; ".join(parts)
