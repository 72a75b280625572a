"""From the command's options to its results: load the rows, get each run's answers, and tally them."""

from __future__ import annotations

import gc
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from swift_ext.bridge.serving.checkpoints import CheckpointSettings, SharedModel
from swift_ext.bridge.serving.sampling import check_form
from swift_ext.bridge.serving.scored_rows import StoredRows
from swift_ext.data.in_order import RowOrError
from swift_ext.errors import SetupError
from swift_ext.job import Job
from swift_ext.redaction import redact
from swift_ext.score import searches, served
from swift_ext.score.answers import Run, expected
from swift_ext.score.asking import Asking, Outputs, Prompts
from swift_ext.score.endpoint import Endpoint
from swift_ext.score.folders import find_checkpoints
from swift_ext.score.judging import Judge
from swift_ext.score.labels import short_names
from swift_ext.score.options import ScoreOptions, refuse_idle_flags
from swift_ext.score.replies import Questions, stored_answers
from swift_ext.score.results import Results, split_rows
from swift_ext.score.stored import stored_replies

Task = Questions | searches.Searches


def score(job: Job, options: ScoreOptions) -> Results:
    """Answer the rows with each checkpoint, or read stored replies, and tally them.

    `job`, from `read_scoring_job`, holds the flags of `swift infer` that all the checkpoints run under.
    """
    refuse_idle_flags(job.words)
    members = []
    if options.predictions and job.args.model_flags:
        raise SetupError(f"--predictions runs no model, so it does not take {' '.join(job.args.model_flags)}.")
    if options.runs_a_model:
        checkpoints = find_checkpoints(options.adapters, options.model, options.against)
        # A checkpoint brings its plugins, which may register datasets and metrics, and its hub.
        members = [CheckpointSettings(checkpoint, job.words) for checkpoint in checkpoints]
        _check_comparable(members)
        _check_options(members, options)
        job = replace(job, settings=members[0].job.settings, variables=members[0].job.variables)
    with job.settings.in_force():
        return _score(job, members, options)


def _score(job: Job, members: Sequence[CheckpointSettings], options: ScoreOptions) -> Results:
    embeds = any(member.job.embeds for member in members)
    judge = Judge(options.metric, embeds)
    rows: list[RowOrError] = []
    datasets = {}
    for name in options.dataset:
        start = len(rows)
        rows += StoredRows(job, name)
        datasets[redact(name)] = list(range(start, len(rows)))
    splits = {column: split_rows(rows, column) for column in options.by}
    if members:
        runs = _answer(job, members, rows, options, judge)
    elif options.endpoint:
        runs = [served.alone(job, rows, options, judge)]
    else:
        runs = _read(rows, options, judge)
    for run in runs:
        run.tallies = judge.tallies(run.answers)
    return Results(rows, runs, judge.names, not options.metric, splits, datasets, options.no_worse_than)


def _check_options(members: Sequence[CheckpointSettings], options: ScoreOptions) -> None:
    first = members[0]
    check_form(first.args, options.form)
    if options.corpus and not first.job.embeds:
        raise SetupError("--corpus is for an embedder, and this model writes replies.")
    if not options.endpoint:
        return
    if first.job.embeds or len(members) - bool(options.against) > 1:
        raise SetupError("--endpoint is compared with one checkpoint that writes replies. Name the one that it serves.")
    if first.args.temperature or first.args.num_beams > 1 or first.args.structured_outputs_regex:
        raise SetupError("--endpoint compares greedy replies. Leave out --temperature, --num_beams and any pattern.")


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
        replies = stored_replies(file, rows)
        answers = judge.checked([expected(row, None) for row in rows])
        runs.append(Run(name, stored_answers(file, rows, answers, replies, options.box_scale), path=file))
    if options.against:
        runs[-1].role = "baseline"
    return runs


def _answer(
    job: Job, members: Sequence[CheckpointSettings], rows: Sequence[RowOrError], options: ScoreOptions, judge: Judge
) -> list[Run]:
    # A server that cannot be reached should not cost a model's loading first.
    server = Endpoint.of(options, job.settings) if options.endpoint else None
    corpus = [row for source in options.corpus for row in searches.read_corpus(source)]
    sharing = defaultdict(list)
    for member in members:
        sharing[member.model_key].append(member)
    baseline = members[-1] if options.against else None
    runs: dict[CheckpointSettings, Run] = {}
    of_server = []
    for group in sharing.values():
        # This model needs the last one's memory.
        gc.collect()
        shared = SharedModel(group)
        template = shared.template
        task = searches.Searches(rows, template, corpus) if shared.embeds else Questions(rows, template, judge)
        request = shared.request(task.most_tokens(), options.form, with_confidence=server is not None)
        asking = Asking(shared, request, options.max_batch_size, options.fresh)
        outputs = asking.ask(_prompts(group, task, options, baseline))
        runs.update({each: _run(each, task, own, options, each is baseline) for each, own in outputs.items()})
        if server and isinstance(task, Questions) and members[0] in group:
            of_server.append(served.beside(server, asking, members[0], task, outputs[members[0]]))
        del shared, asking
    ordered = [runs[member] for member in members]
    return [*ordered, *of_server, *(run.control for run in ordered if run.control)]


def _prompts(
    members: Sequence[CheckpointSettings], task: Task, options: ScoreOptions, baseline: CheckpointSettings | None
) -> Prompts:
    plain, blank = task.prompts(False), task.prompts(True) if options.control else []
    if plain and options.control and not any(prompt.plan.spans for prompt in plain):
        raise SetupError("--control blank replaces images and videos, and no row has any.")
    return {member: plain if member is baseline else plain + blank for member in members}


def _run(member: CheckpointSettings, task: Task, outputs: Outputs, options: ScoreOptions, is_baseline: bool) -> Run:
    run = Run(member.checkpoint.name, task.answers(outputs, False), template=task.template)
    run.path = member.adapter or member.weights
    if is_baseline:
        run.role = "baseline"
    elif options.control:
        run.control = Run(f"{run.name} (blank)", task.answers(outputs, True), "control", task.template)
    return run
