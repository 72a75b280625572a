"""Sample rows as the model sees them, in HTML. Whatever comes from the dataset is escaped."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from itertools import groupby
from typing import Any

from swift_ext.bridge.datasets.job import Job
from swift_ext.bridge.templates.encoded import row_plan
from swift_ext.check.measure import MeasuredRow, sequences
from swift_ext.check.pictures import Box, figure
from swift_ext.errors import RowError
from swift_ext.geometry.plan import IGNORE, MediaPlan, RowPlan

SAMPLES = 6
MOST_FIGURES = 8
MOST_CHARACTERS = 4000


def choose(rows: Sequence[MeasuredRow]) -> list[MeasuredRow]:
    """The first row of each kind, then the longest, then the first few."""
    usable = sorted((row for row in rows if row.lengths), key=lambda row: (row.origin.file, row.origin.line))
    kinds = {(row.has_boxes, row.video_tokens > 0, row.image_tokens > 0): row for row in reversed(usable)}
    longest = [max(usable, key=lambda row: max(row.lengths))] if usable else []
    wanted = [*(kinds[kind] for kind in sorted(kinds, reverse=True)), *longest, *usable[:SAMPLES]]
    return list({(row.split, row.index): row for row in wanted}.values())[:SAMPLES]


def render(job: Job, row: MeasuredRow) -> str:
    given = job.splits[row.split][row.index]
    try:
        parts = sequences(job.template.plan(given, return_length=True))
        body = "".join(_sequence(job, name, row_plan(sequence), given) for name, sequence in parts)
    except RowError as error:
        body = f'<p class="error">[{error.cause}] {escape(error.message)} --decode finds every such row.</p>'
    about = f"{row.split}, {sum(row.lengths):,} tokens" + f", {row.supervised:,} with a loss" * bool(row.supervised)
    return f"<article><h3>{escape(str(row.origin))} <small>{about}</small></h3>{body}</article>"


def _sequence(job: Job, name: str, plan: RowPlan, given: dict[str, Any]) -> str:
    images = [span for span in plan.spans if span.media.kind == "image"]
    own = name == "rejected" and given.get("rejected_messages")
    objects = given.get("rejected_objects" if own else "objects") if name not in ("positive", "negative") else None
    figures = [
        figure(job.template.preparer, span.media, _boxes(objects, images.index(span), span.media))
        if objects and span in images
        else figure(job.template.preparer, span.media, ())
        for span in plan.spans[:MOST_FIGURES]
    ]
    if more := len(plan.spans) - len(figures):
        figures.append(f"<p>{more} more are not shown.</p>")
    heading = f"<h4>{name}</h4>" * bool(name)
    shown = f"<div>{''.join(figures)}</div>" * bool(figures)
    return f'{heading}<div class="sequence">{shown}<pre>{_text(job.template.tokenizer, plan)}</pre></div>'


def _boxes(objects: dict[str, Any], image: int, plan: MediaPlan) -> list[Box]:
    boxes, names, image_ids = (objects.get(key) or [] for key in ("bbox", "ref", "image_id"))
    extent = (1, 1) if objects.get("bbox_type") == "norm1" else plan.original
    return [
        Box(
            tuple(value / extent[index % 2] for index, value in enumerate(box)),
            str(names[number]) if len(names) == len(boxes) else f"box {number + 1}",
        )
        for number, box in enumerate(boxes)
        if (image_ids[number] if number < len(image_ids) else 0) == image
    ]


def _text(tokenizer: Any, plan: RowPlan) -> str:
    def weight(index: int) -> float:
        if not plan.labels or not index or plan.labels[index] == IGNORE:
            return 0.0
        return plan.weights[index] if plan.weights else 1.0

    html, done = [], 0
    for span in [*plan.spans, None]:
        for value, indices in groupby(range(done, span.start if span else len(plan)), weight):
            text = tokenizer.decode([plan.ids[index] for index in indices], clean_up_tokenization_spaces=False)
            shown = escape(text[:MOST_CHARACTERS])
            if len(text) > MOST_CHARACTERS:
                shown += f'<span class="chip">{len(text) - MOST_CHARACTERS:,} more characters</span>'
            kind = "none" if not value else "light" if value < 1 else "heavy" if value > 1 else "full"
            html.append(f'<span class="loss {kind}" title="loss weight {value:g}">{shown}</span>')
        if span:
            html.append(f'<span class="chip">{span.media.kind}, {span.length:,} tokens</span>')
            done = span.end
    return "".join(html)
