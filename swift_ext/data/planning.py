"""Plans a row from its media's headers: what each image and clip becomes, where it stands, and whether all fits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from swift_ext import media
from swift_ext.errors import RowError
from swift_ext.families.spec import Preparer, VideoInput
from swift_ext.geometry import truncation
from swift_ext.geometry.plan import IGNORE, MediaPlan, RowPlan, Span

PLACEHOLDER_IDS = {"image": -201, "video": -202}
"""Hold a tag's place among the ids until its span is put there. No text encodes to them."""

MediaPlans = dict[str, list[MediaPlan]]
"""A row's plans under "image" and "video", each in the order of their tags."""


def plan_media(
    preparer: Preparer, images: Sequence[object], videos: Sequence[object], root: str | None, max_pixels: int | None
) -> MediaPlans:
    """Find and plan each entry of a row's `images` and `videos`. `max_pixels` is the row's own limit, if any."""
    count = len(images) + len(videos)
    if count > media.MAX_MEDIA_PER_ROW:
        detail = f"The row has {count} images and videos, and the limit is {media.MAX_MEDIA_PER_ROW}."
        raise RowError("too_large", detail, "Split the row.")
    if max_pixels and preparer.limits.max_pixels:
        least = min(max_pixels, preparer.limits.min_pixels)
        preparer = preparer.with_limits(replace(preparer.limits, min_pixels=least, max_pixels=max_pixels))
    plans: MediaPlans = {"image": [], "video": []}
    found_images = (media.resolve(value, root) for value in images)
    found_videos = (_find_video(value, root) for value in videos)
    for kind, sources in (("image", found_images), ("video", found_videos)):
        for source in sources:
            try:
                plans[kind].append(getattr(preparer, f"plan_{kind}")(source))
            except RowError as error:
                if error.cause == "extreme_shape":
                    error.detail = f"{(source[0] if isinstance(source, tuple) else source).name}: {error.detail}"
                raise
    return plans


def _find_video(value: object, root: str | None) -> VideoInput:
    if not isinstance(value, list | tuple):
        return media.resolve(value, root)
    if not 0 < len(value) <= media.MAX_LISTED_FRAMES:
        detail = f"A video is a list of {len(value)} frames."
        raise RowError(
            "too_large" if value else "bad_media_value", detail, f"Give 1 to {media.MAX_LISTED_FRAMES} frames."
        )
    return tuple(media.resolve(frame, root) for frame in value)


def insert_spans(text: RowPlan, plans: Mapping[str, Sequence[MediaPlan]], preparer: Preparer) -> RowPlan:
    """Replace each placeholder id in `text` with its image's or clip's span. A span takes no loss."""
    waiting = {PLACEHOLDER_IDS[kind]: list(each) for kind, each in plans.items()}
    ids: list[int] = []
    labels: list[int] = []
    weights: list[float] = []
    spans, done = [], 0
    for place in [*(index for index, token in enumerate(text.ids) if token in waiting), len(text)]:
        ids += text.ids[done:place]
        labels += (text.labels or [])[done:place]
        weights += (text.weights or [])[done:place]
        if place < len(text):
            plan = waiting[text.ids[place]].pop(0)
            tokens, offsets = preparer.tokens(plan)
            spans.append(Span(len(ids), len(tokens), offsets, plan))
            ids += tokens
            labels += [IGNORE] * len(tokens)
            weights += [0.0] * len(tokens)
        done = place + 1
    if any(waiting.values()):
        detail = "Some of the row's media has no place in the prompt, as when its tag is in dropped reasoning."
        raise RowError("more_media_than_tags", detail, "Put each tag in a user or tool message.")
    return RowPlan(ids, text.labels and labels, text.weights and weights, tuple(spans))


def fit(row: RowPlan, limit: int | None, strategy: str) -> list[RowPlan]:
    """The pieces of `row` to use under a `--truncation_strategy`: none over `limit`, and none that teaches nothing."""
    pieces = _cut(row, limit, strategy)
    if row.labels is None:
        return pieces
    if teaching := [piece for piece in pieces if piece.supervised]:
        return teaching
    if row.supervised:
        detail = f"Cut from {len(row)} tokens to max_length, the row has no supervised token left."
        raise RowError("no_supervised_tokens", detail, "Raise --max_length or lower the media limits.")
    raise RowError(
        "no_supervised_tokens", "The row has no supervised token.", "Add an assistant reply that takes a loss."
    )


def _cut(row: RowPlan, limit: int | None, strategy: str) -> list[RowPlan]:
    if limit is None or len(row) <= limit:
        return [row]
    if strategy == "split":
        pieces = truncation.split(row, limit)
    else:
        shorten = {"left": truncation.keep_end, "right": truncation.keep_start}.get(strategy)
        piece = shorten and shorten(row, limit)
        pieces = [piece] if piece else None
    if not pieces:
        of_media = sum(span.length for span in row.spans)
        detail = f"The row has {len(row)} tokens, {of_media} of them for media, and max_length is {limit}."
        raise RowError("too_long", detail, "Raise --max_length, lower the media limits, or shorten the text.")
    return pieces
