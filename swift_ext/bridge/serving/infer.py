"""The pipeline behind `swift infer`, for our models."""

from __future__ import annotations

from collections.abc import Iterable

from datasets import Dataset
from swift.infer_engine import RequestConfig
from swift.pipelines.infer.infer import SwiftInfer

from swift_ext.bridge.datasets.skipping import reading, skipped_on_all_ranks
from swift_ext.data.records import Record


class InferPipeline(SwiftInfer):
    """Reads rows with their origins, and answers an embedder's with their vectors."""

    def _prepare_val_dataset(self) -> Dataset:
        with reading(skipped_on_all_ranks(self.args).skip):
            return super()._prepare_val_dataset()

    def _batch_infer(self, val_dataset: Iterable[Record], request_config: RequestConfig) -> list[Record]:
        """ms-swift looks for a chat reply in every result, and an embedding has none."""
        args = self.args
        if args.task_type != "embedding":
            return super()._batch_infer(val_dataset, request_config)
        rows = list(val_dataset)
        if args.rank >= 0:
            size = -(-len(rows) // args.global_world_size)
            rows = rows[args.rank * size : (args.rank + 1) * size]
        results = self.infer(rows, request_config, use_tqdm=True, **self.infer_kwargs)
        return [{"response": result.data[0].embedding, **row} for row, result in zip(rows, results, strict=True)]
