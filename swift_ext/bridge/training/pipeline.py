"""The pipeline behind `swift sft`, `pt`, `rlhf` and `export --to_cached_dataset`, for our models."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TypeAlias

from datasets import Dataset, IterableDataset
from swift.arguments import SftArguments
from swift.pipelines.train.sft import SwiftSft
from swift.utils import is_local_master
from transformers import Trainer

from swift_ext.bridge.datasets import planned
from swift_ext.bridge.datasets.skipping import reading, skipped_on_all_ranks
from swift_ext.bridge.datasets.streaming import encoded_stream
from swift_ext.data.skipped import SkippedRows

logger = logging.getLogger("swift_ext")

Split: TypeAlias = Dataset | IterableDataset | None


class TrainingPipeline(SwiftSft):
    """Reads rows with their origins, plans and packs them, and accounts for each one that is left out."""

    @property
    def _plans_rows(self) -> bool:
        """An export only stores rows, and a stream is encoded as it is read."""
        return isinstance(self.args, SftArguments) and not self.args.streaming

    def _prepare_dataset(self) -> list[object]:
        if isinstance(self.args, SftArguments) and is_local_master():
            SkippedRows(self.args.output_dir).clear()
        with reading(skipped_on_all_ranks(self.args).skip):
            return super()._prepare_dataset()

    def _encode_dataset(self, train_dataset: Split, val_dataset: Split, pre_process: bool = True) -> list[Split]:
        return super()._encode_dataset(train_dataset, val_dataset, pre_process=pre_process and not self._plans_rows)

    def _post_process_datasets(self, datasets: list[Split]) -> list[object]:
        args = self.args
        options = planned.options_of(args, self.template, args.global_world_size)
        if options.share > 1 and options.obstacle:
            logger.info("SWIFT_EXT_SHARE_PREFIX is set, but no prefix is shared: %s.", options.obstacle)
        train, validation = datasets
        encodes_validation = validation is not None and not args.predict_with_generate
        if args.streaming:
            validation = encoded_stream(self.template, validation, args) if encodes_validation else validation
            return [encoded_stream(self.template, train, args), validation]
        if encodes_validation and len(validation):
            # Metrics over full logits need every row's own tokens, so validation never shares.
            alone = replace(options, share=1, ranks=1)
            validation = planned.prepare(self.template, validation, args, alone, "validation")
        return [planned.prepare(self.template, train, args, options, "training"), validation]

    def train(self, trainer: Trainer) -> dict[str, object]:
        try:
            return super().train(trainer)
        finally:
            if is_local_master():
                SkippedRows(self.args.output_dir).summarise()
