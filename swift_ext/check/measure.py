"""Plans each row with training's own template, in parallel. Only counts and problems are kept, never media."""

from __future__ import annotations

import gc
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
from tqdm import tqdm

from swift_ext import media
from swift_ext.bridge.datasets.job import Job
from swift_ext.bridge.templates.encoded import row_plan, sequences, size_of
from swift_ext.check.labels import Label
from swift_ext.check.problems import Problem, resizing
from swift_ext.data.records import Record
from swift_ext.errors import Origin, RowError
from swift_ext.families.spec import media_key
from swift_ext.geometry.load import RowSize
from swift_ext.geometry.plan import MediaPlan
from swift_ext.media.files import fingerprint
from swift_ext.runner.prefixes import Tokens, TokensFile

MOST_WORKERS = 32


@dataclass(slots=True)
class MeasuredRow:
    """What one row comes to. One that cannot be trained on has no `lengths`."""

    split: str
    index: int
    origin: Origin
    lengths: tuple[int, ...] = ()
    """A preference or embedding row has several sequences, and a split one several pieces."""
    sizes: tuple[RowSize, ...] = ()
    """One for each piece."""
    image_tokens: int = 0
    video_tokens: int = 0
    supervised: int = 0
    has_system: bool = False
    has_boxes: bool = False
    starts: tuple[Tokens, ...] = ()
    """One for each piece. `measure_all` moves them to a file."""
    label: Label | None = None
    problems: list[Problem] = field(default_factory=list)


def training_sizes(rows: Sequence[MeasuredRow]) -> list[RowSize]:
    """The size of each thing that is trained on, in the order of the starts."""
    return [size for row in rows if row.split == "training" for size in row.sizes]


def _quick_digest(source: media.Source) -> str:
    """Like `media.digest`, without reading all of the file."""
    return f"{fingerprint(source)} {source.start} {source.end} {source.page}"


def measure(job: Job, split: str, index: int, given: Record, decode: bool) -> MeasuredRow:
    row = MeasuredRow(split, index, Origin.of(given) or Origin(split, index + 1))
    warnings: list[RowError] = []
    try:
        with media.collect_warnings() as of_videos, job.template.naming(given):
            _count(job, row, given, decode, warnings)
    except RowError as error:
        return MeasuredRow(split, index, row.origin, problems=[Problem.of(error, "error", row.origin)])
    row.problems = [Problem.of(warning, "warning", row.origin) for warning in (*warnings, *of_videos)]
    return row


def _count(job: Job, row: MeasuredRow, given: Record, decode: bool, warnings: list[RowError]) -> None:
    template, strategy = job.template, job.args.truncation_strategy
    fingerprints = cache(_quick_digest)
    # Packs depend on the order of the media's hashes, so a job that shares needs training's own.
    identify = media_key if job.options.sharing > 1 else partial(media_key, digest=fingerprints)

    plans: dict[MediaPlan, None] = {}
    planned = template.plan(given, return_length=True)
    pieces = planned if isinstance(planned, list) else [planned]
    row.sizes = tuple(size_of(piece, template.preparer.joined_frames) for piece in pieces)
    for part, sequence in sequences(planned):
        plan = row_plan(sequence)
        row.lengths += (len(plan),)
        row.image_tokens += sum(span.length for span in plan.spans if span.media.kind == "image")
        row.video_tokens += sum(span.length for span in plan.spans if span.media.kind == "video")
        row.supervised += plan.supervised
        if job.options.generative and row.split == "training":
            row.starts += (Tokens.of(plan, identify).shareable(),)
        plans.update(dict.fromkeys(span.media for span in plan.spans))
        warnings += sequence.get("notes") or ()
        if sequence.get("cut_from") and strategy != "split":
            detail = f"--truncation_strategy {strategy} cuts the {part or 'row'} from {sequence['cut_from']} tokens"
            warnings.append(RowError("truncated", f"{detail} to {len(plan)}.", "Raise --max_length to keep it whole."))
    for each in plans:
        if decode:
            for _ in template.preparer.frames(each):
                pass
        warnings += filter(None, [resizing(each, template.preparer.limits)])
    media_keys = [fingerprints(source) for each in plans for source in each.sources]
    row.label = Label.of(given, media_keys, teaches_reply=job.options.generative)
    row.has_system, row.has_boxes = (
        any(message["role"] == "system" for message in given["messages"][:1]),
        bool(given.get("objects")),
    )


def _measure_chunk(job: Job, decode: bool, chunk: tuple[str, range]) -> list[MeasuredRow]:
    split, indices = chunk
    rows = job.splits[split].__getitems__(list(indices))
    return [measure(job, split, index, row, decode) for index, row in zip(indices, rows, strict=True)]


_inherited: dict[str, Job] = {}
"""The job, which a forked worker has without its being pickled."""


def _start_worker(job: Job) -> None:
    torch.set_num_threads(1)
    _inherited["job"] = job


def _work(decode: bool, chunk: tuple[str, range]) -> list[MeasuredRow]:
    return _measure_chunk(_inherited["job"], decode, chunk)


def measure_all(job: Job, decode: bool, workers: int | None) -> tuple[list[MeasuredRow], TokensFile]:
    """The rows of each split in order, and the starts of the usable training rows."""
    total = sum(map(len, job.splits.values()))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(workers or min(cores, MOST_WORKERS), total)
    size = max(1, min(64, total // (8 * workers or 1)))
    chunks = [
        (split, range(start, min(start + size, len(rows))))
        for split, rows in job.splits.items()
        for start in range(0, len(rows), size)
    ]
    measured: list[MeasuredRow] = []
    starts = TokensFile()
    with ExitStack() as stack:
        # Otherwise each full collection walks every imported module, and makes a worker copy their memory.
        gc.freeze()
        stack.callback(gc.unfreeze)
        results: Iterator[list[MeasuredRow]] = map(partial(_measure_chunk, job, decode), chunks)
        if workers > 1:
            pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (job,))
            stack.callback(pool.shutdown, cancel_futures=True)
            results = pool.map(partial(_work, decode), chunks)
        bar = stack.enter_context(tqdm(desc="Decoding" if decode else "Reading", total=total, unit="row", leave=False))
        for rows in results:
            for start in (start for row in rows for start in row.starts):
                starts.append(start)
            measured += (replace(row, starts=()) for row in rows)
            bar.update(len(rows))
    return measured, starts
