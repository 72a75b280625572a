"""Turns the options that a row gives for one image or clip into limits for it alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from swift_ext.data.records import Record
from swift_ext.errors import RowError
from swift_ext.limits import Limits
from swift_ext.media import MAX_LISTED_FRAMES

SIZE_OPTIONS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
CLIP_OPTIONS = (
    *("start", "end", "video_start", "video_end", "absolute_times"),
    *("fps", "nframes", "max_frames", "raw_fps", "sample_fps"),
)
"""These and the sizes are used, if they stand beside a file's path, in its part or in `chat_template_kwargs`."""
SPAN_COLUMNS = ("video_start", "video_end")
"""These may also be columns. A plain `start` may not, since it could as well be the answer to "When?"."""
OTHER_OPTIONS = (
    *("total_pixels", "video_min_pixels", "video_max_pixels", "min_frames", "num_frames", "video_fps"),
    *("start_time", "end_time", "max_num", "mm_processor_kwargs"),
)
"""Options for media that other tools read, and that are refused here."""
REMARKS = ("id", "name", "filename", "file_name", "width", "height", "size", "duration", "caption", "alt", "detail")
"""Keys beside a file that describe it, or are a hint to another server, and change nothing here."""


def with_span_columns(row: Record) -> Record:
    """The row, with its columns `video_start` and `video_end` among the options for all its clips."""
    span = {name: row[name] for name in SPAN_COLUMNS if row.get(name) not in (None, "")}
    if not span or not row.get("videos"):
        return row
    return {**row, "chat_template_kwargs": {**span, **(row.get("chat_template_kwargs") or {})}}


def for_clip(of_row: Record, of_entry: Record) -> Record:
    """A clip's options, with one spelling for the span. Its own hold over the row's."""
    spelled = [
        {
            name.removeprefix("video_") if name in ("video_start", "video_end") else name: value
            for name, value in each.items()
        }
        for each in (of_row, of_entry)
    ]
    if "fps" in of_entry or "nframes" in of_entry:
        spelled[0] = {name: value for name, value in spelled[0].items() if name not in ("fps", "nframes")}
    if "raw_fps" in of_entry or "sample_fps" in of_entry:
        spelled[0] = {name: value for name, value in spelled[0].items() if name not in ("raw_fps", "sample_fps")}
    return {**spelled[0], **spelled[1]}


class MediaOptions:
    """Each method takes its options out of `unused`, provided that the model has the limit that they set."""

    def __init__(self, given: Record, limits: Limits) -> None:
        self.unused, self.limits = dict(given), limits

    def take_span(self) -> tuple[Any, Any]:
        """The start and the end as they are given, or None."""
        return self.unused.pop("start", None), self.unused.pop("end", None)

    def limit_pixels(self, lower: str, upper: str) -> None:
        """`min_pixels` and `max_pixels` set the limits named `lower` and `upper`. The first gives way unless given."""
        if not getattr(self.limits, upper):
            return
        if most := self._count("max_pixels", math.inf):
            self._set(**{lower: min(most, getattr(self.limits, lower)), upper: most})
        if least := self._count("min_pixels", math.inf):
            if least > getattr(self.limits, upper) and (most or upper == "max_pixels"):
                detail = f"min_pixels is {least}, and at most {getattr(self.limits, upper)} pixels are allowed."
                raise RowError("bad_media_option", detail, f"Lower it, or raise max_pixels or {upper.upper()}.")
            self._set(**{lower: least, upper: max(least, getattr(self.limits, upper))})

    def take_size(self) -> None:
        """Follow `resized_width` and `resized_height`, if they are given. They hold over the row's limits in pixels."""
        if "resized_width" not in self.unused or "resized_height" not in self.unused:
            return
        self._set(resized=(self._count("resized_width", math.inf), self._count("resized_height", math.inf)))
        self.unused.pop("min_pixels", None)
        self.unused.pop("max_pixels", None)

    def take_listed_rate(self, names: Sequence[str]) -> None:
        """The first of `names` that is given says how many of the listed frames make a second."""
        if rates := [self._number(name) for name in names if name in self.unused]:
            self._set(listed_fps=rates[0])

    def take_absolute_times(self) -> bool:
        """Whether a span is to keep its file's times, and not count from 0."""
        value = self.unused.pop("absolute_times", False)
        if not isinstance(value, bool):
            raise RowError("bad_media_option", f"absolute_times is {value!r:.40}.", "Give true or false.")
        return value

    def limit_rate(self) -> None:
        if self.limits.fps and "fps" in self.unused:
            self._set(fps=self._number("fps"))

    def limit_frames(self) -> tuple[int, bool]:
        """The most frames that the row allows, or 0, and whether it asks for just so many."""
        if not self.limits.fps_max_frames:
            return 0, False
        exact, cap = (self._count(name, MAX_LISTED_FRAMES) for name in ("nframes", "max_frames"))
        most = min(filter(None, (exact, cap)), default=0)
        if most:
            self._set(fps_max_frames=most, fps_min_frames=most if exact else min(most, self.limits.fps_min_frames))
        return most, bool(exact)

    def _set(self, **values: Any) -> None:
        self.limits = replace(self.limits, **values)

    def _count(self, name: str, most: float) -> int:
        if name not in self.unused:
            return 0
        number = self._number(name)
        if number != int(number) or number > most:
            bound = "" if most == math.inf else f" up to {most}"
            raise RowError("bad_media_option", f"{name} is {number:g}.", f"Give a whole number{bound}.")
        return int(number)

    def _number(self, name: str) -> float:
        value = self.unused.pop(name)
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        if not 0 < number < math.inf:
            raise RowError("bad_media_option", f"{name} is {value!r:.40}.", "Give a number above 0.")
        return number
