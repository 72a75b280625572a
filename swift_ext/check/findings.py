"""Adds the measured rows up into what the terminal, the JSON file and the page all show."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Final, TypedDict

from swift_ext.bridge.datasets.job import Job
from swift_ext.bridge.datasets.splitting import leaks_between
from swift_ext.check.estimate import Estimate
from swift_ext.check.labels import LabelledRow, label_warnings
from swift_ext.check.measure import MeasuredRow, training_sizes
from swift_ext.check.plan import Plan, obstacle_to_plan, plan
from swift_ext.check.problems import Problem, Severity
from swift_ext.data.records import FileError
from swift_ext.data.shares import FileShare, shares_of
from swift_ext.data.skipped import FILTERED
from swift_ext.data.summary import sum_up
from swift_ext.runner import trees
from swift_ext.runner.prefixes import Tokens
from swift_ext.runner.schedule import Schedule, schedule

SUGGESTED_SHARING = 8
TOKEN_KINDS: Final = ("total", "text", "image", "video", "supervised")


class Packing(TypedDict):
    enabled: bool
    batch_size: int
    padding: int
    packs: int
    summary: str


class Sharing(TypedDict):
    enabled: bool
    rows: int
    saved: int
    more_with_media_first: int
    summary: str


class RowTokens(TypedDict):
    file: str
    line: int
    split: str
    total: int
    text: int
    image: int
    video: int
    supervised: int


@dataclass(frozen=True)
class Findings:
    """docs/check.md describes each field."""

    rows: int
    usable_rows: int
    files: dict[str, list[FileShare]]
    problems: list[Problem]
    summaries: list[str]
    model_type: str
    max_length: int | None
    decoded: bool
    tokens: dict[str, int]
    lengths: dict[str, int]
    packing: Packing | None
    sharing: Sharing | None
    plan: Plan | None
    serving: list[str]
    row_tokens: list[RowTokens]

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
        fit = " The job does not fit its GPUs." if self.too_large else ""
        if not self.count("error"):
            return f"All {self.usable_rows:,} rows can be trained on.{fit}"
        errors = "1 error" if self.count("error") == 1 else f"{self.count('error'):,} errors"
        return f"{errors}: {self.usable_rows:,} of {self.rows:,} rows can be trained on.{fit}"

    @property
    def too_large(self) -> bool:
        return self.plan is not None and self.plan.fits is False

    def as_json(self) -> dict[str, object]:
        problems = [asdict(problem) for problem in self.problems]
        files = [{**asdict(each), "split": split} for split, shares in self.files.items() for each in shares]
        return {**vars(self), "files": files, "problems": problems, "plan": self.plan and asdict(self.plan)}


def gather(
    job: Job, rows: Sequence[MeasuredRow], starts: Sequence[Tokens], decoded: bool, card_gb: float | None = None
) -> Findings:
    usable = [row for row in rows if row.lengths]
    items = _items(job, [row for row in usable if row.split == "training"])
    # A trainer that generates its own replies packs nothing, and its lengths are not known in advance.
    packs = _packs(job, items, starts) if items and job.template.is_training else None
    sizes = training_sizes(rows)
    dropped = {Problem.of(error, "warning" if error.cause == FILTERED else "error") for error in job.dropped}
    files = {Problem.of(error, "error") for error in job.dropped if isinstance(error, FileError)}
    problems = {*dropped, *(problem for row in rows for problem in row.problems), *_between_rows(job, usable, decoded)}
    per_row = [_row_tokens(row) for row in sorted(usable, key=lambda row: (row.origin.file, row.origin.line))]
    lengths = sorted(max(row.lengths) for row in usable)
    quantiles = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1} if lengths else {}
    return Findings(
        rows=len(rows) + len(dropped - files),
        usable_rows=len(usable),
        files={split: shares_of(row.origin for row in usable if row.split == split) for split in job.splits},
        problems=sorted(problems),
        summaries=sum_up(problem.as_error() for problem in sorted(problems) if problem.severity == "error"),
        model_type=job.template.family.name,
        max_length=job.args.max_length,
        decoded=decoded,
        tokens={kind: sum(row[kind] for row in per_row) for kind in TOKEN_KINDS},
        lengths={name: lengths[round(share * (len(lengths) - 1))] for name, share in quantiles.items()},
        packing=_packing(job, items, packs) if packs else None,
        sharing=_sharing(job, items, starts, packs) if packs and starts else None,
        plan=plan(Estimate.of(job, sizes, starts), card_gb) if sizes and not obstacle_to_plan(job) else None,
        serving=list(_serving(job, usable)),
        row_tokens=per_row,
    )


def _row_tokens(row: MeasuredRow) -> RowTokens:
    total, image, video = sum(row.lengths), row.image_tokens, row.video_tokens
    return RowTokens(
        file=row.origin.file,
        line=row.origin.line,
        split=row.split,
        total=total,
        text=total - image - video,
        image=image,
        video=video,
        supervised=row.supervised,
    )


def _between_rows(job: Job, usable: Sequence[MeasuredRow], decoded: bool) -> Iterator[Problem]:
    """The warnings that only a comparison of rows shows."""
    labelled = (LabelledRow(row.split, row.origin, row.label) for row in usable if row.label)
    sides = job.splits.get("training"), job.splits.get("validation")
    origins = {row.origin for row in usable}
    for warning in (*label_warnings(labelled), *leaks_between(*sides, job.template.root_image_dir, decoded)):
        if warning.origin in origins:
            yield Problem.of(warning, "warning")


def _items(job: Job, rows: Sequence[MeasuredRow]) -> list[tuple[int, ...]]:
    """The lengths of what a batch counts as one. Each piece of a split row stands alone."""
    if job.args.truncation_strategy == "split":
        return [(length,) for row in rows for length in row.lengths]
    return [row.lengths for row in rows]


def _packs(job: Job, items: Sequence[tuple[int, ...]], starts: Sequence[Tokens]) -> Schedule:
    """Training's packs, or those that it would make with `--packing true`."""
    options = job.options if job.options.packing else replace(job.options, packing=True, share=1)
    return schedule([*map(sum, items)], starts, options)


def _packing(job: Job, items: Sequence[tuple[int, ...]], planned: Schedule) -> Packing:
    """Padding is that of one random order of the rows."""
    options, size, packs = job.options, job.args.per_device_train_batch_size, len(planned.packs)
    order = random.Random(options.seed).sample(items, len(items))
    batches = [[length for item in order[at : at + size] for length in item] for at in range(0, len(order), size)]
    padding = sum(max(batch) * len(batch) - sum(batch) for batch in batches)
    leaves, puts = ("leaves", "puts") if options.packing else ("would leave", "put")
    summary = (
        f"Batches of {size} hold {padding:,} padding tokens ({padding / (padding + sum(map(sum, items))):.1%} of all). "
        f"--packing {leaves} none, and {puts} {len(items):,} rows in {'about ' if options.streaming else ''}"
        f"{packs:,} {'pack' if packs == 1 else 'packs'} of up to {options.capacity:,} tokens"
        f"{f', for {options.ranks} ranks' if options.ranks > 1 else ''}."
    )
    return Packing(enabled=options.packing, batch_size=size, padding=padding, packs=packs, summary=summary)


def _sharing(job: Job, items: Sequence[tuple[int, ...]], starts: Sequence[Tokens], planned: Schedule) -> Sharing:
    """What sharing saves in training, or else what it would save and why it is off."""
    options, lengths = job.options, [*map(sum, items)]
    enabled, most = options.sharing > 1, options.share if options.share > 1 else SUGGESTED_SHARING
    if not enabled:
        able = replace(options, packing=True, share=most, streaming=False, full_logits=False)
        planned = schedule(lengths, starts, able)
    summary = trees.sharing_summary(starts, lengths, planned.saved, most)
    if obstacle := replace(options, packing=True).obstacle:
        summary += f" It is off: {obstacle}."
    elif not enabled:
        summary += f" It is off: it needs SWIFT_EXT_SHARE_PREFIX={most} and --packing true."
    more = trees.saved_by_media_first(starts, most)
    return Sharing(enabled=enabled, rows=most, saved=planned.saved, more_with_media_first=more, summary=summary)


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
