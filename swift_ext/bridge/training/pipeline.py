"""The pipeline behind `swift sft`, `pt`, `rlhf` and `export --to_cached_dataset`, for our models."""

from __future__ import annotations

from typing import TypeAlias

from datasets import Dataset, IterableDataset
from swift.arguments import SftArguments
from swift.pipelines.train.sft import SwiftSft
from swift.utils import is_local_master
from transformers import Trainer

from swift_ext.bridge.datasets import planned
from swift_ext.bridge.datasets.skipping import Skips, reading
from swift_ext.data.skipped import SkippedRows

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
        with reading(Skips(self.args)):
            return super()._prepare_dataset()

    def _encode_dataset(self, train_dataset: Split, val_dataset: Split, pre_process: bool = True) -> list[Split]:
        return super()._encode_dataset(train_dataset, val_dataset, pre_process=pre_process and not self._plans_rows)

    def _post_process_datasets(self, datasets: list[Split]) -> list[object]:
        args = self.args
        shared = planned.most_shared(args, self.template.settings)
        if not self._plans_rows:
            return list(super()._post_process_datasets(datasets))
        train, validation = datasets
        if validation is not None and len(validation) and not getattr(args, "predict_with_generate", False):
            # Metrics over full logits need every row's own tokens, so validation never shares.
            validation = planned.prepare(self.template, validation, args, 1, "validation")
        return [planned.prepare(self.template, train, args, shared, "training"), validation]

    def train(self, trainer: Trainer) -> dict[str, object]:
        try:
            return super().train(trainer)
        finally:
            if is_local_master():
                SkippedRows(self.args.output_dir).summarise()
