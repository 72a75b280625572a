"""Finds how many loader workers keep a device busy, from the time that this machine takes over these rows."""

from __future__ import annotations

import logging
import math
import random
import time
from contextlib import suppress

import torch

from swift_ext.errors import RowError, SetupError
from swift_ext.geometry.load import Load
from swift_ext.modeling import devices
from swift_ext.modeling.costs.sizes import ModelSizes, Weights
from swift_ext.modeling.model import VisionLanguageModel
from swift_ext.runner.media import MediaLoader
from swift_ext.runner.rows import Rows

logger = logging.getLogger("swift_ext")

MOST_SAMPLES, SAMPLING_SECONDS = 8, 2.0
HEADROOM = 1.5
"""Rows differ, and workers are slower side by side than one is alone."""
WORKER_BYTES = 1e9
"""What a worker takes of the host's memory, beside the items that it holds."""
ITEMS_HELD = 4
"""The one that it loads, that one's copy in shared memory, and two that wait."""


def size_workers(rows: Rows, model: VisionLanguageModel, device: torch.device, processes: int) -> int:
    """The workers for one of this machine's training `processes`."""
    # The training process needs a core of its own. On a CPU it uses all that it can get.
    cores = devices.usable_cores() // processes - 1
    if cores <= 1 or device.type == "cpu":
        return 1
    seconds, tokens, largest = _load_samples(rows)
    computing = max(tokens, 1) * _flops_per_token(model) / devices.matmul_rate(device)
    wanted = math.ceil(HEADROOM * seconds / computing)
    room = devices.free_memory(torch.device("cpu"), processes) / 2 // (WORKER_BYTES + ITEMS_HELD * largest)
    workers = max(1, int(min(wanted, cores, room)))
    limit = f" The rows would need {wanted}, for which this machine lacks the cores or the memory."
    logger.info("Loader workers for each process: %d.%s", workers, limit if workers < wanted else "")
    return workers


def _flops_per_token(model: VisionLanguageModel) -> float:
    """Of the decoder alone, which errs towards more workers."""
    if model.runs_own_forward:
        return 4 * Weights.of(model.get_decoder().parameters()).total
    return ModelSizes.of(model, 1).flops(Load(tokens=1))


def _load_samples(rows: Rows) -> tuple[float, int, int]:
    """The seconds and the computed tokens of a few items from all over `rows`, and the bytes of the largest."""
    loader, seconds, tokens, largest = MediaLoader(rows.template.preparer), 0.0, 0, 0
    for index in random.Random(0).sample(range(len(rows)), min(len(rows), MOST_SAMPLES)):
        began, size = time.perf_counter(), 0
        for group in rows.pack(index):
            for place, shared in zip(group.rows, (0, *group.shared), strict=True):
                entry = rows.entries[place]
                # The loader will name a broken row, on all ranks together.
                with suppress(RowError, SetupError):
                    for plan in rows.template.examples(rows.rows[entry.index])[entry.piece].sequences:
                        loaded = [loader.load(span.media).data for span in plan.spans if span.start >= shared]
                        size += sum(each.nbytes for each in loaded if each is not None)
                        tokens += len(plan) - shared
        seconds, largest = seconds + time.perf_counter() - began, max(largest, size)
        if seconds > SAMPLING_SECONDS:
            break
    return seconds, tokens, largest
