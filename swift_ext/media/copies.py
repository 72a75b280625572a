"""Finds files that are resized or re-encoded copies of each other, among others that only look alike.

1. A tiny sketch of each file sorts them into sets of look-alikes. Most photographs end here, alone.
2. Within a set, the details in which its files vary name each one's nearest.
3. The pixels decide. Resizing and compression leave a little noise on every edge, whereas two forms from one template
   agree nearly everywhere and differ sharply in one place.

No step compares all pairs, so the time grows as n log n however alike the files are.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np
from PIL import Image, ImageChops, ImageFilter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from swift_ext.media import formats
from swift_ext.media.files import open_source
from swift_ext.media.image.read import image_header, page_count, read_image
from swift_ext.media.source import Source
from swift_ext.media.video.read import read_frames, video_header

SKETCH_SIDE, THUMBNAIL_SIDE, DETAILS = 16, 128, 1024
FEATURELESS = 2
"""A sketch whose grey levels span less than this shows nothing to know a copy by."""
FURTHEST_SKETCH, FURTHEST_DETAIL = 7.0, 96
"""How far a copy may differ, in levels of 255: its sketch as a root mean square, and any one of its details."""
TREES, LEAF, NEIGHBOURS = 6, 256, 2

LONGEST_SIDE = 1600
"""Larger pictures are compared at this size."""
MOST_SHIFT = 2.5
"""How far a copy's mean brightness or colour may move."""
CELL, EDGE, USUAL_PERCENTILE = 16, 8, 92
NOISE_FLOOR, NOISE_FACTOR, MOST_NOISE = 6.0, 1.7, 36.0
"""The largest difference may be the floor, plus the factor times that of a usual cell with edges, up to the most."""
MOST_COLOUR_NOISE = 16.0


def overview(source: Source) -> Image.Image:
    """An image itself, or the first, middle and last of a document's pages or a clip's frames, one below another."""
    with open_source(source) as file:
        is_video = formats.sniff(file.read(formats.HEAD_BYTES)) in set(formats.VIDEO_FORMATS) - formats.IMAGE_FORMATS
    count = video_header(source).frames if is_video else page_count(source)
    places = sorted({0, count // 2, count - 1})
    if is_video:
        pictures = [Image.fromarray(frame) for frame in read_frames(source, places)]
    else:
        pages = [source.at_page(place + 1) for place in places]
        pictures = [read_image(page, image_header(page).full_size) for page in pages]
    if len(pictures) == 1:
        return pictures[0]
    return Image.fromarray(np.concatenate([np.asarray(each.resize(pictures[0].size)) for each in pictures]))


def sketch(picture: Image.Image) -> np.ndarray | None:
    """A few bytes of brightness and colour, which a copy of any size shares. None if the picture is featureless."""
    grey, *colours = picture.resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BILINEAR).convert("YCbCr").split()
    if np.ptp(np.asarray(grey)) < FEATURELESS:
        return None
    return np.concatenate([np.asarray(band).ravel() for band in (grey, *(each.reduce(2) for each in colours))])


def look_alikes(sketches: np.ndarray) -> list[list[int]]:
    """The sets of two or more sketches that are near each other, directly or through others."""
    count = len(sketches)
    firsts, seconds = [], []
    for leaf, squares in _distances(sketches):
        _, parts = connected_components(squares <= FURTHEST_SKETCH**2 * sketches.shape[1], directed=False)
        firsts.append(leaf)
        seconds.append(leaf[np.unique(parts, return_index=True)[1]][parts])
    ends = np.concatenate(firsts), np.concatenate(seconds)
    _, parts = connected_components(coo_array((np.ones(len(ends[0])), ends), (count, count)), directed=False)
    sets: dict[int, list[int]] = {}
    for number, part in enumerate(parts.tolist()):
        sets.setdefault(part, []).append(number)
    return [members for members in sets.values() if len(members) > 1]


def thumbnail(picture: Image.Image) -> np.ndarray:
    """Enough grey pixels to tell a form's entries apart."""
    return np.asarray(picture.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR).convert("L")).ravel()


def telling_details(thumbnails: Iterable[np.ndarray]) -> np.ndarray:
    """For each look-alike, the pixels in which they vary, such as a form's entries, weighted by how much they do.

    Over the whole page, two forms that were shrunk alike would be nearer to each other than to their originals.
    """
    rest = iter(thumbnails)
    sample = list(islice(rest, LEAF))
    spread = np.std(sample, axis=0, dtype=np.float32)
    places = np.argsort(-spread, kind="stable")[:DETAILS]
    weights = spread[places] / max(spread.max(), 1)
    return np.stack([(each[places] * weights).astype(np.uint8) for each in chain(sample, rest)])


def near_pairs(details: np.ndarray, labels: np.ndarray) -> set[tuple[int, int]]:
    """Each look-alike with its nearest among those of another label, unless they plainly differ."""
    nearest = np.full((len(details), NEIGHBOURS), -1)
    distances = np.full(nearest.shape, np.inf, np.float32)
    for leaf, squares in _distances(details):
        is_known = (nearest[leaf][:, :, None] == leaf).any(axis=1)
        squares[is_known | (labels[leaf][:, None] == labels[leaf])] = np.inf
        squares = np.concatenate([distances[leaf], squares], axis=1)
        others = np.concatenate([nearest[leaf], np.broadcast_to(leaf, (len(leaf), len(leaf)))], axis=1)
        best = np.argpartition(squares, NEIGHBOURS - 1, axis=1)[:, :NEIGHBOURS]
        distances[leaf], nearest[leaf] = np.take_along_axis(squares, best, 1), np.take_along_axis(others, best, 1)
    pairs = set()
    for first, rank in np.argwhere(np.isfinite(distances)).tolist():
        second = int(nearest[first, rank])
        if np.abs(details[first].astype(np.int16) - details[second]).max() <= FURTHEST_DETAIL:
            pairs.add((min(first, second), max(first, second)))
    return pairs


def _distances(vectors: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Sets of vectors by number, each with its squared distances. Two near vectors are all but sure to share a set."""
    generator = np.random.default_rng(0)
    for _ in range(TREES if len(vectors) > LEAF else 1):
        for leaf in _leaves(vectors, generator):
            points = vectors[leaf].astype(np.float32)
            points -= points.mean(axis=0).round()
            lengths = np.square(points).sum(axis=1)
            yield leaf, lengths[:, None] + lengths - 2 * points @ points.T


def _leaves(vectors: np.ndarray, generator: np.random.Generator) -> Iterator[np.ndarray]:
    """Halve the vectors again and again, along the line between two of them. Near ones mostly stay together."""
    waiting = [np.arange(len(vectors))]
    while waiting:
        members = waiting.pop()
        if len(members) <= LEAF:
            yield members
            continue
        first, second = vectors[generator.choice(members, 2, replace=False)].astype(np.float32)
        blocks = np.array_split(members, len(members) // LEAF)
        heights = np.concatenate([vectors[block] @ (first - second) for block in blocks])
        waiting += np.array_split(members[np.argsort(heights, kind="stable")], 2)


def is_copy(first: Image.Image, second: Image.Image) -> bool:
    """Whether the two differ by no more than resizing and compression explain."""
    small, large = sorted((first, second), key=lambda picture: picture.width * picture.height)
    resized = min(_resized(large, small.size), key=lambda each: np.asarray(ImageChops.difference(each, small)).mean())
    factor = -(-max(small.size) // LONGEST_SIDE)
    (grey, *colours), (other_grey, *other_colours) = (
        picture.reduce(factor).convert("YCbCr").split() for picture in (small, resized)
    )
    difference = _blurred(grey, 1) - _blurred(other_grey, 1)
    peaks, has_edges = _cell_peaks(difference), _cell_peaks(_blurred(grey, 1) - _blurred(grey, 3)) > EDGE
    usual = np.percentile(peaks[has_edges] if has_edges.any() else peaks, USUAL_PERCENTILE)
    if not _is_noise(difference, min(NOISE_FLOOR + NOISE_FACTOR * usual, MOST_NOISE)):
        return False
    # JPEG keeps colour at half the resolution, and far more coarsely.
    pairs = zip(colours, other_colours, strict=True)
    return all(_is_noise(_blurred(one, 4) - _blurred(other, 4), MOST_COLOUR_NOISE) for one, other in pairs)


def _resized(picture: Image.Image, size: tuple[int, int]) -> Iterator[Image.Image]:
    """The picture as each usual filter resizes it. The last is OpenCV's default, which skips pixels."""
    if picture.size == size:
        yield picture
        return
    for name in ("LANCZOS", "BICUBIC", "BILINEAR", "NEAREST"):
        yield picture.resize(size, Image.Resampling[name])
    yield picture.transform(size, Image.Transform.EXTENT, (0, 0, *picture.size), Image.Resampling.BILINEAR)


def _blurred(band: Image.Image, radius: int) -> np.ndarray:
    return np.asarray(band.filter(ImageFilter.GaussianBlur(radius)), np.int16)


def _cell_peaks(difference: np.ndarray) -> np.ndarray:
    """The largest difference in each square of `CELL` pixels."""
    rows = np.maximum.reduceat(np.abs(difference), np.arange(0, difference.shape[0], CELL), axis=0)
    return np.maximum.reduceat(rows, np.arange(0, difference.shape[1], CELL), axis=1)


def _is_noise(difference: np.ndarray, most: float) -> bool:
    return bool(np.abs(difference).max() <= most and abs(difference.mean()) <= MOST_SHIFT)
