"""`make gpu-check`: does swift_ext hold on this card? It downloads nothing.

First each fast path's gradients in bfloat16, against the plain path's. Then Qwen3-VL 8B with random weights, against
ms-swift's built-in, and its memory against the checker's prediction. That takes 24 GB on the card and 18 GB on disk.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from swift.model import get_model_processor
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks import models, prediction, qwen
from benchmarks.training import DEVICE, shared_pack, template_of
from benchmarks.workloads import Maker, Row
from swift_ext.modeling.speedups.fused_layers import FusedLayers
from swift_ext.modeling.speedups.fused_lora import FusedLora
from swift_ext.modeling.speedups.saved_activations import SavedActivations
from swift_ext.modeling.speedups.selective_recompute import SelectiveRecompute
from swift_ext.modeling.speedups.speedup import Speedup
from swift_ext.runner.logprobs import supervised_loss

TINY = models.Sizes(128, 2, 2, 1, 256, 512, 144, 2, 288)
"""Its heads have the 8B's sizes: 128 in the decoder and 72 in the tower."""
MOST_ERROR = 2
"""A fast path may be this many times as far from float32 as the plain path in bfloat16 is."""
MOST_MISPREDICTION = 0.15
LEAST_CARD_BYTES = 22 * 2**30


def _switch_on(decoder: PreTrainedModel, count: int) -> None:
    """Switch on the first `count` of the decoder's speed-ups."""
    saved = SavedActivations(decoder, lambda _: ["matmuls", "everything"])
    speedups: list[Speedup] = [FusedLora(decoder), SelectiveRecompute(decoder), saved, FusedLayers(decoder)]
    for speedup in speedups[:count]:
        if obstacle := speedup.switch_on():
            raise SystemExit(f"{speedup.name} cannot be checked: {obstacle}.")


FAST_PATHS: dict[str, Callable[[PreTrainedModel], object]] = {
    "a shared pack, with the chunked loss": lambda _: None,
    "and lean layers": lambda decoder: _switch_on(decoder, 2),
    "and saved activations": lambda decoder: _switch_on(decoder, 3),
    "and fused layers": lambda decoder: _switch_on(decoder, 4),
}


def gradient(
    checkpoint: Path, rows: list[Row], dtype: torch.dtype, fast: Callable[[PreTrainedModel], object] | None = None
) -> Tensor:
    """Of LoRA on every layer, as one vector. Without `fast` each row runs alone, on eager attention and full logits."""
    options = {"torch_dtype": dtype, "device_map": DEVICE, "attn_impl": "sdpa" if fast else "eager"}
    template = template_of(checkpoint, qwen.OURS, padding_free=bool(fast))
    model = get_model_processor(str(checkpoint), model_type=qwen.OURS, **options)[0].train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    torch.manual_seed(0)
    get_peft_model(model, LoraConfig(target_modules=r".*(_proj|attn\.qkv)", init_lora_weights=False))
    if fast:
        fast(model.get_decoder())
    for batch in (
        [shared_pack(template, rows)] if fast else [template.data_collator([template.encode(r)]) for r in rows]
    ):
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            inputs = template.pre_forward_hook(model, (), batch)[1]
            loss = supervised_loss(model, inputs)[0] if fast else model(**inputs).loss * len(batch["targets"]["ids"])
        loss.backward()
    return torch.cat([each.grad.float().flatten() for each in model.parameters() if each.requires_grad])


def parity(folder: Path) -> bool:
    maker, checkpoint = Maker(folder), models.build_qwen(TINY, folder / "model")
    images = [maker.image(*size) for size in ((320, 256), (192, 288))]
    rows = [maker.row(maker.text(8, 20), maker.text(20, 60), images=[each]) for each in images * 3]
    exact = gradient(checkpoint, rows, torch.float32)

    def error(fast: Callable[[PreTrainedModel], object] | None) -> float:
        return float((gradient(checkpoint, rows, torch.bfloat16, fast) - exact).norm() / exact.norm())

    plain = error(None)
    print(f"Gradients in bfloat16, as their distance from float32's. The plain path: {plain:.4f}")
    errors = {name: error(fast) for name, fast in FAST_PATHS.items()}
    held = [_report(f"{name}: {each:.4f}", each <= MOST_ERROR * plain) for name, each in errors.items()]
    return all(held)


class _Race(qwen.QwenRace):
    def build(self, sizes: models.Sizes) -> Path:
        return models.build_large_qwen(sizes, self.folder / "model")


def race(folder: Path, sizes: models.Sizes, scale: int) -> bool:
    maker = Maker(folder)
    contest = _Race(folder, [row for row in maker.mix(scale) if "images" in row], sizes)
    fused, lowest = qwen.ours(FUSED_LAYERS=1), qwen.ours(FUSED_LAYERS=0, ACTIVATION_GB=0)
    lowest = replace(lowest, env={**lowest.env, "BENCH_TENSORS": 1})
    grouped = contest.tuned("built-in", contest.built_in())["built-in, grouped"]
    contest.run({"built-in": grouped, "ours": fused, "ours, recomputing": lowest}, 1)
    runs = {name: each[0] for name, each in contest.results.items()}
    print(f"One question an image, {contest.tokens:,} tokens, against the built-in on sdpa in batches of 4 by length:")
    for name, run in runs.items():
        speed = f"{contest.tokens / run['seconds']:,.0f} tokens a second"
        ratio = runs["built-in"]["seconds"] / run["seconds"]
        print(f"        {name}: {speed}, {ratio:.2f} times, {run['tensor_bytes'] / 2**30:.1f} GB at the peak")
    expected, measured = prediction.predicted(contest, lowest), runs["ours, recomputing"]["tensor_bytes"]
    line = f"memory when recomputing: {expected / 2**30:.2f} GB predicted, {measured / 2**30:.2f} GB measured"
    return _report(line, abs(expected / measured - 1) <= MOST_MISPREDICTION)


def _report(line: str, holds: bool) -> bool:
    print(f"{'  ok' if holds else 'FAILED':<8}{line}", flush=True)
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--small", action="store_true", help="race a small model, on any device")
    small = parser.parse_args().small
    if not small and (DEVICE != "cuda" or torch.cuda.mem_get_info()[0] < LEAST_CARD_BYTES):
        parser.error("this needs an NVIDIA card with 24 GB free. --small runs anywhere.")
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "No GPU", f"with torch {torch.__version__}")
    logging.getLogger("swift").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="swift-ext-gpu-check-") as scratch:
        os.environ.update(USE_HF="1", HF_HUB_OFFLINE="1", MODELSCOPE_CACHE=scratch)
        # ms-swift would spread one process over all the cards.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        sound = parity(Path(scratch, "parity"))
        torch.cuda.empty_cache()
        fits = race(Path(scratch, "race"), *((replace(TINY, layers=4), 1) if small else (models.REAL, 3)))
    return int(not (sound and fits))


if __name__ == "__main__":
    sys.exit(main())
