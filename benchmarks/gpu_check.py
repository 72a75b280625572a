"""`make gpu-check`: does swift_ext hold on this card? It downloads nothing.

First each fast path's gradients in 16 bits against the plain path's, on small models: Qwen3-VL, Qwen3.5, a mixture of
experts and one under `auto_ext`. Then Qwen3-VL 8B with random weights, against ms-swift's built-in, and its memory
against the checker's plan. That takes 24 GB on the card and 18 GB on disk. It ends with a block for a bug report.
"""

from __future__ import annotations

import argparse
import logging
import os
import platform
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import metadata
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
from swift_ext.check.estimate import RESERVED_BYTES
from swift_ext.demo import miniature
from swift_ext.modeling import devices
from swift_ext.modeling.speedups.fused_layers import FusedLayers
from swift_ext.modeling.speedups.fused_lora import FusedLora
from swift_ext.modeling.speedups.saved_activations import SavedActivations, mixed_choice
from swift_ext.modeling.speedups.selective_recompute import SelectiveRecompute
from swift_ext.modeling.speedups.speedup import Speedup
from swift_ext.runner.logprobs import supervised_loss
from swift_ext.swapping import swapped
from tests import architectures

TINY = models.Sizes(128, 2, 2, 1, 256, 512, 144, 2, 288)
"""Its heads have the 8B's sizes: 128 in the decoder and 72 in the tower."""
MOST_ERROR = 2
"""A fast path may be this many times as far from float32 as the plain path in bfloat16 is."""
MOST_MISPREDICTION = 0.15
LEAST_CARD_BYTES = 22 * 2**30
PACKAGES = ("swift-ext", "torch", "triton", "transformers", "ms-swift", "peft", "flash-linear-attention", "flash-attn")
WIDE_HEADS = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}


class Report:
    """Prints each line as it comes, and keeps it for the closing block."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.has_failed = False

    def note(self, line: str) -> None:
        self.lines.append(line)
        print(line, flush=True)

    def judge(self, line: str, holds: bool) -> None:
        self.has_failed |= not holds
        self.note(f"{'  ok' if holds else 'FAILED':<8}{line}")

    def attempt(self, name: str, part: Callable[[], None]) -> None:
        """A kernel may fail in any manner, and the other parts are still worth running."""
        try:
            part()
        except Exception as error:
            traceback.print_exc()
            last_line = str(error).strip().rpartition("\n")[2]
            self.judge(f"{name}: {type(error).__name__}: {last_line[:300]}", False)

    def block(self) -> str:
        return "\n".join(["To report a fault, paste this block:", "```", *_machine(), *self.lines, "```"])


def _machine() -> list[str]:
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    packages = ", ".join(f"{name} {installed.get(name, 'absent')}" for name in PACKAGES)
    card = "No GPU"
    if DEVICE == "cuda":
        own = torch.cuda.get_device_properties()
        card = f"{own.name}, {own.total_memory / 2**30:.1f} GB, capability {own.major}.{own.minor}"
    return [card, f"{platform.platform()}, Python {platform.python_version()}, CUDA {torch.version.cuda}", packages]


def _switch_on(decoder: PreTrainedModel, count: int) -> None:
    """Switch on the first `count` of the decoder's speed-ups."""
    saved = SavedActivations(decoder, lambda _: mixed_choice(len(decoder.layers)))
    speedups: list[Speedup] = [FusedLora(decoder), SelectiveRecompute(decoder), saved, FusedLayers(decoder)]
    for speedup in speedups[:count]:
        if obstacle := speedup.switch_on():
            raise RuntimeError(f"{speedup.name} cannot be checked: {obstacle}.")


FAST_PATHS: dict[str, Callable[[PreTrainedModel], object]] = {
    "a shared pack, with the chunked loss": lambda _: None,
    "and lean layers": lambda decoder: _switch_on(decoder, 2),
    "and saved activations": lambda decoder: _switch_on(decoder, 3),
    "and fused layers": lambda decoder: _switch_on(decoder, 4),
}


def small_models(folder: Path) -> dict[str, tuple[Path, int]]:
    """For each model type: a checkpoint, and how many of `FAST_PATHS` apply to it."""
    return {
        qwen.OURS: (models.build_qwen(TINY, folder / "dense"), 4),
        "qwen3_5_ext": (miniature.build("qwen3_5_ext", folder / "linear", text=WIDE_HEADS), 4),
        "qwen3_vl_moe_ext": (miniature.build("qwen3_vl_moe_ext", folder / "experts", text=WIDE_HEADS), 1),
        "auto_ext": (architectures.miniature("internvl"), 1),
    }


def gradient(
    model_type: str,
    checkpoint: Path,
    rows: list[Row],
    dtype: torch.dtype,
    fast: Callable[[PreTrainedModel], object] | None = None,
) -> Tensor:
    """Of LoRA on every layer, as one vector. Without `fast` each row runs alone, on eager attention and full logits."""
    options = {"torch_dtype": dtype, "device_map": DEVICE, "attn_impl": "sdpa" if fast else "eager"}
    template = template_of(checkpoint, model_type, padding_free=bool(fast))
    model = get_model_processor(str(checkpoint), model_type=model_type, **options)[0].train()
    model.gradient_checkpointing_enable({"use_reentrant": not model.runs_own_forward})
    torch.manual_seed(0)
    get_peft_model(model, LoraConfig(target_modules=r".*(_proj|attn\.qkv)", init_lora_weights=False))
    if fast:
        fast(model.get_decoder())
    for batch in (
        [shared_pack(template, rows)] if fast else [template.data_collator([template.encode(r)]) for r in rows]
    ):
        with swapped(devices.SCAN_KERNEL, "is_on", bool(fast)):
            with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
                inputs, targets = template.pre_forward_hook(model, (), batch)[1], len(batch["targets"]["ids"])
                loss = supervised_loss(model, inputs)[0] if fast else model(**inputs).loss * targets
            loss.backward()
    return torch.cat([each.grad.float().flatten() for each in model.parameters() if each.grad is not None])


def parity(report: Report, folder: Path, model_type: str, checkpoint: Path, paths: int) -> None:
    maker = Maker(folder)
    images = [maker.image(*size) for size in ((320, 256), (192, 288))]
    rows = [maker.row(maker.text(8, 20), maker.text(20, 60), images=[each]) for each in images * 3]
    exact = gradient(model_type, checkpoint, rows, torch.float32)
    is_emulated = DEVICE == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.float16 if is_emulated else torch.bfloat16

    def error(fast: Callable[[PreTrainedModel], object] | None) -> float:
        return float((gradient(model_type, checkpoint, rows, dtype, fast) - exact).norm() / exact.norm())

    plain = error(None)
    report.note(f"{model_type}: gradients in {dtype}, as their distance from float32's. The plain path: {plain:.4f}")
    for name, fast in list(FAST_PATHS.items())[:paths]:
        found = error(fast)
        report.judge(f"{name}: {found:.4f}", found <= MOST_ERROR * plain)


class _Race(qwen.QwenRace):
    def build(self, sizes: models.Sizes) -> Path:
        return models.build_large_qwen(sizes, self.folder / "model")


def race(report: Report, folder: Path, sizes: models.Sizes, scale: int) -> None:
    maker = Maker(folder)
    contest = _Race(folder, [row for row in maker.mix(scale) if "images" in row], sizes)
    variants = qwen.ours(FUSED_LAYERS=1), qwen.ours(FUSED_LAYERS=0, ACTIVATION_GB=0)
    fused, lowest = (replace(each, env={**each.env, "BENCH_TENSORS": 1}) for each in variants)
    grouped = contest.tuned("built-in", contest.built_in())["built-in, grouped"]
    contest.run({"built-in": grouped, "ours, recomputing": lowest}, 1)
    card_bytes = devices.free_memory(torch.device(DEVICE, 0)) + RESERVED_BYTES
    contest.run({"ours": fused}, 1)
    for line in (folder / "sft-0.log").read_text().splitlines():
        if "self-check" in line.lower():
            report.judge(line.partition("] ")[2], "WARNING" not in line)
    runs = {name: each[0] for name, each in contest.results.items()}
    report.note(f"One question an image, {contest.tokens:,} tokens, against the built-in in batches of 4 by length:")
    for name, run in runs.items():
        speed = f"{contest.tokens / run['seconds']:,.0f} tokens a second"
        ratio = runs["built-in"]["seconds"] / run["seconds"]
        report.note(f"        {name}: {speed}, {ratio:.2f} times, {run['tensor_bytes'] / 2**30:.1f} GB at the peak")
    predictions = {
        "when recomputing": (prediction.predicted(contest, lowest), runs["ours, recomputing"]["tensor_bytes"]),
        "under auto": (prediction.predicted(contest, fused, card_bytes), runs["ours"]["tensor_bytes"]),
    }
    for name, (expected, measured) in predictions.items():
        line = f"memory {name}: {expected / 2**30:.3g} GB predicted, {measured / 2**30:.3g} GB measured"
        report.judge(line, abs(expected / measured - 1) <= MOST_MISPREDICTION)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--small", action="store_true", help="race a small model, on any device")
    small = parser.parse_args().small
    if not small and (DEVICE != "cuda" or torch.cuda.mem_get_info()[0] < LEAST_CARD_BYTES):
        parser.error("this needs an NVIDIA card with 24 GB free. --small runs anywhere.")
    report = Report()
    logging.getLogger("swift").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="swift-ext-gpu-check-") as scratch:
        os.environ.update(USE_HF="1", HF_HUB_OFFLINE="1", MODELSCOPE_CACHE=scratch)
        # ms-swift would spread one process over all the cards.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        folder = Path(scratch, "parity")
        for model_type, model in small_models(folder).items():
            report.attempt(model_type, partial(parity, report, folder, model_type, *model))
        torch.cuda.empty_cache()
        sizes = (replace(TINY, layers=4), 1) if small else (models.REAL, 3)
        report.attempt("the race", partial(race, report, Path(scratch, "race"), *sizes))
    print(f"\n{report.block()}")
    return int(report.has_failed)


if __name__ == "__main__":
    sys.exit(main())
