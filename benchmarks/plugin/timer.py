"""A plugin for benchmark jobs: writes an epoch's time, tokens and added memory to BENCH_RESULT.

A supervised job runs its first batch once more beforehand, untimed, since what a process does only once would weigh far
more in these short epochs than in a real one. With BENCH_TENSORS it also writes the peak bytes of all tensors.
"""

from __future__ import annotations

import json
import math
import os
import re
import time
import zlib
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from swift.callbacks import TrainerCallback, callbacks_map
from swift.rewards import ORM, orms
from swift.template.templates.qwen import Qwen2VLTemplate
from torch import Tensor, nn

from swift_ext.modeling.costs import memory
from swift_ext.modeling.speedups import saved_activations
from swift_ext.modeling.speedups.allocator import keep_freed_memory


def _now() -> float:
    """On a CPU, the process's own seconds, which other work on the machine does not add to."""
    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def _resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


class Timer(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if not torch.cuda.is_available():
            torch.set_num_threads(1)
            keep_freed_memory()  # For the peer too.
        self.warm_up = 0.0
        # Weights that are mapped from the file are not resident until they are read.
        for parameter in self.trainer.model.parameters():
            parameter.detach().sum()
        self.prepare()

    def prepare(self) -> None:
        """Count the tokens of each batch, and run the first twice."""
        step = self.trainer.training_step

        def counted(model: Any, inputs: Any, *arguments: Any) -> Any:
            if not self.warm_up:
                began = _now()
                step(model, dict(inputs), *arguments)
                model.zero_grad()
                self.warm_up = _now() - began
            self.tokens += inputs["layout"].tokens if "layout" in inputs else inputs["attention_mask"].sum()
            return step(model, inputs, *arguments)

        self.trainer.training_step = counted

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
            self.held = torch.cuda.memory_allocated()
        else:
            Path("/proc/self/clear_refs").write_text("5")
            self.held = _resident("VmRSS")
        self.profiler, self.tokens = None, 0
        states = (each for state in self.trainer.optimizer.state.values() for each in state.values())
        self.lasting = sum(each.nbytes for each in (*self.trainer.model.parameters(), *states))
        if os.environ.get("BENCH_TENSORS") and not torch.cuda.is_available():
            self.profiler = torch.profiler.profile(profile_memory=True)
            self.profiler.start()
        self.began = _now()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        seconds = _now() - self.began - self.warm_up
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else _resident("VmHWM")
        result = {
            "seconds": seconds,
            "tokens": int(self.tokens),
            "steps": self.trainer.state.global_step,
            "added_bytes": peak - self.held,
        }
        result.update(warm_up=self.warm_up, tensor_bytes=self._tensor_peak() if self.profiler else peak)
        Path(os.environ["BENCH_RESULT"]).write_text(json.dumps(result))

    def _tensor_peak(self) -> int:
        """What a GPU's allocator would report: what the epoch began with, and the most allocated on top at once."""
        self.profiler.stop()
        events = [each for each in self.profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
        changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
        return self.lasting + max(accumulate(changes))


class RlhfTimer(Timer):
    """For DPO and GRPO. Every completion runs to its limit, and the tokens counted are those sampled."""

    def prepare(self) -> None:
        special = list(self.trainer.template.tokenizer.added_tokens_decoder)

        def never_end(head: nn.Module, _: object, logits: Tensor) -> None:
            if not head.training:
                logits[..., special] = -math.inf

        if hasattr(self.trainer, "reward_funcs"):
            self.trainer.model.get_output_embeddings().register_forward_hook(never_end)

    def on_epoch_end(self, *arguments: Any, **keywords: Any) -> None:
        self.tokens = Checksum.sampled
        super().on_epoch_end(*arguments, **keywords)


class RunTimer(TrainerCallback):
    """Writes the seconds of all epochs, with no warming up."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if not torch.cuda.is_available():
            torch.set_num_threads(1)
        self.began = _now()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        Path(os.environ["BENCH_RESULT"]).write_text(json.dumps(_now() - self.began))


class Checksum(ORM):
    """A reward that differs from completion to completion."""

    sampled = 0

    def __call__(self, completions: list[str], response_token_ids: list[list[int]], **_: object) -> list[float]:
        Checksum.sampled += sum(map(len, response_token_ids))
        return [zlib.crc32(text.encode()) / 2**32 for text in completions]


callbacks_map.update(timer=Timer, rlhf_timer=RlhfTimer, run_timer=RunTimer)
orms["checksum"] = Checksum
# The peer's template holds the real vocabulary's ids as constants.
Qwen2VLTemplate.video_token_id = int(os.environ.get("BENCH_VIDEO_TOKEN", Qwen2VLTemplate.video_token_id))
Qwen2VLTemplate.image_token_id = int(os.environ.get("BENCH_IMAGE_TOKEN", Qwen2VLTemplate.image_token_id))


def _join_gemma_features() -> None:
    """The peer's Gemma 4 expects one tensor of image features, and fails on the tuple that transformers now gives."""
    from transformers import Gemma4Model

    original = Gemma4Model.get_image_features

    def joined(*arguments: Any, **keywords: Any) -> Any:
        output = original(*arguments, **keywords)
        output.pooler_output = torch.cat(output.pooler_output)
        return output

    Gemma4Model.get_image_features = joined


if os.environ.get("BENCH_JOIN_GEMMA_FEATURES"):
    _join_gemma_features()


def _outside_the_profiler() -> torch.autograd.graph.saved_tensors_hooks:
    """Stands in for the host on a CPU: numpy's memory, which torch's profiler does not count."""
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().numpy().copy(), torch.tensor)


if os.environ.get("BENCH_LONG_ROW"):
    # A narrow model's short row gets the tiles of a long one.
    memory.LEAST_TILE = 1
    if not torch.cuda.is_available():
        saved_activations.save_on_cpu = _outside_the_profiler
