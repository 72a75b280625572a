"""From the command's options to its results: load the rows, get each run's answers, and tally them."""

from __future__ import annotations

import gc
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from swift_ext.bridge.serving.checkpoints import Checkpoint, CheckpointSettings, SharedModel
from swift_ext.bridge.serving.scored_rows import load_rows
from swift_ext.data.in_order import RowOrError
from swift_ext.errors import SetupError
from swift_ext.job import Job
from swift_ext.score import searches
from swift_ext.score.answers import Run
from swift_ext.score.asking import Asking
from swift_ext.score.folders import find_checkpoints
from swift_ext.score.judging import Judge
from swift_ext.score.labels import short_names
from swift_ext.score.options import ScoreOptions, refuse_idle_flags
from swift_ext.score.replies import Questions, stored_answers
from swift_ext.score.results import Results, split_rows


def score(job: Job, options: ScoreOptions) -> Results:
    """Answer the rows with each checkpoint, or read stored replies, and tally them.

    `job`, from `read_scoring_job`, holds the flags of `swift infer` that all the checkpoints run under.
    """
    refuse_idle_flags(job.words)
    if options.predictions:
        if job.args.model_flags:
            raise SetupError(f"--predictions runs no model, so it does not take {' '.join(job.args.model_flags)}.")
        members = []
    else:
        checkpoints = find_checkpoints(options.adapters, options.model, options.against)
        # A checkpoint brings its plugins, which may register datasets and metrics, and its hub.
        members = [CheckpointSettings(checkpoint, job.words) for checkpoint in checkpoints]
        _check_comparable(members)
        job = replace(job, settings=members[0].job.settings, variables=members[0].job.variables)
    with job.settings.in_force():
        return _score(job, members, options)


def _score(job: Job, members: Sequence[CheckpointSettings], options: ScoreOptions) -> Results:
    embeds = any(member.job.embeds for member in members)
    judge = Judge(options.metric, embeds)
    rows = load_rows(job, options.dataset)
    splits = {column: split_rows(rows, column) for column in options.by}
    runs = _answer(members, rows, options, judge) if members else _read(rows, options, judge)
    for run in runs:
        run.tallies = judge.tallies(run.answers)
    return Results(rows, runs, judge.names, not options.metric, splits)


def _check_comparable(members: Sequence[CheckpointSettings]) -> None:
    if len({member.job.task for member in members}) > 1:
        raise SetupError("Some of the checkpoints embed and some write replies. Score the two kinds apart.")
    *tuned, last = members
    if last.checkpoint.untuned:
        bases = {member.base for member in tuned}
        if len({os.path.realpath(base) for base in bases}) > 1:
            raise SetupError(
                f"The checkpoints were tuned from different models: {', '.join(sorted(bases))}. "
                "Score them apart, or name one to compare with: --against FOLDER."
            )


def _read(rows: Sequence[RowOrError], options: ScoreOptions, judge: Judge) -> list[Run]:
    files = [*options.predictions, *filter(None, [options.against])]
    runs = []
    for name, file in zip(short_names(files), files, strict=True):
        runs.append(Run(name, stored_answers(file, rows, judge, options.box_scale), path=file))
    if options.against:
        runs[-1].role = "baseline"
    return runs


def _answer(
    members: Sequence[CheckpointSettings], rows: Sequence[RowOrError], options: ScoreOptions, judge: Judge
) -> list[Run]:
    sharing = defaultdict(list)
    for member in members:
        sharing[member.model_key].append(member)
    baseline = members[-1].checkpoint if options.against else None
    runs: dict[CheckpointSettings, Run] = {}
    for group in sharing.values():
        if runs:
            # This model needs the last one's memory.
            gc.collect()
        runs.update(_answer_together(SharedModel(group), rows, options, judge, baseline))
    ordered = [runs[member] for member in members]
    return [*ordered, *(run.control for run in ordered if run.control)]


def _answer_together(
    shared: SharedModel,
    rows: Sequence[RowOrError],
    options: ScoreOptions,
    judge: Judge,
    baseline: Checkpoint | None,
) -> dict[CheckpointSettings, Run]:
    task = searches.Searches(rows, shared.template) if shared.embeds else Questions(rows, shared.template, judge)
    plain, blank = task.prompts(False), task.prompts(True) if options.control else []
    if plain and options.control and not any(prompt.plan.spans for prompt in plain):
        raise SetupError("--control blank replaces images and videos, and no row has any.")
    prompts = {member: plain if member.checkpoint is baseline else plain + blank for member in shared.members}
    outputs = Asking(options.max_batch_size, options.fresh).ask(shared, prompts, task.most_tokens())
    runs = {}
    for member, own in outputs.items():
        run = runs[member] = Run(member.checkpoint.name, task.answers(own, False), template=shared.template)
        run.path = member.adapter or member.weights
        if member.checkpoint is baseline:
            run.role = "baseline"
        elif options.control:
            run.control = Run(f"{run.name} (blank)", task.answers(own, True), "control", shared.template)
    return runs
