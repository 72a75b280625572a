"""Hands a job's rows to the runner."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable

import datasets
from swift.dataset import AddLengthPreprocessor

from swift_ext.bridge.datasets.skipping import skipped_on_all_ranks
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.records import Record
from swift_ext.data.skipped import SkippedRows
from swift_ext.errors import SetupError
from swift_ext.job import Job
from swift_ext.runner.media import MediaLoader
from swift_ext.runner.prefixes import TokensFile
from swift_ext.runner.rows import Entry, Packs, Rows, plan_rows, size_rows
from swift_ext.runner.schedule import Options
from swift_ext.runner.survey import Survey

logger = logging.getLogger("swift_ext")


def survey_of(job: Job, split: str) -> Survey:
    """How the job goes through its "training" or "validation" rows before the first step."""
    return Survey(skipped_on_all_ranks(job, split), job.workers)


def prepare(
    template: MediaTemplate,
    rows: datasets.Dataset,
    job: Job,
    options: Options,
    split: str,
    media: MediaLoader,
    decode: bool = False,
) -> Rows:
    """The "training" or "validation" set. With `decode`, only rows that are known to load are kept."""
    skipped, survey, tokens = SkippedRows(job.output_dir, job.strict, split=split), survey_of(job, split), TokensFile()
    splits_turns = template.splits_turns(rows)
    lazy = job.args.lazy_tokenize and job.truncation != "split" and not decode and not splits_turns
    if lazy and options.ranks > 1 and job.args.train_dataloader_shuffle and not job.embeds:
        logger.info("Rows are measured first, to give the ranks equal work. --train_dataloader_shuffle false skips it.")
        entries = size_rows(template, rows, survey)
    elif lazy:
        entries = [Entry(index=index) for index in range(len(rows))]
    else:
        shares_turns = splits_turns and options.may_share_turns and split == "training"
        entries = plan_rows(template, rows, survey, tokens if options.sharing > 1 or shares_turns else None, decode)
        if shares_turns:
            options = options.with_turns(list(Counter(entry.index for entry in entries).values()))
    if not entries:
        raise SetupError(f"No {split} row can be trained on. {skipped.path} says why.")
    if len(entries) < options.ranks:
        raise SetupError(
            f"There are {len(entries)} {split} rows for {options.ranks} ranks. Add rows or use fewer ranks."
        )
    if options.packing or options.turns:
        return Packs(template, rows, entries, skipped, options, media).fill(tokens)
    return Rows(template, rows, entries, skipped, options, media)


def lengths_from_headers(
    original: Callable[[AddLengthPreprocessor, Record], Record], self: AddLengthPreprocessor, row: Record
) -> Record:
    """For `swift export --to_cached_dataset`."""
    if not isinstance(self.template, MediaTemplate):
        return original(self, row)
    return {**row, "lengths": max(example.item["lengths"] for example in self.template.examples(row))}
