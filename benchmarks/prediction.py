"""The peak memory that `swift-ext check` computes, against the bytes of tensors that the same job then holds."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmarks import models
from benchmarks.qwen import LIMIT, OURS, QwenRace
from benchmarks.training import DEVICE, SHARED_ROWS, Race, Variant
from benchmarks.workloads import Maker
from swift_ext.bridge.checking import load_training_data, read_training_job
from swift_ext.check.estimate import Estimate
from swift_ext.check.measure import measure_all, training_sizes
from tests import jobs

SIZES = models.Sizes(512, 4, 4, 2, 1536, 32000, 192, 3, 768)


def predicted(race: Race, variant: Variant, card_bytes: float | None = None) -> float:
    """What the checker gives for a race's job, on this machine's kind of device. With `card_bytes`, under `auto`."""
    options = {**race.options(variant), "callbacks": None, "external_plugins": None}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variant.env.items()}):
        job = read_training_job(jobs.flags(options))
        data = load_training_data(job)
        rows, signatures = measure_all(data, decode=False, workers=1)
        estimate = replace(Estimate.of(data, training_sizes(rows), signatures), on_cpu=DEVICE == "cpu")
        return (estimate.memory if card_bytes is None else replace(estimate, card=card_bytes).auto_memory).total


def compare(race: Race, options: dict[str, object], **env: object) -> dict[str, float]:
    """Batches are in order of length, so that the largest that the checker foresees does occur."""
    in_order = {"dataset": race.sorted, "dataset_shuffle": False, "train_dataloader_shuffle": False}
    env = {"SWIFT_EXT_ACTIVATION_GB": 0, "BENCH_TENSORS": 1, **LIMIT, **env}
    variant = Variant({**in_order, "dataloader_num_workers": 0, **options}, env)
    expected, measured = predicted(race, variant), race.job(variant)["tensor_bytes"]
    print(f"  {options}: {expected / measured:.2f}", flush=True)
    return {"predicted MiB": expected / 2**20, "measured MiB": measured / 2**20, "ratio": expected / measured}


def over_jobs(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    pages = Race(folder / "pages", Maker(folder / "pages").pages(2), SIZES)
    maker = Maker(folder / "mix")
    mix = QwenRace(maker.folder, maker.mix(1)[:8], SIZES)
    # Most CPUs are very slow in bfloat16.
    narrow = QwenRace(folder, Maker(folder).mix(1)[:4], models.Sizes(128, 4, 2, 1, 384, 512, 64, 3, 256))
    whole = {"tuner_type": "full", "lora_rank": None}
    full = {**whole, "freeze_vit": False, "freeze_aligner": False, "gradient_accumulation_steps": 2}
    padded = {"model_type": OURS, "per_device_train_batch_size": 4}
    return {
        "Keye, LoRA, shared packs": compare(pages, {"packing": True}, SWIFT_EXT_SHARE_PREFIX=SHARED_ROWS),
        "Keye, every weight": compare(pages, full),
        "Keye, LoRA, full logits": compare(pages, {"use_logits_to_keep": False}),
        "Qwen, LoRA with dropout, padded, no checkpointing": compare(
            mix, {**padded, "lora_dropout": 0.05, "gradient_checkpointing": False}
        ),
        "Qwen, LoRA, packed, fused, 0.5 GB kept": compare(
            mix, {"model_type": OURS, "packing": True}, SWIFT_EXT_ACTIVATION_GB=0.5, SWIFT_EXT_FUSED_LAYERS=1
        ),
        "Qwen, the decoder in full, packed": compare(
            # Its largest pack comes first, and meets the optimiser's state only in the second epoch.
            mix,
            {"model_type": OURS, **whole, "packing": True, "num_train_epochs": 2},
        ),
        "Keye, LoRA, eager attention": compare(pages, {"attn_impl": "eager", "per_device_train_batch_size": 2}),
        "a narrower Qwen, LoRA on the tower too, bfloat16": compare(
            narrow, {**padded, "freeze_vit": False, "torch_dtype": "bfloat16"}
        ),
    }
