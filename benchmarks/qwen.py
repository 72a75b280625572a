"""ms-swift's built-in `qwen3_vl` against `qwen3_vl_ext`, on the same checkpoint and the same questions about pages."""

from __future__ import annotations

import json
from pathlib import Path

from swift.template import Template

from benchmarks import models
from benchmarks.training import SHARED_ROWS, Race, Variant, summary, template_of
from benchmarks.workloads import DOCVQA_QUESTIONS, Maker

OURS = "qwen3_vl_ext"
PAGE_TOKENS = 1280


class QwenRace(Race):
    def build(self, sizes: models.Sizes) -> Path:
        return models.build_qwen(sizes, self.folder / "model")

    def template(self, checkpoint: Path) -> Template:
        return template_of(checkpoint, model_type=OURS, max_pixels=PAGE_TOKENS * 32 * 32)


def measure(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """One epoch of LoRA. The built-in cannot pack without flash-attn, so it gets the faster of two batch sizes."""
    race = QwenRace(folder, Maker(folder).pages(len(DOCVQA_QUESTIONS) * scale))
    limit = {"IMAGE_MAX_TOKEN_NUM": PAGE_TOKENS}
    pad = json.loads((race.model / "config.json").read_text())["image_token_id"]
    built_in = Variant(
        {"model_type": "qwen3_vl", "vit_gradient_checkpointing": False}, {**limit, "BENCH_IMAGE_TOKEN": pad}
    )
    ours = Variant({"model_type": OURS, "packing": True}, {**limit, "SWIFT_EXT_SHARE_PREFIX": SHARED_ROWS})
    race.run({"ours": ours, **race.tuned("built-in", built_in)}, repeats)
    return {
        **race.report(),
        "rows per second": {
            name: summary([len(race.plans) / each for each in race.seconds(name)]) for name in ("built-in", "ours")
        },
        "ours against built-in": race.speed_up("ours", "built-in"),
        "the same in CPU seconds of the training process": race.speed_up("ours", "built-in", "cpu_seconds"),
    }
