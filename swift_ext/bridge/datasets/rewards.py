"""What a job's rewards and validation metrics need of each row, which is tested before any weights are loaded."""

from __future__ import annotations

import asyncio
import copy
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from datasets import Dataset
from swift.metrics import eval_metrics_map
from swift.rewards import orms

from swift_ext import metrics
from swift_ext.bridge.datasets.skipping import reading
from swift_ext.bridge.models import open_model
from swift_ext.bridge.templates.references import reference_of
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.records import Record, own_columns
from swift_ext.data.unused import columns_flag
from swift_ext.errors import SOURCE_KEY, Origin, RowError
from swift_ext.job import Job
from swift_ext.metrics import Reference, selftest
from swift_ext.metrics.reference import split_reply
from swift_ext.runner.survey import is_first_rank, map_rows

logger = logging.getLogger("swift_ext")

REFERENCE = "swift_ext_reference"
"""The keyword under which rewards get each row's `Reference`."""
FROM_ROLLOUT = {
    *("messages", "prompt_id", "request_id", "finish_reason", "is_truncated", "rollout_infos", "response_token_ids"),
    *("trainer_state", "trajectory_inputs"),
}
"""What ms-swift gives a reward beside the row's columns."""
MOST_TRIED = 8
"""A plugin's reward may be slow, so it is tried on only so many rows."""
_FAULTS = (selftest.UNSCORABLE, "no_reference", "reference_too_long", "missing_column")


def is_metric(name: object) -> bool:
    """Whether a name in `--reward_funcs` is a metric's. A plugin's reward of the same name goes first."""
    return name not in orms and name in metrics.names()


def metric_reward(name: str) -> Callable[..., list[float | None]]:
    """The metric as one of ms-swift's reward functions."""

    def reward(completions: Sequence[str], **columns: Sequence[Reference]) -> list[float | None]:
        return [metrics.reward(name, *each) for each in zip(completions, columns[REFERENCE], strict=True)]

    reward.__name__ = name
    return reward


def reward_columns(row: Record) -> Record:
    """Return the row with the columns that became its messages, under their own names."""
    return {**(row.get(SOURCE_KEY) or {}), **{name: value for name, value in row.items() if name != SOURCE_KEY}}


@dataclass(frozen=True)
class SelfTest:
    """Tests a row with the rewards of a GRPO job, or with the metrics of `--eval_metric`."""

    names: tuple[str, ...] = ()
    are_rewards: bool = True

    @classmethod
    def of(cls, job: Job) -> SelfTest:
        args = job.args
        if job.method == "grpo":
            return cls((*args.reward_funcs, *(args.reward_model or ())))
        given = args.eval_metric if job.method == "supervised" and args.eval_metric not in eval_metrics_map else None
        asked = [name.strip() for name in (given or "").split(",")]
        return cls(tuple(name for name in asked if name in metrics.names()), are_rewards=False)

    def check(self, template: MediaTemplate, row: Record) -> tuple[Reference | None, list[RowError]]:
        """Return the reference that the metrics compare with, and warnings. Raise a `RowError` if the row fails."""
        for name in self._plugins():
            _require_columns(name, row)
        names = [name for name in self.names if is_metric(name) or not self.are_rewards]
        if not names:
            return None, []
        reference = reference_of(template, row, reply_first=not self.are_rewards)
        must_apply = self.are_rewards and len(names) == len(self.names)
        return reference, selftest.check_row(names, reference, must_apply=must_apply)

    def try_plugins(self, job: Job, template: MediaTemplate, rows: Dataset) -> Iterator[RowError]:
        """Yield a warning for each plugin's reward that reads a column, and fails the self-test on the first rows."""
        for name in self._plugins():
            needed = _parameters(name)
            if needed - FROM_ROLLOUT and needed & FROM_ROLLOUT <= {"messages"}:
                with suppress(RowError):
                    yield from _try_plugin(name, job, template, rows.take(min(len(rows), MOST_TRIED)))

    def _plugins(self) -> list[str]:
        return [name for name in self.names if self.are_rewards and name in orms]


def check_before_loading(job: Job) -> None:
    """Stop now, and not once the weights are loaded, if a row's fault would stop the job. Planning names the others."""
    test = SelfTest.of(job)
    if not test.names or job.streaming:
        return
    args = copy.copy(job.args)
    if not test.are_rewards and args.val_dataset:
        args.dataset = []
    with reading(lambda _: None):
        training, validation = args.load_dataset()
    template = open_model(job).template.for_inference()
    warnings: list[RowError] = []
    for rows in filter(None, (training if test.are_rewards else None, validation)):
        faults = []
        for _, outcome in map_rows(rows, partial(_warnings, test, template), job.workers):
            if not isinstance(outcome, RowError):
                warnings += outcome
            elif outcome.cause in _FAULTS:
                faults.append(outcome)
        if faults and (job.strict or len(faults) == len(rows)):
            raise faults[0]
    if warnings and is_first_rank():
        logger.warning("%s Rows like it: %d.", warnings[0], len(warnings))
    if training and is_first_rank():
        for warning in test.try_plugins(job, template, training):
            logger.warning("%s", warning)


def _warnings(test: SelfTest, template: MediaTemplate, row: Record) -> list[RowError]:
    return test.check(template, row)[1]


def _parameters(name: str) -> set[str]:
    """Return what a plugin's reward must be given beside the completions."""
    if not inspect.isclass(orms[name]):
        return set()
    others = list(inspect.signature(orms[name].__call__).parameters.values())[2:]
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {each.name for each in others if each.kind in by_name and each.default is each.empty}


def _require_columns(name: str, row: Record) -> None:
    """A column may be empty in a row, since rewards for different tasks can share a dataset."""
    columns = own_columns(reward_columns(row))
    for lacking in sorted(_parameters(name) - FROM_ROLLOUT - columns.keys()):
        own = [column for column in columns if column != "messages"]
        likely = next((column for column in ("answer", "solution", "response", "label") if column in own), "COLUMN")
        detail = f"The reward {name} takes the column {lacking}, and the row has only {', '.join(own) or 'messages'}."
        raise RowError("missing_column", detail, f"Add it, or give {columns_flag({likely: lacking})}.", Origin.of(row))


def _try_plugin(name: str, job: Job, template: MediaTemplate, rows: Dataset) -> Iterator[RowError]:
    reward = None
    for row in rows:
        _require_columns(name, row)
        reference = reference_of(template, row)
        replies = [reference.written, ""]
        columns = {column: [value, value] for column, value in reward_columns(row).items()}
        prompt, _ = split_reply(row["messages"])
        columns["messages"] = [[*prompt, {"role": "assistant", "content": reply}] for reply in replies]
        try:
            reward = reward or orms[name](args=job.args)
            marks = reward(replies, **columns)
            own, empty = asyncio.run(marks) if inspect.iscoroutine(marks) else marks
        except Exception as error:
            detail = f"The reward {name} cannot be tried on the row's own answer ({type(error).__name__}: {error})."
            yield RowError(selftest.DOUBTFUL, detail, "See that it works in the first step.", Origin.of(row))
            return
        if own is not None and (warning := selftest.doubt(name, own, empty, reference)):
            yield warning
            return
