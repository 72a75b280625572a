"""From the command's options to its list of suspects."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from swift_ext.audit.evidence import Evidence, gather
from swift_ext.audit.options import AuditOptions
from swift_ext.audit.ranking import Suspect, rank
from swift_ext.bridge.serving.checkpoints import Checkpoint, CheckpointSettings, SharedModel
from swift_ext.bridge.serving.scored_rows import load_rows
from swift_ext.bridge.serving.token_losses import LossMeasurer
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.in_order import RowOrError
from swift_ext.errors import Origin, RowError, SetupError
from swift_ext.job import Job
from swift_ext.json_files import optional_json
from swift_ext.redaction import redact
from swift_ext.runner.row_losses import RowLosses
from swift_ext.score.folders import one_checkpoint


@dataclass
class Audit:
    """The ranked rows, and what is known of the first few."""

    checkpoint: str
    from_training: bool
    """Whether the losses are those that the run kept, and not the checkpoint's own."""
    suspects: list[Suspect]
    cautions: list[str] = field(default_factory=list)
    failures: list[RowError] = field(default_factory=list)
    """The rows that could not be ranked."""
    rows: Sequence[RowOrError] = ()
    """All that were read, if the model has run."""
    template: MediaTemplate | None = None
    evidence: list[Evidence] = field(default_factory=list)
    """For the first suspects, if it was asked for."""

    @property
    def heading(self) -> str:
        source = "in training, up to" if self.from_training else "under"
        return f"{len(self.suspects):,} rows, ranked by their losses {source} {self.checkpoint}."

    def as_json(self) -> dict[str, object]:
        rows = []
        for each in self.suspects:
            losses = [{"epoch": epoch, "loss": loss} for epoch, loss in each.losses.items()]
            rows.append({**_place(each.origin), "suspicion": each.suspicion, "losses": losses})
        return {
            "checkpoint": self.checkpoint,
            "from_training": self.from_training,
            "cautions": self.cautions,
            "rows": rows,
            "failures": [
                {**_place(each.origin), "cause": each.cause, "message": each.message} for each in self.failures
            ],
        }


def _place(origin: Origin | None) -> dict[str, object]:
    return {"file": origin and redact(origin.file), "line": origin and origin.line}


def audit(job: Job, options: AuditOptions, with_evidence: bool = False) -> Audit:
    """Rank a run's rows by the losses that it kept, or the rows of `options.dataset` by a checkpoint's.

    `job`, from `read_scoring_job`, holds the flags of `swift infer` that the checkpoint runs under.
    """
    checkpoint = one_checkpoint(options.run or options.adapters, options.model)
    if options.dataset:
        return _from_model(job, checkpoint, options, with_evidence)
    return _from_training(job, checkpoint, options, with_evidence)


def _folder(checkpoint: Checkpoint) -> str:
    return str(checkpoint.adapter or checkpoint.model)


def _from_training(job: Job, checkpoint: Checkpoint, options: AuditOptions, with_evidence: bool) -> Audit:
    folder = _folder(checkpoint)
    command = shlex.join(["swift-ext", "audit", "--adapters" if checkpoint.adapter else "--model", folder])
    remedy = f"Rank the rows by the checkpoint itself: {command} --dataset FILE"
    try:
        record = RowLosses.load(folder)
    except SetupError as error:
        raise SetupError(f"{error} {remedy}") from error
    if record is None:
        raise SetupError(f"{folder} holds no losses from training. {remedy}")
    result = Audit(folder, True, rank(record))
    for name in record.changed_files():
        result.cautions.append(f"{name} has changed or moved since training, so its lines may be other rows. {remedy}")
    if not with_evidence:
        if flags := [*job.words, *(["--model", options.model] if options.model else [])]:
            raise SetupError(f"Without --report or --dataset no model runs, so {shlex.join(flags)} would do nothing.")
        return result
    if result.cautions:
        raise SetupError(result.cautions[0])

    origins = [suspect.origin for suspect in result.suspects[: options.top]]
    job, member = _open(job, checkpoint)
    with job.settings.in_force():
        result.rows = load_rows(job, list(dict.fromkeys(origin.file for origin in origins)))
        by_origin = {row.origin: row for row in result.rows}
        shown = [by_origin.get(origin) or _not_found(origin) for origin in origins]
        shared = SharedModel([member])
        losses = LossMeasurer(shared, member).measure(shown, options.max_batch_size)
        result.template = shared.template
        result.evidence = gather(shared, member, shown, losses, options.max_batch_size)
    return result


def _not_found(origin: Origin) -> RowOrError:
    remedy = "Give the dataset as training had it, with --dataset."
    return RowOrError(origin, error=RowError("row_not_found", "The file no longer gives this row.", remedy, origin))


def _from_model(job: Job, checkpoint: Checkpoint, options: AuditOptions, with_evidence: bool) -> Audit:
    job, member = _open(job, checkpoint)
    with job.settings.in_force():
        rows = load_rows(job, options.dataset)
        shared = SharedModel([member])
        result = Audit(_folder(checkpoint), False, [], rows=rows, template=shared.template)
        measured = {}
        for row, pieces in zip(rows, LossMeasurer(shared, member).measure(rows, options.max_batch_size), strict=True):
            if isinstance(pieces, RowError):
                result.failures.append(pieces)
            elif row.origin:
                measured[row.origin] = row, pieces
                worst = max(float(piece.losses.max(initial=0)) for piece in pieces)
                result.suspects.append(Suspect(row.origin, worst, {}))
        result.suspects.sort(key=lambda suspect: -suspect.suspicion)
        if with_evidence and measured:
            shown, losses = zip(*(measured[each.origin] for each in result.suspects[: options.top]), strict=True)
            result.evidence = gather(shared, member, shown, losses, options.max_batch_size)
    return result


def _open(job: Job, checkpoint: Checkpoint) -> tuple[Job, CheckpointSettings]:
    """The checkpoint's settings, and the job under them. Rows are read and weighed as in its training."""
    trained = optional_json(Path(_folder(checkpoint), "args.json")) if os.path.isdir(_folder(checkpoint)) else {}
    member = CheckpointSettings(checkpoint, job.words)
    # `swift infer` does not restore it, since it takes no loss.
    member.args.loss_scale = trained.get("loss_scale") or member.args.loss_scale
    if member.job.embeds:
        raise SetupError(f"{_folder(checkpoint)} is an embedder, and `swift-ext audit` ranks replies.")
    reading = replace(job.args, use_hf=member.args.use_hf)
    if trained.get("columns") and not reading.columns:
        reading = replace(reading, columns=json.dumps(trained["columns"]))
    return replace(job, args=reading, settings=member.job.settings, variables=member.job.variables), member
