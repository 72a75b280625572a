"""One row for the report: its media with boxes, its question, and its replies with the differences marked."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from PIL import Image
from rapidfuzz.distance import Indel

from swift_ext import media
from swift_ext.bridge.templates.references import find_media
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.entries import MediaEntry, as_list
from swift_ext.data.in_order import RowOrError
from swift_ext.errors import RowError
from swift_ext.families.frames import evenly
from swift_ext.metrics import Box
from swift_ext.metrics.replies import final_answer
from swift_ext.report.pictures import FRAME_PIXELS, Figure, Frame, Outline, Picture
from swift_ext.score.answers import Run
from swift_ext.score.results import Results, drawn_notation
from swift_ext.score.searches import passages

MOST_FIGURES = 4
MOST_FRAMES = 8
MOST_CHARACTERS = 3000
DOT = 0.006
"""Half the side of the box that shows a point, as a share of the image."""

Pieces = list[tuple[str, bool]]
"""Stretches of text, and whether each is marked."""


@dataclass(frozen=True)
class Text:
    label: str
    pieces: Pieces
    note: str = ""
    kind: str = ""
    """A CSS class."""


@dataclass(frozen=True)
class Card:
    origin: str
    figures: list[Figure]
    texts: list[Text]


def card(results: Results, index: int, runs: Sequence[Run]) -> Card:
    """The row with the answers of `runs`, of which the last is the one under review."""
    row = results.rows[index]
    if runs[-1].answers[index].reference is None:
        return _search_card(row, index, runs)
    has_places = not {"iou", "point", "call"}.isdisjoint(results.metrics)
    figures = list(figures_of(runs[-1].template, row, _outlines(row, index, runs) if has_places else []))
    return Card(str(row.origin), figures, [Text("Question", _plain(question_of(row))), *_replies(results, index, runs)])


def _replies(results: Results, index: int, runs: Sequence[Run]) -> Iterator[Text]:
    for run in runs:
        answer = run.answers[index]
        if answer.reference is None:
            continue
        reply = final_answer(answer.reply or "") or (answer.reply or "").strip()
        nearest = min(answer.reference.answers, key=lambda text: Indel.normalized_distance(text, reply))
        lacking, spare = marked_differences(_shortened(nearest), _shortened(reply))
        values = ((name, results.row_value(run, index, name)) for name in results.metrics)
        note = ", ".join(f"{name} {value:.0%}" for name, value in values if value is not None)
        if answer.cut:
            note += ", cut off"
        yield Text(run.name, spare, note, "reply") if reply else Text(run.name, _plain("(empty)"), note, "missing")
        if run is runs[-1]:
            yield Text("Right answer", lacking, kind="reference")
            yield from (Text("or", _plain(text)) for text in answer.reference.answers if text != nearest)


def marked_differences(reference: str, reply: str) -> tuple[Pieces, Pieces]:
    """Both texts, with the words and numbers that the other lacks marked."""
    # Scripts without spaces are compared character by character.
    left, right = (re.findall(r"[0-9A-Za-z\u00c0-\u052f]+|.", text, re.DOTALL) for text in (reference, reply))
    steps = Indel.opcodes(left, right)
    return (
        [(text, step.tag != "equal") for step in steps if (text := "".join(left[step.src_start : step.src_end]))],
        [(text, step.tag != "equal") for step in steps if (text := "".join(right[step.dest_start : step.dest_end]))],
    )


def _search_card(row: RowOrError, index: int, runs: Sequence[Run]) -> Card:
    shown = [("Query", row, ""), ("Right passage", passages(row, "positive")[0], "")]
    for run in runs:
        for nearest, _ in run.answers[index].found[:1]:
            shown.append((f"First for {run.name}", nearest, f"the right one is number {run.answers[index].places[0]}"))
    figures = [
        replace(figure, name=f"{label}:", caption=figure.name)
        for label, part, _ in shown
        for figure in figures_of(runs[-1].template, part, [])
    ]
    texts = [Text(label, _plain(question_of(part) or "(an image)"), note) for label, part, note in shown]
    return Card(str(row.origin), figures, texts)


def question_of(row: RowOrError) -> str:
    """The last thing that the user says, without the tags of its media."""
    asked = [each["content"] for each in row.record.get("messages") or () if each["role"] == "user"]
    names = iter((row.record.get("objects") or {}).get("ref") or ())
    filled = [re.sub("<ref-object>", lambda tag: str(next(names, tag[0])), str(each)) for each in asked]
    return re.sub("<image>|<video>", "", filled[-1]).strip() if filled else ""


def _shortened(text: str) -> str:
    more = len(text) - MOST_CHARACTERS
    return f"{text[:MOST_CHARACTERS]} … ({more:,} more characters)" if more > 0 else text


def _plain(text: str) -> Pieces:
    return [(_shortened(text), False)]


def _outlines(row: RowOrError, index: int, runs: Sequence[Run]) -> list[tuple[int, Outline]]:
    """The true boxes and each run's, each with the number of its image."""
    outlines = []
    for run in runs:
        reference, reply = run.answers[index].reference, final_answer(run.answers[index].reply or "")
        notation = drawn_notation(run, run.answers[index], row)
        if reference is None or notation is None or not notation.sizes:
            continue
        true = (*reference.boxes, *reference.points)
        drawn: list[tuple[Box, str, str]] = [(box, "true", "true") for box in true if run is runs[-1]]
        kind, who = ("predicted", "predicted") if run is runs[-1] else ("earlier", run.name)
        drawn += [(each.box, kind, who) for each in reference.match(reply)]
        drawn += [(each, kind, who) for each in reference.places(reply).points if true]
        for box, kind, who in drawn:
            pixels, size = notation.pixels(box.corners, box.image), notation.sizes[box.image]
            corners = [value / size[axis % 2] for axis, value in enumerate(pixels)]
            if box.is_point:
                corners = [value + side * DOT for side in (-1, 1) for value in corners]
            outlines.append((box.image, Outline(corners, f"{who}: {box.name}" if box.name else who, kind)))
    return outlines


def figures_of(
    template: MediaTemplate | None, row: RowOrError, outlines: Sequence[tuple[int, Outline]]
) -> Iterator[Figure]:
    """The row's media as stored. Stored replies can be scored without it, so a missing file is only remarked on."""
    entries = [
        (column, *each) for column in ("images", "videos") for each in enumerate(as_list(row.record.get(column)))
    ]
    for column, number, value in entries[:MOST_FIGURES]:
        try:
            if column == "videos":
                yield _clip(template, row, value)
                continue
            image = media.read_image(source := find_media(template, row.record, value))
            picture = Picture.of(image, outlines=[outline for place, outline in outlines if place == number])
            yield Figure(source.name.rpartition("/")[2], f"{image.width} × {image.height}", picture)
        except RowError as error:
            yield Figure("Not shown.", error.detail)
    if len(entries) > MOST_FIGURES:
        yield Figure("Not shown.", f"The row has {len(entries) - MOST_FIGURES} more images or videos.")


def _clip(template: MediaTemplate | None, row: RowOrError, value: object) -> Figure:
    entry = MediaEntry.of(value)
    if isinstance(entry.file, list):
        sources = [find_media(template, row.record, each) for each in entry.file]
        first, count = sources[0], len(sources)
        shown = list(evenly(count, min(count, MOST_FRAMES))[0])
        images = [media.read_image(sources[index]) for index in shown]
    else:
        first = find_media(template, row.record, value).between(entry.options.get("start"), entry.options.get("end"))
        count = media.video_header(first).frames
        shown = list(evenly(count, min(count, MOST_FRAMES))[0])
        images = list(map(Image.fromarray, media.read_frames(first, shown)))
    frames = [Frame(Picture.of(image, FRAME_PIXELS), f"frame {n}") for n, image in zip(shown, images, strict=True)]
    return Figure(first.name.rpartition("/")[2], f"{len(shown)} of {count:,} frames", frames=frames)
