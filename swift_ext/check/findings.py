"""Adds the measured rows up into what the terminal, the JSON file and the page all show."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Final, TypedDict

from swift_ext.bridge.checking import TrainingData
from swift_ext.bridge.datasets.rewards import SelfTest
from swift_ext.bridge.datasets.splitting import leaks_between
from swift_ext.check.batching import PackingSummary, SharingSummary, packing_and_sharing
from swift_ext.check.estimate import Estimate
from swift_ext.check.labels import LabelledRow, label_warnings
from swift_ext.check.measure import MeasuredRow, training_sizes
from swift_ext.check.plan import Plan, obstacle_to_plan, plan
from swift_ext.check.problems import Problem, Severity
from swift_ext.data.records import FileError
from swift_ext.data.shares import FileShare, shares_of
from swift_ext.data.summary import sum_up
from swift_ext.errors import FILTERED
from swift_ext.runner.prefixes import Tokens

TOKEN_KINDS: Final = ("total", "text", "image", "video", "supervised")
QUANTILES = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}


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
    packing: PackingSummary | None
    sharing: SharingSummary | None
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
        causes = [(severity, cause, problems) for (severity, cause), problems in groups.items()]
        return sorted(causes, key=lambda group: (group[0] != "error", -len(group[2])))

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
        problems = [problem.as_json() for problem in self.problems]
        files = []
        for split, shares in self.files.items():
            files += [{**asdict(share), "split": split} for share in shares]
        return {**vars(self), "files": files, "problems": problems, "plan": self.plan and asdict(self.plan)}


def gather(
    data: TrainingData, rows: Sequence[MeasuredRow], starts: Sequence[Tokens], decoded: bool, card_gb: float | None
) -> Findings:
    """`rows` and `starts` are from `measure_all`. `card_gb` is each GPU's memory, if the user gave it."""
    job = data.job
    usable = [row for row in rows if row.lengths]
    problems = _problems(data, rows, decoded)
    errors = [problem.as_error() for problem in problems if problem.severity == "error"]
    in_file_order = sorted(usable, key=lambda row: (row.origin.file, row.origin.line))
    row_tokens = list(map(_row_tokens, in_file_order))
    unread_rows = {Problem.of(error, "error") for error in data.dropped if not isinstance(error, FileError)}

    sizes = training_sizes(rows)
    packing = sharing = costs = None
    # GRPO packs nothing, and the lengths of its replies are not known in advance.
    if sizes and job.method != "grpo":
        packing, sharing = packing_and_sharing(data.options, job.args.per_device_train_batch_size, sizes, starts)
    if packing and job.proof:
        packing["summary"] = f"{job.proof} {packing['summary']}"
    if sizes and not obstacle_to_plan(job):
        costs = plan(Estimate.of(data, sizes, starts), card_gb)

    return Findings(
        rows=len(rows) + len(unread_rows),
        usable_rows=len(usable),
        files={split: shares_of(row.origin for row in usable if row.split == split) for split in data.splits},
        problems=problems,
        summaries=sum_up(errors),
        model_type=data.template.family.name,
        max_length=job.max_length,
        decoded=decoded,
        tokens={kind: sum(row[kind] for row in row_tokens) for kind in TOKEN_KINDS},
        lengths=_quantiles([max(row.lengths) for row in usable]),
        packing=packing,
        sharing=sharing,
        plan=costs,
        serving=list(_serving(data, usable)),
        row_tokens=row_tokens,
    )


def _problems(data: TrainingData, rows: Sequence[MeasuredRow], decoded: bool) -> list[Problem]:
    """Each once, by file and line."""
    problems = set(_between_rows(data, [row for row in rows if row.lengths], decoded))
    if training := data.splits.get("training"):
        doubts = SelfTest.of(data.job).try_plugins(data.job, data.template, training)
        problems.update(Problem.of(doubt, "warning") for doubt in doubts)
    for error in data.dropped:
        problems.add(Problem.of(error, "warning" if error.cause == FILTERED else "error"))
    for row in rows:
        problems.update(row.problems)
    return sorted(problems)


def _quantiles(lengths: list[int]) -> dict[str, int]:
    if not lengths:
        return {}
    ordered = sorted(lengths)
    return {name: ordered[round(share * (len(ordered) - 1))] for name, share in QUANTILES.items()}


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


def _between_rows(data: TrainingData, usable: Sequence[MeasuredRow], decoded: bool) -> Iterator[Problem]:
    """The warnings that only a comparison of rows shows."""
    labelled = (LabelledRow(row.split, row.origin, row.label) for row in usable if row.label)
    sides = data.splits.get("training"), data.splits.get("validation")
    origins = {row.origin for row in usable}
    for warning in (*label_warnings(labelled), *leaks_between(*sides, data.template.root_image_dir, decoded)):
        if warning.origin in origins:
            yield Problem.of(warning, "warning")


def _serving(data: TrainingData, rows: Sequence[MeasuredRow]) -> Iterator[str]:
    """Where a server with its defaults would show the model something else than training does."""
    template = data.template
    defaults = template.preparer.defaults.in_force()
    for name, value in template.preparer.limits.in_force().items():
        if value != defaults[name] and isinstance(value, str):
            yield f"{name.upper()} is {value}. An export writes them into its processor's files."
        elif value != defaults[name]:
            yield f"{name.upper()} is {value:,} here and {defaults[name]:,} by default. Serve with the same limit."
    trained = template.template_meta.default_system or None
    served = template.chat_format.server_system
    without_system = sum(not row.has_system for row in rows)
    if without_system and trained != served and not data.job.embeds:
        remedy = (
            "Send the trained one with each request."
            if trained
            else f"Train with --system {shlex.quote(served or '')}."
        )
        yield (
            f"Rows without a system prompt ({without_system:,}) train with {_quoted(trained)}, "
            f"and a server adds {_quoted(served)}. {remedy}"
        )
    yield from template.preparer.serving_notes(has_video=any(row.video_tokens for row in rows))


def _quoted(system: str | None) -> str:
    return repr(system[:200]) if system else "none"
