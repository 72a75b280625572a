"""Plans a row from its media's headers: what each image and clip becomes, where it stands, and whether all fits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from swift_ext import media
from swift_ext.data.entries import MediaEntry
from swift_ext.data.options import CLIP_OPTIONS, OTHER_OPTIONS, REMARKS, SIZE_OPTIONS, MediaOptions, for_clip
from swift_ext.data.records import Record
from swift_ext.errors import Facts, RowError
from swift_ext.families.spec import Preparer, VideoInput
from swift_ext.geometry import truncation
from swift_ext.geometry.plan import IGNORE, MediaPlan, RowPlan, Span

PLACEHOLDER_IDS = {"image": -201, "video": -202}
"""Hold a tag's place among the ids until its span is put there. No text encodes to them."""

_ROW_SIZES = [name for name in SIZE_OPTIONS if name != "max_pixels"]
"""A row's `max_pixels` has a rule of its own."""

MediaPlans = dict[str, list[MediaPlan]]
"""A row's plans under "image" and "video", each in the order of their tags."""


class MediaPlanner:
    """Finds and plans one row's media, under the options that the row gives. It refuses those that it cannot follow."""

    def __init__(self, preparer: Preparer, root: str | None, beside: str | None, row_options: Record) -> None:
        """`root` is `ROOT_IMAGE_DIR`, `beside` the dataset file's folder, and `row_options` `chat_template_kwargs`."""
        self.preparer, self.warnings = preparer, list[RowError]()
        self._root, self._beside = root, beside
        self._row_options = {name: value for name, value in row_options.items() if value is not None}

    def plan(self, images: Sequence[object], videos: Sequence[object]) -> MediaPlans:
        count = len(images) + len(videos)
        if count > media.MAX_MEDIA_PER_ROW:
            detail = f"The row has {count} images and videos, and the limit is {media.MAX_MEDIA_PER_ROW}."
            raise RowError("too_large", detail, "Split the row.")
        self._has_images = bool(images)
        self._follow_row_options(bool(images or videos))
        with media.collect_warnings() as found:
            plans = {"image": list(map(self._image, images)), "video": list(map(self._video, videos))}
        for warning in found:
            if warning.cause == "span_past_end":
                raise warning
        self.warnings += found
        return plans

    def _follow_row_options(self, has_media: bool) -> None:
        given = self._row_options
        limited = MediaOptions(_only(given, ["max_pixels"]), self.preparer.limits)
        limited.limit_pixels("min_pixels", "max_pixels")
        self.preparer = self._under(limited)
        if has_media:
            _refuse_unused("chat_template_kwargs", {**limited.unused, **_only(given, OTHER_OPTIONS)})

    def _image(self, value: object) -> MediaPlan:
        entry = MediaEntry.of(value)
        source = self._find(value if entry.file is None else entry.file)
        options = MediaOptions({**_only(self._row_options, _ROW_SIZES), **entry.options}, self.preparer.limits)
        if "image" in self.preparer.resizable:
            options.take_size()
        options.limit_pixels("min_pixels", "max_pixels")
        _refuse_unused(source.name, options.unused)
        with _naming(source):
            return self._under(options).plan_image(source)

    def _video(self, value: object) -> MediaPlan:
        entry = MediaEntry.of(value)
        resizable = "video" in self.preparer.resizable
        # A row's size that a clip cannot follow is refused only where no image follows it either.
        sizes = _ROW_SIZES if resizable or not self._has_images else ()
        of_row = _only(self._row_options, (*CLIP_OPTIONS, *sizes))
        # Its `max_pixels` may be meant for its images, so for a clip that only ever lowers the limit.
        limits = self.preparer.limits
        if resizable and "max_pixels" in self._row_options and limits.max_pixels < limits.video_max_pixels:
            of_row["max_pixels"] = limits.max_pixels
        options = MediaOptions(for_clip(of_row, entry.options), limits)
        if resizable:
            options.take_size()
        options.limit_pixels("video_min_pixels", "video_max_pixels")
        most, exact = options.limit_frames()
        clip: VideoInput
        if isinstance(entry.file, list | tuple):
            clip = self._frames(entry.file)
            first = clip[0]
            options.take_listed_rate(self.preparer.rate_options)
        else:
            clip = first = self._find(value if entry.file is None else entry.file).between(*options.take_span())
            if exact:
                options.unused.pop("fps", None)
            options.limit_rate()
            if "max_pixels" not in entry.options and not self._has_images and not resizable:
                options.unused.update(_only(self._row_options, ["max_pixels"]))
        with _naming(first):
            plan = self._under(options).plan_video(clip)
        if self.preparer.writes_times and not plan.listed and options.take_absolute_times():
            offset = media.first_time(first, media.video_header(first))
            plan = replace(plan, times=tuple(offset + time for time in plan.times))
        _refuse_unused(first.name, options.unused)
        if most and (len(plan.frames) > most or (exact and len(plan.frames) != most)):
            detail = f"{first.name} gives this model {len(plan.frames)} frames, and the row asks for {most}."
            remedy = "A clip has no more frames than it holds, and some models take frames in pairs."
            self.warnings.append(RowError("other_frame_count", detail, remedy))
        return plan

    def _frames(self, frames: Sequence[object]) -> tuple[media.Source, ...]:
        if not 0 < len(frames) <= media.MAX_LISTED_FRAMES:
            detail = f"A video is a list of {len(frames)} frames."
            remedy = f"Give 1 to {media.MAX_LISTED_FRAMES} frames."
            raise RowError("too_large" if frames else "bad_media_value", detail, remedy)
        entries = list(map(MediaEntry.of, frames))
        _refuse_unused("A frame", {name: each for entry in entries for name, each in entry.options.items()})
        return tuple(self._find(entry.file) for entry in entries)

    def _find(self, file: object) -> media.Source:
        source = media.resolve(file, self._root, beside=self._beside)
        if error := media.ambiguity(source):
            raise error
        return source

    def _under(self, options: MediaOptions) -> Preparer:
        return self.preparer if options.limits is self.preparer.limits else self.preparer.with_limits(options.limits)


def _refuse_unused(holder: str, options: Record) -> None:
    if names := [str(name) for name in options if name not in REMARKS and not str(name).startswith("_")]:
        remedy = (
            "Remove it. A video file takes start, end, max_frames, and fps or nframes. A list of frames takes "
            "max_frames or nframes. Only some models also take sizes, or times for listed frames."
        )
        raise RowError("unused_option", f"{holder} comes with {', '.join(names)[:200]}, which cannot be used.", remedy)


def _only(options: Record, names: Sequence[str]) -> Record:
    return {name: options[name] for name in names if name in options}


@contextmanager
def _naming(source: media.Source) -> Iterator[None]:
    """The rule that refuses an extreme shape knows only the size."""
    try:
        yield
    except RowError as error:
        if error.cause == "extreme_shape":
            error.detail = f"{source.name}: {error.detail}"
        raise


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
        remedy = "Raise --max_length, lower the media limits, or shorten the text."
        raise RowError("too_long", detail, remedy, facts=Facts(tokens=len(row)))
    return pieces
