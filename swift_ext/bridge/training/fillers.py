"""Makes a filler batch count for nothing: not in a loss or a gradient, and not in a metric."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce

import torch
from accelerate.utils import send_to_device, slice_tensors
from swift.metrics import MeanMetric
from swift.template import Template
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from transformers import TrainingArguments
from transformers.trainer_pt_utils import nested_concat
from transformers.trainer_utils import EvalLoopOutput

from swift_ext.bridge.patches import TrainerMixin
from swift_ext.bridge.training.batches import NOTE, Batch, Note, NotingCollator, loader
from swift_ext.geometry.plan import IGNORE
from swift_ext.runner.rows import Rows
from swift_ext.runner.sampler import Dealing, EpochSampler
from swift_ext.runner.survey import from_all_ranks


class Fillers(TrainerMixin):
    """Knows the batch in hand by its note, and validates a supervised model on each row once."""

    custom_metrics: dict[str, defaultdict[str, MeanMetric]]
    _note = Note()
    """Of the batch that is being computed."""
    _loss_factor = 1.0
    """Makes up for the step's fillers, where the loss is a mean over batches."""
    _validated: list[tuple[float, int]] | None = None
    """For each batch of a validation under way: its loss times its weight, and its number of items."""

    def _get_data_collator(self, args: TrainingArguments, template: Template) -> object:
        return NotingCollator(super()._get_data_collator(args, template))

    def _total(self, count: int) -> int:
        """The sum of `count` over all ranks."""
        return int(self.accelerator.reduce(torch.tensor(count, device=self.args.device), "sum"))

    @contextmanager
    def _computing(self, batch: Batch) -> Iterator[None]:
        self._note = batch.pop(NOTE, Note()) if isinstance(batch, dict) else Note()
        metrics = self.custom_metrics
        if self._note.filler:
            self.custom_metrics = {mode: defaultdict(each.default_factory) for mode, each in metrics.items()}
        try:
            yield
        finally:
            self.custom_metrics = metrics

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> Tensor | None:
        def counted(batch: Batch) -> Batch:
            filler = isinstance(batch, dict) and "labels" in batch and batch.get(NOTE, self._note).filler
            return {"labels": torch.full_like(batch["labels"], IGNORE)} if filler else batch

        count = super()._get_num_items_in_batch(list(map(counted, batch_samples)), device)
        return count.clamp(min=1) if isinstance(count, Tensor) else count

    def training_step(self, model: nn.Module, inputs: Batch, *arguments: object, **keywords: object) -> Tensor:
        with self._computing(inputs):
            return super().training_step(model, inputs, *arguments, **keywords)

    def compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool = False, **keywords: object) -> Tensor:
        result = super().compute_loss(model, inputs, return_outputs=return_outputs, **keywords)
        return result if return_outputs else result * (0.0 if self._note.filler else self._loss_factor)

    def get_eval_dataloader(self, eval_dataset: Dataset | str | None = None) -> DataLoader:
        """transformers would fill the ranks' last batches with rows that it has had already."""
        rows, args = self.eval_dataset if eval_dataset is None else eval_dataset, self.args
        if not isinstance(rows, Rows) or not rows.options.generative or args.batch_eval_metrics:
            return super().get_eval_dataloader(eval_dataset)
        dealing = Dealing(args.eval_batch_size, args.world_size, args.dataloader_drop_last)
        return loader(EpochSampler(rows, dealing, args.process_index), self.data_collator, args)

    def evaluation_loop(self, dataloader: Iterable[Batch], *arguments: object, **keywords: object) -> EvalLoopOutput:
        sampler = getattr(dataloader, "batch_sampler", None)
        if not isinstance(sampler, EpochSampler) or not len(sampler):
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        self._validated, self.gather_function = [], self._gather_without_fillers
        output = super().evaluation_loop(dataloader, *arguments, **keywords)
        losses, items = zip(*from_all_ranks(self._validated), strict=True)
        self._validated = None
        if not sum(items):
            raise sampler.rows.too_many_failures(len(sampler.rows))
        output.metrics[f"{keywords.get('metric_key_prefix', 'eval')}_loss"] = sum(losses) / sum(items)
        return output

    def prediction_step(
        self, model: nn.Module, inputs: Batch, *arguments: object, **keywords: object
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        with self._computing(inputs):
            loss, logits, labels = super().prediction_step(model, inputs, *arguments, **keywords)
        if self._validated is not None:
            weight: float = self._note.items
            if self.args.average_tokens_across_devices:
                # The ranks' losses are then parts of one mean, each multiplied by the number of ranks.
                weight = self._total(self._note.items) / self.args.world_size
            self._validated.append((0.0 if self._note.filler else float(loss) * weight, self._note.items))
        return loss, logits, labels

    def _gather_without_fillers(self, tensors: Tensor) -> Tensor:
        own = send_to_device(tensors, "cpu")
        parts = from_all_ranks([] if self._note.filler else [own])
        return reduce(nested_concat, parts) if parts else slice_tensors(own, slice(0))
