"""ms-swift's built-in `qwen3_vl` against `qwen3_vl_ext`, on the same checkpoint and the same rows."""

from __future__ import annotations

import json
from pathlib import Path

from swift.template import Template

from benchmarks import models
from benchmarks.training import SHARED_ROWS, Race, Variant, matmul_rate, summary, template_of
from benchmarks.workloads import DOCVQA_QUESTIONS, Maker

OURS = "qwen3_vl_ext"
PAGE_TOKENS = 1280
LIMIT = {"IMAGE_MAX_TOKEN_NUM": PAGE_TOKENS}


class QwenRace(Race):
    def build(self, sizes: models.Sizes) -> Path:
        return models.build_qwen(sizes, self.folder / "model")

    def template(self, checkpoint: Path) -> Template:
        return template_of(checkpoint, model_type=OURS, max_pixels=PAGE_TOKENS * 32 * 32)

    def built_in(self, **options: object) -> Variant:
        """With its best settings: no checkpointing of the frozen tower, and by default only some of the logits."""
        pad = json.loads((self.model / "config.json").read_text())["image_token_id"]
        options = {"model_type": "qwen3_vl", "vit_gradient_checkpointing": False, **options}
        return Variant(options, {**LIMIT, "BENCH_IMAGE_TOKEN": pad})


def ours(packing: bool = True, **env: object) -> Variant:
    """`env` holds variables without their `SWIFT_EXT_`."""
    variables = {f"SWIFT_EXT_{name}": value for name, value in env.items()}
    return Variant({"model_type": OURS, "packing": packing}, {**LIMIT, **variables})


def one_question(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """Nothing to share. Each of ours adds one speed-up to the one before it, and the last is packed too."""
    race = QwenRace(folder, [row for row in Maker(folder).mix(scale) if "images" in row])
    variants = {
        "recomputing": ours(False, ACTIVATION_GB=0, FUSED_LAYERS=0),
        "keeping": ours(False, FUSED_LAYERS=0),
        "fused": ours(False, FUSED_LAYERS=1),
        "packed": ours(FUSED_LAYERS=1),
    }
    peers = {**race.tuned("built-in", race.built_in()), "unchecked": race.built_in(gradient_checkpointing=False)}
    race.run({**peers, **variants}, repeats)
    flops, rate = sum(race.sizes.flops(race.plans, needed=True).values()), matmul_rate()
    return {
        **race.report(),
        "against the built-in": {name: race.speed_up(name, "built-in") for name in variants},
        "against it without checkpointing": {name: race.speed_up(name, "unchecked") for name in variants},
        "matmul GFLOP per second": rate / 1e9,
        "share of that rate": {
            name: summary([flops / each / rate for each in race.seconds(name)]) for name in variants
        },
        "seconds of the untimed step": {name: runs[-1]["warm_up"] for name, runs in race.results.items()},
    }


def measure(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """One epoch of LoRA. The built-in cannot pack without flash-attn, so it gets the faster of two batch sizes."""
    race = QwenRace(folder, Maker(folder).pages(len(DOCVQA_QUESTIONS) * scale))
    race.run({"ours": ours(SHARE_PREFIX=SHARED_ROWS), **race.tuned("built-in", race.built_in())}, repeats)
    return {
        **race.report(),
        "rows per second": {
            name: summary([len(race.plans) / each for each in race.seconds(name)]) for name in ("built-in", "ours")
        },
        "ours against built-in": race.speed_up("ours", "built-in"),
    }
