"""Adds the measured rows up into what the terminal, the JSON file and the page all show."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from swift_ext.bridge.datasets.job import Job
from swift_ext.bridge.datasets.skipping import FILTERED
from swift_ext.check.measure import MeasuredRow
from swift_ext.check.problems import Problem, Severity
from swift_ext.data.records import FileError
from swift_ext.errors import RowError
from swift_ext.geometry import packing
from swift_ext.settings import Settings

SUGGESTED_SHARING = 8


@dataclass(frozen=True)
class Findings:
    """docs/check.md describes each field."""

    rows: int
    usable_rows: int
    problems: list[Problem]
    model_type: str
    max_length: int | None
    decoded: bool
    tokens: dict[str, int]
    lengths: dict[str, int]
    packing: dict[str, Any] | None
    sharing: dict[str, Any] | None
    serving: list[str]
    row_tokens: list[dict[str, Any]]

    def count(self, severity: Severity) -> int:
        return sum(problem.severity == severity for problem in self.problems)

    def causes(self) -> list[tuple[Severity, str, list[Problem]]]:
        """Errors first, and the commonest first."""
        groups: dict[tuple[Severity, str], list[Problem]] = {}
        for problem in self.problems:
            groups.setdefault((problem.severity, problem.cause), []).append(problem)
        return sorted(((*key, group) for key, group in groups.items()), key=lambda each: (each[0], -len(each[2])))

    @property
    def verdict(self) -> str:
        if not self.count("error"):
            return f"All {self.usable_rows:,} rows can be trained on."
        errors = f"{self.count('error'):,} error{'s' * (self.count('error') != 1)}"
        return f"{errors}: {self.usable_rows:,} of {self.rows:,} rows can be trained on."

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "problems": [asdict(problem) for problem in self.problems]}


def gather(job: Job, rows: Sequence[MeasuredRow], decoded: bool) -> Findings:
    usable = [row for row in rows if row.lengths]
    training = [row for row in usable if row.split == "training"]
    dropped = {Problem.of(error, "warning" if error.cause == FILTERED else "error") for error in job.dropped}
    files = {Problem.of(error, "error") for error in job.dropped if isinstance(error, FileError)}
    problems = {*dropped, *(problem for row in rows for problem in row.problems), *_leaks(usable)}
    per_row = [_row_tokens(row) for row in sorted(usable, key=lambda row: (row.origin.file, row.origin.line))]
    lengths = sorted(max(row.lengths) for row in usable)
    quantiles = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1} if lengths else {}
    return Findings(
        rows=len(rows) + len(dropped - files),
        usable_rows=len(usable),
        problems=sorted(problems),
        model_type=job.template.family.name,
        max_length=job.args.max_length,
        decoded=decoded,
        tokens={key: sum(row[key] for row in per_row) for key in ("total", "text", "image", "video", "supervised")},
        lengths={name: lengths[round(share * (len(lengths) - 1))] for name, share in quantiles.items()},
        packing=_packing(job.args, training) if training else None,
        sharing=_sharing(job.args, job.template.settings, training) if training and training[0].signatures else None,
        serving=list(_serving(job, usable)),
        row_tokens=per_row,
    )


def _row_tokens(row: MeasuredRow) -> dict[str, Any]:
    total = sum(row.lengths)
    where = {"file": row.origin.file, "line": row.origin.line, "split": row.split}
    counts = {"text": total - row.image_tokens - row.video_tokens, "image": row.image_tokens, "video": row.video_tokens}
    return {**where, "total": total, **counts, "supervised": row.supervised}


def _leaks(rows: Sequence[MeasuredRow]) -> Iterator[Problem]:
    trained = {key: row.origin for row in reversed(rows) if row.split == "training" for key, _ in row.media}
    for row in (row for row in rows if row.split == "validation"):
        for key, name in [each for each in row.media if each[0] in trained][:1]:
            detail = f"{name} is also in the training set, at {trained[key]}."
            remedy = "Split by image or video, or validation will flatter the model."
            yield Problem.of(RowError("shared_with_training", detail, remedy, row.origin), "warning")


def _items(args: Any, rows: Sequence[MeasuredRow]) -> list[tuple[int, ...]]:
    """The lengths of what a batch counts as one. Each piece of a split row stands alone."""
    if args.truncation_strategy == "split":
        return [(length,) for row in rows for length in row.lengths]
    return [row.lengths for row in rows]


def _capacity(args: Any, lengths: Sequence[int]) -> int:
    return int(args.packing_length or args.max_length or max(lengths))


def _packing(args: Any, rows: Sequence[MeasuredRow]) -> dict[str, Any]:
    """Padding is that of one random order of the rows."""
    items, size = _items(args, rows), args.per_device_train_batch_size
    lengths = [sum(item) for item in items]
    capacity, in_order = _capacity(args, lengths), args.packing_strategy == "sequential"
    packs = len(packing.fill_packs([packing.Group((n,)) for n in range(len(items))], lengths, capacity, in_order))
    random.Random(args.data_seed).shuffle(items)
    batches = [[length for item in items[at : at + size] for length in item] for at in range(0, len(items), size)]
    padding = sum(max(batch) * len(batch) - sum(batch) for batch in batches)
    summary = (
        f"Batches of {size} hold {padding:,} padding tokens ({padding / (padding + sum(lengths)):.1%} of all). "
        f"--packing {'leaves' if args.packing else 'would leave'} none, and put{'s' * args.packing} {len(items):,} "
        f"rows in {packs:,} pack{'s' * (packs != 1)} of up to {capacity:,} tokens."
    )
    return {"enabled": args.packing, "batch_size": size, "padding": padding, "packs": packs, "summary": summary}


def _sharing(args: Any, settings: Settings, rows: Sequence[MeasuredRow]) -> dict[str, Any]:
    signatures = [signature for row in rows for signature in row.signatures]
    lengths = [length for row in rows for length in row.lengths]
    asked = settings.share_prefix > 1
    most = settings.share_prefix if asked else SUGGESTED_SHARING
    groups = packing.find_groups(signatures, lengths, most, _capacity(args, lengths), args.data_seed or 0)
    saved = sum(group.saved for group in groups)
    summary = packing.sharing_summary(signatures, lengths, saved, most)
    if not (enabled := asked and args.packing):
        summary += f" It is off: it needs SWIFT_EXT_SHARE_PREFIX={most} and --packing true."
    more = packing.saved_by_media_first(signatures, most)
    return {"enabled": enabled, "rows": most, "saved": saved, "more_with_media_first": more, "summary": summary}


def _serving(job: Job, rows: Sequence[MeasuredRow]) -> Iterator[str]:
    """Where a server with its defaults would show the model something else than training does."""
    template, bare = job.template, sum(not row.has_system for row in rows)
    defaults = template.preparer.defaults.in_force()
    for name, value in template.preparer.limits.in_force().items():
        if value != defaults[name]:
            yield f"{name.upper()} is {value:,} here and {defaults[name]:,} by default. Serve with the same limit."
    trained, served = template.template_meta.default_system or None, template.family.server_system
    if bare and trained != served and template.family.task == "causal_lm":
        ours, theirs = (repr(each[:200]) if each else "none" for each in (trained, served))
        remedy = "Send the trained one with each request." if trained else f"Train with --system {theirs}."
        yield f"Rows without a system prompt ({bare:,}) train with {ours}, and a server adds {theirs}. {remedy}"
    yield from template.preparer.serving_notes(has_video=any(row.video_tokens for row in rows))
