"""Does each supervised recipe fit the card that it names, and does `check` predict its memory? Emulated, with no GPU.

One step of each, at its model's real sizes, on hollow tensors: with every layer recomputed, and then under `auto`.
"""

from __future__ import annotations

import argparse
import gc
import logging
import math
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import torch
from torch import nn

from benchmarks import hollow, workloads
from benchmarks.workloads import Maker, Row
from swift_ext.bridge.checking import load_training_data, read_training_job
from swift_ext.bridge.training import costs
from swift_ext.bridge.training.speedups import FusedSwiftLora
from swift_ext.check.estimate import RESERVED_BYTES, Estimate
from swift_ext.check.measure import measure_all, training_sizes
from swift_ext.demo import miniature
from swift_ext.geometry.load import Load, largest_packs
from swift_ext.modeling import devices
from swift_ext.modeling.speedups.memory_guard import MemoryGuard
from swift_ext.modeling.speedups.saved_activations import Choice, SavedActivations
from swift_ext.modeling.speedups.selective_recompute import SelectiveRecompute
from swift_ext.runner.collate import Batch
from swift_ext.runner.logprobs import supervised_loss
from swift_ext.runner.media import MediaLoader

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
GB = 2**30
CARDS = (16, 24, 32, 40, 48, 80, 141, 180)
T4 = 16
"""The card of that size is taken to be a T4: no bfloat16, and no flash kernel."""
MOST_MISPREDICTION = 0.15
MOST_LAUNCHES = 15_000
"""For a pack of Qwen3.5 9B on an H100 with flash-linear-attention."""


def _decoder(width: int, layers: int, heads: int, key_heads: int, inner: int, vocabulary: int, **others: int) -> dict:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": inner, "vocab_size": vocabulary}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": key_heads, **others}


def _tower(width: int, layers: int, inner: int, **others: object) -> dict:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": inner}
    return {**sizes, "num_attention_heads": 16, **others}


QWEN3_8B, SIGLIP = _decoder(4096, 36, 32, 8, 12288, 151936), _tower(1152, 27, 4304)
TABLE = {"num_position_embeddings": 2304}
REAL_SIZES = {
    "keye_vl": (QWEN3_8B, SIGLIP),
    "keye_vl_1_5": (QWEN3_8B, SIGLIP),
    "qwen2_5_vl_ext": (
        _decoder(3584, 28, 28, 4, 18944, 152064),
        _tower(1280, 32, 3420, fullatt_block_indexes=[7, 15, 23, 31]),
    ),
    "qwen3_vl_ext": (QWEN3_8B, {**SIGLIP, **TABLE, "deepstack_visual_indexes": [8, 16, 24]}),
    "qwen3_5_ext": (
        _decoder(4096, 32, 16, 4, 12288, 248320, head_dim=256, linear_key_head_dim=128, linear_value_head_dim=128)
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32},
        {**SIGLIP, **TABLE},
    ),
    "nemotron_nano_vl": (
        _decoder(4096, 32, 32, 8, 14336, 128512),
        _tower(1280, 32, 5120, image_size=512, max_resolution=2048),
    ),
    "nemotron_embed_vl": (_decoder(2048, 16, 32, 8, 8192, 128266), {**SIGLIP, "image_size": 512}),
}
"""Keye-VL 1.5 is taken to have the Preview's sizes, and Qwen3.5 9B the defaults of transformers' configuration."""


def full_packs(maker: Maker) -> list[Row]:
    """Pages with four questions each, and text that fills their packs up."""
    return [*maker.pages(3), *(maker.row(maker.text(20, 60), maker.text(40, 200)) for _ in range(12))]


def full_clips(maker: Maker) -> list[Row]:
    return [*maker.clips(2, 8), *full_packs(maker)]


def unequal_replies(maker: Maker) -> list[Row]:
    """Two photos, each with one reply of 1,500 tokens and seven of 30."""
    rows = []
    for photo in (maker.image(320, 224), maker.image(320, 224)):
        rows += [maker.row(maker.text(8, 8), maker.text(size, size), images=[photo]) for size in [1500] + [30] * 7]
    return rows


def page_queries(maker: Maker) -> list[Row]:
    """One batch for the embedder."""
    passage = {"positive_messages": [[{"role": "user", "content": "<image>"}]]}
    queries = ([{"role": "user", "content": maker.text(20, 60)}] for _ in range(8))
    return [{"messages": query, **passage, "positive_images": [[maker.page()]]} for query in queries]


@dataclass(frozen=True)
class Step:
    """One emulated step."""

    predicted: float
    emulated: float
    launches: int

    @property
    def is_predicted(self) -> bool:
        return abs(self.predicted / self.emulated - 1) <= MOST_MISPREDICTION

    def __str__(self) -> str:
        return f"{self.predicted / GB:5.1f} predicted, {self.emulated / GB:5.1f} emulated, {self.launches:6,} launches"


def estimate_of(recipe: str, rows: Callable[[Maker], list[Row]], folder: Path, *flags: str) -> Estimate:
    """What `check` computes for the recipe on these rows. `torch.compile` cannot run hollow, so nothing is fused."""
    family = max((name for name in REAL_SIZES if recipe.startswith(name.removesuffix("_ext"))), key=len)
    miniature.describe(family, folder / family, *REAL_SIZES[family])
    dataset = folder / rows.__name__ / "rows.jsonl"
    if not dataset.exists():
        workloads.write(dataset, rows(Maker(dataset.parent)))
    words = [str(CONFIGS / f"{recipe}.yaml"), "--model", str(folder / family), "--dataset", str(dataset), *flags]
    with mock.patch.dict("os.environ", SWIFT_EXT_FUSED_LAYERS="0"):
        data = load_training_data(read_training_job(words, ranks=8 if "zero" in recipe else 1))
    measured, starts = measure_all(data, decode=False, workers=1)
    return Estimate.of(data, training_sizes(measured), starts)


def emulate(estimate: Estimate, card_gb: int, scan_kernel: bool = True) -> tuple[Step, Step]:
    """The largest batch on that card: with every layer recomputed, and under `auto`.

    DeepSpeed cannot run hollow. Under ZeRO the activations are emulated, and the shards are the plan's.
    """
    with mock.patch.object(devices.SCAN_KERNEL, "is_on", scan_kernel):
        estimate = replace(estimate, card=card_gb * GB)
        memory, args = estimate.memory_model, estimate.args
    model, batch = _model(estimate), _largest_batch(estimate)
    capacity, decoder = card_gb * GB - int(RESERVED_BYTES), model.get_decoder()
    if estimate.relief.tower_calls > 1:
        worst = estimate.largest.at_worst(memory.sizes.patches_per_token)
        model.vision_stage.most_patches = math.ceil(worst.patches / estimate.relief.tower_calls)
    dtype = torch.float16 if args.fp16 else torch.bfloat16
    with hollow.as_on_a_card(capacity, memory.settings.varlen_kernel, memory.settings.scan_kernel) as card:
        card.fill(model)
        learning = [weight for weight in model.parameters() if weight.requires_grad]
        # A later batch of a later step: the gradients, Adam's moments and the step's other batches are there.
        for weight in learning:
            weight.grad = torch.empty_like(weight)
        held = [torch.empty_like(weight) for weight in learning * 2]
        if args.deepspeed:
            card.used = int(memory.state().total)
        if "pixel_values" in batch:
            held.append(card.empty(memory.settings.accumulation, *batch["pixel_values"].shape, dtype=torch.uint8))

        def step(predicted: float) -> Step:
            gc.collect()
            card.peak = card.launches = 0
            with torch.autocast("cpu", dtype):
                loss = supervised_loss(model, batch)[0] if "targets" in batch else model(**batch)[0].sum()
            loss.backward()
            return Step(predicted, card.peak, card.launches)

        def guarded(load: Load) -> Choice:
            worst = load.at_worst(memory.sizes.patches_per_token)
            guard.begin(memory.largest_layer(load, estimate.relief.tiles), memory.logits(worst))
            return estimate.auto_choice

        saved, guard = SavedActivations(decoder, lambda _: estimate.relief), MemoryGuard()
        for speedup in (FusedSwiftLora(decoder), SelectiveRecompute(decoder), saved):
            speedup.switch_on()
        recomputing = step(estimate.memory.total)
        saved.choose, saved.guard = guarded, guard
        return recomputing, step(estimate.auto_memory.total)


def _model(estimate: Estimate) -> nn.Module:
    args = estimate.args
    model = costs.meta_model(args).train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    for name, module in model.get_decoder().layers.named_modules():
        if args.quant_method and type(module) is nn.Linear and "lora_" not in name:
            hollow.FourBitLinear.replace(module)
    return model


def _largest_batch(estimate: Estimate) -> Batch:
    template, rows = estimate.data.template, estimate.data.splits["training"]
    template.padding_free, loader, items = not estimate.padded, MediaLoader(template.preparer), []
    for pack in largest_packs(estimate.packs, estimate.sizes, estimate.args.per_device_train_batch_size):
        for group in pack:
            for row, shared in zip(group.rows, (0, *group.shared), strict=True):
                items.append(template.loaded(template.examples(rows[row])[0], loader, shared))
    return template.data_collator(items)


def named_card(recipe: Path) -> int | None:
    """The GB that the recipe names as its smallest card."""
    found = re.search(r"^# Smallest card: (\d+) GB", recipe.read_text(), re.MULTILINE)
    return int(found[1]) if found else None


def check_recipe(recipe: Path, folder: Path) -> bool:
    card, name = named_card(recipe), recipe.stem
    if re.search(r"^model_type: (auto_ext|\w+_moe_ext)", recipe.read_text(), re.MULTILINE):
        print(f"{name} is not emulated: auto_ext has no plan, and a router needs real values.")
        return True
    kinds = [full_clips if "FPS_MAX_FRAMES" in recipe.read_text() else full_packs, unequal_replies]
    holds, needed = True, 0.0
    for rows in [page_queries] if "embed" in name else kinds:
        estimate = estimate_of(name, rows, folder, *(("--torch_dtype", "float16") if card == T4 else ()))
        recomputing, auto = emulate(estimate, card)
        needed = max(needed, estimate.card_bytes)
        holds &= recomputing.is_predicted and auto.is_predicted and auto.emulated <= card * GB - RESERVED_BYTES
        print(f"{name}, {rows.__name__}, {estimate.largest.tokens:,} tokens, {card} GB card")
        print(f"    recomputing: {recomputing}\n    auto:        {auto}", flush=True)
    smallest = next(each for each in CARDS if needed <= each * GB)
    if smallest != card or not holds:
        print(f"    MISSED. The smallest card that it fits has {smallest} GB.")
    return holds and smallest == card


def check_linear_attention(folder: Path) -> bool:
    """Qwen3.5 9B on an H100, with flash-linear-attention and without."""
    holds = True
    for rows in (full_packs, unequal_replies):
        estimate = estimate_of("qwen3_5_image", rows, folder)
        for has_kernel in (True, False):
            recomputing, auto = emulate(estimate, 80, has_kernel)
            fits = recomputing.is_predicted and auto.is_predicted and auto.emulated <= 80 * GB - RESERVED_BYTES
            fits &= auto.launches < MOST_LAUNCHES or not has_kernel
            print(f"Qwen3.5 9B {'with' if has_kernel else 'without'} the scan kernel, {rows.__name__}, 80 GB card")
            print(f"    recomputing: {recomputing}\n    auto:        {auto}{'' if fits else '  MISSED'}", flush=True)
            holds &= fits
    return holds


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments recipe_memory", description=__doc__)
    parser.add_argument("recipes", nargs="*", help="all supervised recipes that name a card, if none is given")
    asked = parser.parse_args(argv).recipes
    recipes = [CONFIGS / f"{name}.yaml" for name in asked] or sorted(CONFIGS.glob("*.yaml"))
    recipes = [each for each in recipes if named_card(each) and "rlhf_type" not in each.read_text()]
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="swift-ext-hollow-") as scratch:
        results = [check_recipe(recipe, Path(scratch)) for recipe in recipes]
        if not asked or "qwen3_5_image" in asked:
            results.append(check_linear_attention(Path(scratch)))
    logging.disable(logging.NOTSET)
    return int(not all(results))
