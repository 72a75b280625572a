"""How much there is to compute in a row and in a batch, as counts that hold for a model of any size."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from swift_ext.geometry.packing import Group, Pack
from swift_ext.geometry.plan import RowPlan
from swift_ext.geometry.segments import SCAN_CHUNK, Segment, prefix_tree, scan_chunks


@dataclass(frozen=True, slots=True)
class RowSize:
    """One row's counts."""

    lengths: tuple[int, ...] = ()
    """A preference or embedding row has several sequences. Empty if the row is not planned in advance."""
    supervised: int = 0
    patches: int = 0
    patch_pairs: int = 0
    """How many pairs of patches attend to each other in the tower."""
    leading_text: int = 0
    """The tokens before the first media."""

    @classmethod
    def of(cls, sequences: Sequence[RowPlan], joined_frames: bool) -> RowSize:
        """`joined_frames` says whether the frames of one grid attend to each other."""
        grids = [grid for each in sequences for span in each.spans for grid in span.media.grids]
        return cls(
            tuple(map(len, sequences)),
            sum(each.supervised for each in sequences),
            sum(grid.patches for grid in grids),
            sum(grid.patches**2 // (1 if joined_frames else grid.frames) for grid in grids),
            sequences[0].spans[0].start if sequences[0].spans else 0,
        )


@dataclass(frozen=True)
class Load:
    """One batch's counts."""

    tokens: int = 0
    """What the decoder computes, with padding and with a shared prefix once."""
    repeated: int = 0
    """The tokens of shared prefixes, once for each segment that continues them."""
    pairs: int = 0
    """Of a query and a key that it sees."""
    supervised: int = 0
    patches: int = 0
    patch_pairs: int = 0
    chunked: int = 0
    """The tokens once each segment is padded to whole chunks of linear attention."""
    continuations: int = 0
    """The segments that have a parent."""

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> Load:
        """The decoder's part alone."""
        earlier: list[int] = []
        pairs = 0
        for segment in segments:
            parent = segment.parent
            earlier.append(0 if parent is None else earlier[parent] + segments[parent].length)
            pairs += segment.length * (2 * earlier[-1] + segment.length + 1) // 2
        return cls(
            tokens=sum(segment.length for segment in segments),
            repeated=sum(earlier),
            pairs=pairs,
            chunked=SCAN_CHUNK * sum(scan_chunks(segment.length) for segment in segments),
            continuations=sum(segment.parent is not None for segment in segments),
        )

    def at_worst(self, patches_per_token: int) -> Load:
        """As if every token came from an image, and took a loss too."""
        patches, pairs = self.tokens * patches_per_token, 2 * self.pairs * patches_per_token**2
        return replace(self, supervised=self.tokens, patches=patches, patch_pairs=pairs)


def batch_load(groups: Sequence[Group], sizes: Sequence[RowSize], padded: bool, patches_per_token: int) -> Load:
    """The load of a batch of `groups`, whose rows index `sizes`. With `padded`, all take the longest one's length."""
    longest = max(length for group in groups for row in group.rows for length in sizes[row].lengths)
    lengths: list[int] = []
    shared: list[int] = []
    supervised = patches = patch_pairs = 0
    for group in groups:
        for row, common in zip(group.rows, (0, *group.shared), strict=True):
            size = sizes[row]
            lengths += [longest] * len(size.lengths) if padded else size.lengths
            shared += [common] * len(size.lengths)
            supervised += size.supervised
            # A row leaves out the media in what it shares, which is taken to follow the leading text without a gap.
            own = max(0, size.patches - max(0, common - size.leading_text) * patches_per_token)
            patches += own
            patch_pairs += size.patch_pairs * own // max(size.patches, 1)
    segments, _ = prefix_tree(lengths, shared)
    return replace(Load.of(segments), supervised=supervised, patches=patches, patch_pairs=patch_pairs)


def largest_batch(
    packs: Iterable[Pack], sizes: Sequence[RowSize], count: int, padded: bool, patches_per_token: int
) -> Load:
    """The load of the `count` packs with the most tokens, which some order puts in one batch."""
    groups = [group for pack in largest_packs(packs, sizes, count) for group in pack]
    return batch_load(groups, sizes, padded, patches_per_token)


def largest_packs(packs: Iterable[Pack], sizes: Sequence[RowSize], count: int) -> list[Pack]:
    """The `count` packs that compute the most tokens."""

    def tokens(pack: Pack) -> int:
        return sum(sum(sum(sizes[row].lengths) for row in group.rows) - group.saved for group in pack)

    return heapq.nlargest(count, packs, key=tokens)
