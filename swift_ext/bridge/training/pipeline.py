"""The pipeline behind `swift sft`, `pt`, `rlhf` and `export --to_cached_dataset`, for our models."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from typing import TypeAlias

from datasets import Dataset, IterableDataset
from swift.pipelines.train.kto import KTOPreprocessor
from swift.pipelines.train.sft import SwiftSft
from swift.utils import is_local_master, is_master
from transformers import Trainer

from swift_ext.bridge.datasets import planned, preprocessing, questions
from swift_ext.bridge.datasets.skipping import reading, skipped_on_all_ranks
from swift_ext.bridge.datasets.splitting import leaks_between
from swift_ext.bridge.datasets.streaming import encoded_stream
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.bridge.training.tuners import StepsLeft, check_what_learns
from swift_ext.data.skipped import SkippedRows
from swift_ext.job import Job
from swift_ext.media import keeping_downloads
from swift_ext.runner.media import MediaLoader
from swift_ext.runner.schedule import Options

logger = logging.getLogger("swift_ext")

Split: TypeAlias = Dataset | IterableDataset | None


class TrainingPipeline(SwiftSft):
    """Reads rows with their origins, plans and packs them, and accounts for each one that is left out."""

    job: Job
    template: MediaTemplate

    @property
    def _plans_rows(self) -> bool:
        """An export only stores rows, and a stream is encoded as it is read."""
        return self.job.trains and not self.job.streaming

    def run(self) -> dict[str, object]:
        # An upload to the hub leaves out a name that starts with an underscore.
        with keeping_downloads(os.path.join(self.args.output_dir, "_downloads"), owner=is_local_master()):
            return super().run()

    def _prepare_dataset(self) -> list[object]:
        if self.job.trains and is_local_master():
            SkippedRows(self.args.output_dir).clear()
        skipped = self._skipped = skipped_on_all_ranks(self.job)
        try:
            with reading(skipped.skip, self.args.data_seed if self.args.dataset_shuffle else None):
                return super()._prepare_dataset()
        finally:
            if not skipped.quiet:
                skipped.explain()

    def _get_dataset(self) -> tuple[Split, ...]:
        training, validation = splits = super()._get_dataset()
        if is_master() and (leaks := leaks_between(training, validation, self.template.root_image_dir)):
            logger.warning("%s validation rows have media that training sees too. The first: %s", len(leaks), leaks[0])
        if self.job.method == "kto":
            return tuple(map(preprocessing.with_kto_labels, splits))
        return splits

    def _encode_dataset(self, train_dataset: Split, val_dataset: Split, pre_process: bool = True) -> list[Split]:
        splits = super()._encode_dataset(train_dataset, val_dataset, pre_process=pre_process and not self._plans_rows)
        if not self.job.trains:
            # An export has just left out the rows that do not fit.
            self._skipped.check_share(sum(len(rows) for rows in (train_dataset, val_dataset) if rows is not None))
        return splits

    def _post_process_datasets(self, datasets: list[Split]) -> list[object]:
        self.template = self.template.for_rows(datasets[0], resumes=self.job.resumes)
        args = self.args
        options, media = Options.of(self.job, self.template.max_length), MediaLoader(self.template.preparer)
        if options.share > 1 and options.obstacle:
            logger.info("SWIFT_EXT_SHARE_PREFIX is set, but no prefix is shared: %s.", options.obstacle)
        train, validation = datasets
        validation = None if validation is None else self._validation(validation, options, media)
        if args.streaming:
            return [encoded_stream(self.template, train, args, "training", media), validation]
        training = planned.prepare(self.template, train, self.job, options, "training", media)
        if training.options.turns:
            self.template = self.template.for_packs()
        return [training, validation]

    def _validation(self, rows: Dataset | IterableDataset, options: Options, media: MediaLoader) -> object:
        args = self.args
        if not args.streaming and not len(rows):
            return rows
        if self.job.method == "kto" and args.loss_type != "apo_zero_unpaired":
            # ms-swift has mismatched the replies within each training step's worth of rows, which differs by run.
            rows = KTOPreprocessor()(rows, load_from_cache_file=False)
        if args.predict_with_generate:
            return questions.for_generation(self.template, rows, args)
        if args.streaming:
            return encoded_stream(self.template, rows, args, "validation", media)
        # Metrics over full logits need every row's own tokens, so validation never shares.
        alone = replace(options, share=1, ranks=1)
        # Where transformers' own loader validates, it must get a row for each that it asks for.
        decode = not options.generative or args.batch_eval_metrics
        return planned.prepare(self.template, rows, self.job, alone, "validation", media, decode)

    def train(self, trainer: Trainer) -> dict[str, object]:
        check_what_learns(self.args, self.model)
        if self.args.resume_from_checkpoint:
            trainer.add_callback(StepsLeft(self.args.resume_from_checkpoint))
        try:
            return super().train(trainer)
        finally:
            if is_local_master():
                SkippedRows(self.args.output_dir).summarise()
