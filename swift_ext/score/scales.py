"""Finds the scale of stored replies' boxes and points, which no model is at hand to tell."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, median

from swift_ext import metrics
from swift_ext.errors import SetupError
from swift_ext.geometry.plan import Size
from swift_ext.metrics import Box, Reference
from swift_ext.metrics.objects import THOUSANDTHS, Notation
from swift_ext.metrics.replies import final_answer
from swift_ext.score.stored import StoredReply

Scale = Callable[[Size], tuple[float, float]]
"""What x and y run up to on an image of some size."""

SCALES: dict[str, Scale] = {
    "1000": lambda _: THOUSANDTHS,
    "100": lambda _: (100, 100),
    "1": lambda _: (1, 1),
    "pixels": lambda size: size,
}
"""The values of `--box_scale`."""
MOST_TRIED = 200
CLEARLY_BETTER = 0.2
MOST_OUTSIDE = 0.1
"""The share of replies that may pass 1000, as a poor model's do now and then."""


def on_stored_scale(
    path: str, references: Sequence[Reference | None], replies: Sequence[StoredReply], box_scale: str | None
) -> list[Reference | None]:
    """Return `references`, which run to 1000, on the scale of their replies. Raise if that is in doubt."""
    if box_scale and not any(reference and _from_objects(reference) for reference in references):
        raise SetupError(
            '--box_scale needs rows with "objects". Boxes that are written out are compared as they stand.'
        )
    scaled, unknown = list(references), []
    for index, (reference, reply) in enumerate(zip(references, replies, strict=True)):
        if reference is None or reply.text is None or not _from_objects(reference):
            continue
        if box_scale:
            scaled[index] = _on(reference, SCALES[box_scale])
        elif reply.labels and (as_labelled := _as_labelled(reference, final_answer(reply.labels))):
            scaled[index] = as_labelled
        else:
            unknown.append((reference, final_answer(reply.text)))
    if doubt := _doubt(unknown[:: len(unknown) // MOST_TRIED + 1]):
        raise SetupError(
            f"The boxes and points in {path} may not run from 0 to 1000: {doubt}. Give --box_scale "
            f"({', '.join(SCALES)}). For pixels of a resized image, as Qwen2.5-VL writes, score with --model, or "
            "keep the labels that `swift-ext infer` stores."
        )
    return scaled


def _from_objects(reference: Reference) -> list[Box]:
    """Those that a row writes out are on whatever scale it chose."""
    return [place for place in (*reference.boxes, *reference.points) if place.taught]


def _on(reference: Reference, scale: Scale) -> Reference:
    return _with_scales(reference, list(map(scale, reference.notation.sizes or [THOUSANDTHS])))


def _with_scales(reference: Reference, scales: Sequence[tuple[float, float]]) -> Reference:
    return Reference.of(reference.row, Notation(reference.notation.sizes, scales), reply_first=True)


def _as_labelled(reference: Reference, labels: str) -> Reference | None:
    """Return the reference on a scale on which its boxes round to those in `labels`. None if there is none."""
    places = reference.places(labels, pairs_are_points=not reference.boxes)
    if (len(places.boxes), len(places.points)) != (len(reference.boxes), len(reference.points)):
        return None
    pairs = list(zip((*reference.boxes, *reference.points), (*places.boxes, *places.points), strict=True))
    scales = []
    for image in range(len(reference.notation.sizes) or 1):
        own = [(true, written) for true, written in pairs if true.taught and true.image == image]
        width, height = _extent(own, 0), _extent(own, 1)
        if width is None or height is None:
            return None
        scales.append((width, height))
    scaled = _with_scales(reference, scales)
    return replace(scaled, answers=tuple(dict.fromkeys((labels, *scaled.answers))))


def _extent(pairs: Sequence[tuple[Box, Box]], axis: int) -> float | None:
    """Return what one axis runs up to, given boxes in thousandths and as they were rounded on the other scale."""
    least, most = 0.0, math.inf
    for true, written in pairs:
        for thousandths, value in zip(true.corners[axis::2], written.corners[axis::2], strict=True):
            if thousandths > 0:
                least = max(least, 1000 * (value - 0.5) / thousandths)
                most = min(most, 1000 * (value + 0.5) / thousandths)
    if least - 1e-6 <= 1000 <= most + 1e-6:
        return 1000
    return (least + most) / 2 if least <= most + 1e-6 else None


def _doubt(pairs: Sequence[tuple[Reference, str]]) -> str:
    """Return what speaks against thousandths, if anything does."""
    read = [(reference, reply, reference.places(reply).all) for reference, reply in pairs]
    placed = [(reference, reply, places) for reference, reply, places in read if places]
    if not placed:
        return ""
    largest = [max(max(place.corners) for place in places) for _, _, places in placed]
    if fmean(value > 1001 for value in largest) > MOST_OUTSIDE:
        return f"they run up to {max(largest):g}"
    if max(largest) <= 1 and any(value % 1 for value in largest):
        return "none is above 1"
    tried = {f"with --box_scale {name}": scale for name, scale in SCALES.items()}
    if resized := _resized([(reference, places) for reference, _, places in placed]):
        tried["as pixels of resized images"] = resized
    marks = {
        name: fmean(_mark(_on(reference, scale), reply) for reference, reply, _ in placed)
        for name, scale in tried.items()
    }
    best, usual = max(marks, key=marks.__getitem__), marks["with --box_scale 1000"]
    if marks[best] >= max(0.5, usual + CLEARLY_BETTER):
        return f"they score {usual:.0%} so, and {marks[best]:.0%} {best}"
    return ""


def _resized(pairs: Sequence[tuple[Reference, Sequence[Box]]]) -> Scale | None:
    """Guess the number of pixels that the model shrank large images to, from how far out its boxes lie."""
    areas = []
    for reference, places in pairs:
        true = _from_objects(reference)
        if reference.notation.sizes and len(true) == len(places):
            size = reference.notation.sizes[true[0].image]
            in_pixels = sum(sum(reference.notation.pixels(each.corners, each.image)) for each in true)
            ratio = sum(sum(place.corners) for place in places) / (in_pixels or 1)
            areas.append(size[0] * size[1] * ratio**2)
    # A single point would fit some size by chance.
    if sum(len(place.corners) for _, places in pairs for place in places) < 8 or not areas or median(areas) <= 0:
        return None
    area = median(areas)

    def scale(size: Size) -> tuple[float, float]:
        factor = math.sqrt(area / (size[0] * size[1]))
        return size[0] * factor, size[1] * factor

    return scale


def _mark(reference: Reference, reply: str) -> float:
    name = "call" if reference.calls else "iou" if reference.boxes else "point"
    return metrics.reward(name, reply, reference) or 0.0
