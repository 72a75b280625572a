"""ms-swift's built-in `qwen3_vl` against `qwen3_vl_ext`, on the same checkpoint and the same rows."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from swift.template import Template

from benchmarks import models
from benchmarks.training import SHARED_ROWS, Race, Variant, matmul_rate, summary, template_of
from benchmarks.workloads import Maker

OURS = "qwen3_vl_ext"
AS_IT_COMES, UNCHECKPOINTED = "built-in", "built-in without checkpointing"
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

    def baselines(self) -> dict[str, Variant]:
        """The built-in as it comes, which recomputes every layer, and the same without checkpointing."""
        return {
            **self.tuned(AS_IT_COMES, self.built_in()),
            **self.tuned(UNCHECKPOINTED, self.built_in(gradient_checkpointing=False)),
        }

    def against_both(self, name: str) -> dict[str, dict[str, float]]:
        return {f"against the {baseline}": self.speed_up(name, baseline) for baseline in (AS_IT_COMES, UNCHECKPOINTED)}


def ours(packing: bool = True, **env: object) -> Variant:
    """`env` holds variables without their `SWIFT_EXT_`."""
    variables = {f"SWIFT_EXT_{name}": value for name, value in env.items()}
    return Variant({"model_type": OURS, "packing": packing}, {**LIMIT, **variables})


def one_question(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """Nothing to share: ours with one flag added, and packed and fused as a recipe's long job is."""
    race = QwenRace(folder, [row for row in Maker(folder).mix(scale) if "images" in row])
    variants = {"unpacked": ours(False, FUSED_LAYERS=0), "packed and fused": ours(FUSED_LAYERS=1)}
    race.run({**race.baselines(), **variants}, repeats)
    flops, rate = sum(race.sizes.flops(race.plans, needed=True).values()), matmul_rate()
    return {
        **race.report(),
        **{name: race.against_both(name) for name in variants},
        "matmul GFLOP per second": rate / 1e9,
        "share of that rate": {
            name: summary([flops / each / rate for each in race.seconds(name)]) for name in variants
        },
    }


def pages(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """About four questions a page. The built-in cannot pack without flash-attn."""
    race = QwenRace(folder, Maker(folder).pages(3 * scale))
    race.run({"ours": ours(SHARE_PREFIX=SHARED_ROWS), **race.baselines()}, repeats)
    return {**race.report(), "ours": race.against_both("ours")}


def memory(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """One step of about 4,096 tokens, a tenth supervised, in the 8B's shape. All recompute every layer."""
    maker = Maker(folder)
    row = maker.row(maker.text(2430, 2430), maker.text(409, 409), images=[maker.page()])
    race = QwenRace(folder, [row], models.NARROW)
    variants = {
        AS_IT_COMES: race.built_in(),
        "built-in with full logits": race.built_in(use_logits_to_keep=False),
        "ours": ours(ACTIVATION_GB=0),
    }
    weights = sum(path.stat().st_size for path in race.model.glob("*.safetensors"))
    added = {}
    for name, variant in variants.items():
        measured = race.job(replace(variant, env={**variant.env, "BENCH_TENSORS": 1}))
        added[name] = (measured["tensor_bytes"] - weights) / 2**20
    ratios = {name: added["ours"] / added[name] for name in variants if name != "ours"}
    return {"tokens": race.tokens, "MiB of tensors beside the weights": added, "ours over": ratios}
