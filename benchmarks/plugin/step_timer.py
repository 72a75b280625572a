"""A plugin for the benchmarks of GRPO and DPO: writes an epoch's time and tokens to BENCH_RESULT."""

from __future__ import annotations

import json
import math
import os
import time
import zlib
from pathlib import Path

import torch
from swift.callbacks import TrainerCallback, callbacks_map
from swift.rewards import ORM, orms
from torch import Tensor, nn


def _now() -> float:
    """On a CPU, the process's own seconds on one thread, which other work on the machine does not add to."""
    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


class StepTimer(TrainerCallback):
    def on_train_begin(self, *_: object, **__: object) -> None:
        if not torch.cuda.is_available():
            torch.set_num_threads(1)
        trainer, self.tokens = self.trainer, 0
        count_batch, special = trainer.count_batch, list(trainer.template.tokenizer.added_tokens_decoder)

        def counted(batch: dict) -> None:
            self.tokens += batch["layout"].tokens
            count_batch(batch)

        def never_ends(head: nn.Module, _: object, logits: Tensor) -> None:
            if not head.training:
                logits[..., special] = -math.inf

        trainer.count_batch = counted
        trainer.model.get_output_embeddings().register_forward_hook(never_ends)
        # Weights that are mapped from the file are not resident until they are read.
        for parameter in trainer.model.parameters():
            parameter.detach().sum()

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self.began = _now()

    def on_epoch_end(self, *_: object, **__: object) -> None:
        Path(os.environ["BENCH_RESULT"]).write_text(json.dumps({"seconds": _now() - self.began, "tokens": self.tokens}))


class Checksum(ORM):
    def __call__(self, completions: list[str], **_: object) -> list[float]:
        return [zlib.crc32(text.encode()) / 2**32 for text in completions]


callbacks_map["timer"] = StepTimer
orms["checksum"] = Checksum
