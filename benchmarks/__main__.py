"""`make bench`: every figure in docs/performance.md. Each is a ratio to a baseline in the same run."""

from __future__ import annotations

import argparse
import json
import os
import platform
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from swift.model import get_model_processor

from benchmarks import chat, gemma, label, launches, models, prediction, qwen, smolvlm
from benchmarks.rlhf import dpo, grpo
from benchmarks.score import scoring
from benchmarks.training import DEVICE, DTYPE, SHARED_ROWS, STOCK_LAYERS, Race, Variant, summary, template_of, timed
from benchmarks.workloads import Maker
from swift_ext.bridge.templates.encoded import row_plan
from swift_ext.geometry import packing
from swift_ext.modeling.speedups.allocator import keep_freed_memory
from swift_ext.runner.logprobs import supervised_loss
from swift_ext.runner.prefixes import Tokens
from swift_ext.runner.trees import find_groups

Figures = dict[str, Any]

PACKED = Variant({"packing": True})
SHARED = replace(PACKED, env={"SWIFT_EXT_SHARE_PREFIX": SHARED_ROWS})
FULL_LOGITS = {"use_logits_to_keep": False}
BASELINE = Variant(FULL_LOGITS, STOCK_LAYERS)


def ratios(slow: Callable[[], Any], fast: Callable[[], Any], repeats: int) -> dict[str, float]:
    """After one round to warm up."""
    return summary([timed(slow) / timed(fast) for _ in range(repeats + 1)][1:])


def mix(folder: Path, scale: int, repeats: int) -> Figures:
    race = Race(folder, Maker(folder).mix(scale))
    padded = replace(BASELINE, options={**FULL_LOGITS, "per_device_train_batch_size": 4})
    race.run({"padded": padded, **race.tuned("tuned", BASELINE), "ours": PACKED, "with sharing on": SHARED}, repeats)
    return {
        **race.report(),
        **{f"ours against {name}": race.speed_up("ours", name) for name in ("padded", "tuned")},
        "sharing on against off, with nothing to share": race.speed_up("with sharing on", "ours"),
    }


def clips(folder: Path, scale: int, repeats: int) -> Figures:
    race = Race(folder, Maker(folder).clips(2 * scale, questions=1))
    cached = replace(PACKED, env={"SWIFT_EXT_FEATURE_CACHE": folder / "features"})
    first = replace(cached, empties=folder / "features")
    race.run({**race.tuned("tuned", BASELINE), "first epoch": first, "later epoch": cached}, repeats)
    return {
        **race.report(),
        **{f"{n} against tuned": race.speed_up(n, "tuned") for n in ("first epoch", "later epoch")},
    }


def shared_clips(folder: Path, scale: int, repeats: int) -> Figures:
    race = Race(folder, Maker(folder).clips(scale, questions=5))
    race.run({**race.tuned("tuned", BASELINE), "shared": SHARED}, repeats)
    return {**race.report(), "shared against tuned": race.speed_up("shared", "tuned")}


def lengths(folder: Path, scale: int, repeats: int) -> Figures:
    maker, template = Maker(folder), template_of(models.build_keye(models.SMALL, folder / "model"))
    rows = [maker.row(maker.text(10, 40), maker.text(5, 100), images=[maker.image(4032, 3024)]) for _ in range(8)]
    found = ratios(lambda: [*map(template.encode, rows)], lambda: [*map(template.plan, rows)], repeats + 2)
    return {"planning against encoding 12-megapixel photos": found}


def scaling(folder: Path, scale: int, repeats: int) -> Figures:
    maker, checkpoint = Maker(folder), models.build_keye(models.SMALL, folder / "model")
    template = template_of(checkpoint, padding_free=True)
    images = [maker.image(168, 112) for _ in range(2500)]
    rows = [maker.row(maker.text(10, 40), maker.text(5, 40), images=[images[n // 4]]) for n in range(10000)]

    def prepare(count: int) -> None:
        plans = [row_plan(template.plan(row)) for row in rows[:count]]
        sizes = [*map(len, plans)]
        starts = [Tokens.of(plan).shareable() for plan in plans]
        packing.fill_packs(find_groups(starts, sizes, SHARED_ROWS, 4096, 0), sizes, 4096)

    model = get_model_processor(str(checkpoint), torch_dtype=DTYPE, device_map=DEVICE)[0].train()
    keep_freed_memory()  # As the trainer does.
    model.requires_grad_(False).gradient_checkpointing_enable()

    def step(count: int) -> None:
        batch = template.data_collator([template.encode(row) for row in rows[: 4 * count : 4]])
        supervised_loss(model, template.pre_forward_hook(model, (), batch)[1])[0].backward()

    return {
        "preparing 10,000 rows over 1,000": ratios(lambda: prepare(10000), lambda: prepare(1000), repeats),
        "a step on a pack of 50 rows over 5": ratios(lambda: step(50), lambda: step(5), 3 * repeats),
    }


def first_token(folder: Path, scale: int, repeats: int) -> Figures:
    race = Race(folder, Maker(folder).clips(1, questions=1))
    return chat.measure(race.model, folder, repeats)


PARTS = {
    **{each.__name__: each for each in (mix, clips, shared_clips, lengths, scaling, first_token)},
    "one_question": qwen.one_question,
    "pages": qwen.pages,
    "system_prompt": qwen.system_prompt,
    "trajectories": qwen.trajectories,
    "clip_questions": qwen.clip_questions,
    "upper_half": qwen.upper_half,
    "memory": qwen.memory,
    "long_row": qwen.long_row,
    "gemma": gemma.questions,
    "smolvlm": smolvlm.against_trl,
    "launches": launches.at_8b,
    "predicted_memory": prediction.over_jobs,
    "scoring": scoring,
    "label": label.labelling,
    "label_memory": label.pile_memory,
    "dpo": dpo,
    "grpo": grpo,
}


def show(figures: Figures, indent: str = "  ") -> None:
    for name, value in figures.items():
        if not isinstance(value, dict):
            print(f"{indent}{name}: {value:.3f}" if isinstance(value, float) else f"{indent}{name}: {value}")
        elif set(value) == {"median", "least", "most"}:
            print(f"{indent}{name}: {value['median']:.3f} ({value['least']:.3f} to {value['most']:.3f})")
        else:
            print(f"{indent}{name}:")
            show(value, indent + "  ")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=int, default=20 if DEVICE == "cuda" else 1, help="multiplies the rows")
    parser.add_argument("--json", type=Path, default=Path("output/bench.json"))
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    machine = torch.cuda.get_device_name() if DEVICE == "cuda" else f"one thread of an {platform.machine()} CPU"
    results: Figures = {"machine": f"{machine}, {DTYPE}, torch {torch.__version__}"}
    print(results["machine"])
    if DEVICE == "cpu":
        torch.set_num_threads(1)
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for name in args.parts or PARTS:
        with tempfile.TemporaryDirectory(prefix="swift-ext-bench-") as scratch:
            os.environ.update(USE_HF="1", MODELSCOPE_CACHE=scratch)
            results[name] = PARTS[name](Path(scratch, name), args.scale, args.repeats)
        show({name: results[name]}, "")
        args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
