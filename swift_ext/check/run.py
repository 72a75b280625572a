"""Checks a training job without loading its weights."""

from __future__ import annotations

from dataclasses import dataclass, replace

from swift_ext.bridge.checking import TrainingData, load_training_data
from swift_ext.bridge.training.costs import check_tuning
from swift_ext.check.findings import Findings, gather
from swift_ext.check.measure import MeasuredRow, measure_all
from swift_ext.check.plan import obstacle_to_plan
from swift_ext.errors import SetupError
from swift_ext.job import Job


@dataclass(frozen=True)
class CheckResult:
    """The findings, and the rows that they were drawn from."""

    findings: Findings
    data: TrainingData
    rows: list[MeasuredRow]


def check(
    job: Job, *, decode: bool = False, gpu_memory: float | None = None, workers: int | None = None
) -> CheckResult:
    """Plan every row of a job from `read_training_job`, and compute the job's costs.

    With `decode`, all pixels are read, and not only headers. `gpu_memory` is each card's, in gigabytes.
    """
    if gpu_memory and (obstacle := obstacle_to_plan(job)):
        raise SetupError(f"Whether this job fits cannot be computed: {obstacle}. Leave out --gpu_memory.")
    with job.settings.in_force():
        check_tuning(job.args)
        data = load_training_data(job)
        rows, signatures = measure_all(data, decode, workers)
        sequences = [len(row.sizes) for row in rows if row.split == "training" and row.sizes]
        data = replace(data, options=data.options.with_turns(sequences))
        return CheckResult(gather(data, rows, signatures, decode, gpu_memory), data, rows)
