"""ms-swift's built-in `qwen3_vl` against `qwen3_vl_ext`, on the same checkpoint and the same rows."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

import torch
from swift.template import Template

from benchmarks import models
from benchmarks.training import DEVICE, SHARED_ROWS, Race, Variant, summary, template_of
from benchmarks.workloads import Maker
from swift_ext.geometry.load import Load
from swift_ext.modeling.devices import matmul_rate

OURS = "qwen3_vl_ext"
AS_IT_COMES, UNCHECKPOINTED = "built-in", "built-in without checkpointing"
PAGE_TOKENS = 1280
LIMIT = {"IMAGE_MAX_TOKEN_NUM": PAGE_TOKENS}


class QwenRace(Race):
    joined_frames = False

    def build(self, sizes: models.Sizes) -> Path:
        return models.build_qwen(sizes, self.folder / "model")

    def template(self, checkpoint: Path) -> Template:
        return template_of(checkpoint, model_type=OURS, max_pixels=PAGE_TOKENS * 32 * 32)

    def built_in(self, **options: object) -> Variant:
        """With its best settings: no checkpointing of the frozen tower, and by default only some of the logits."""
        config = json.loads((self.model / "config.json").read_text())
        pads = {"BENCH_IMAGE_TOKEN": config["image_token_id"], "BENCH_VIDEO_TOKEN": config["video_token_id"]}
        options = {"model_type": "qwen3_vl", "vit_gradient_checkpointing": False, **options}
        return Variant(options, {**LIMIT, **pads})

    def baselines(self) -> dict[str, Variant]:
        """The built-in as it comes, which recomputes every layer, and the same without checkpointing."""
        return {
            **self.tuned(AS_IT_COMES, self.built_in()),
            **self.tuned(UNCHECKPOINTED, self.built_in(gradient_checkpointing=False)),
        }

    def tensor_bytes(self, variant: Variant) -> float:
        """The peak of a job's tensors, beside the weights."""
        weights = sum(path.stat().st_size for path in self.model.glob("*.safetensors"))
        return self.job(replace(variant, env={**variant.env, "BENCH_TENSORS": 1}))["tensor_bytes"] - weights

    def against_both(self, name: str, load: Load) -> dict[str, object]:
        """The ratios of time, and beside each that of the counted FLOPs, here and at the 8B. `load` is ours."""
        figures = {}
        for baseline in (AS_IT_COMES, UNCHECKPOINTED):
            here, at_8b = (
                sizes.total_flops(self.alone, recomputing=baseline == AS_IT_COMES) / sizes.total_flops(load)
                for sizes in (self.sizes, models.REAL)
            )
            time = self.speed_up(name, baseline)
            figures[f"against the {baseline}"] = {"time": time, "FLOPs": here, "FLOPs at 8B": at_8b}
        return figures


class TreeRace(QwenRace):
    """For rows with much in common, of which the last reply is taught. A worker decodes the media, untimed."""

    decoder, max_length = models.SMALLER, 8192

    def template(self, checkpoint: Path) -> Template:
        return template_of(checkpoint, model_type=OURS, max_pixels=PAGE_TOKENS * 32 * 32, loss_scale="last_round")

    def options(self, variant: Variant) -> dict[str, object]:
        return super().options(variant) | {"loss_scale": "last_round", "dataloader_num_workers": 1}

    def figures(self, repeats: int) -> dict[str, object]:
        self.run({"ours": ours(SHARE_PREFIX=SHARED_ROWS), **self.baselines()}, repeats)
        return {**self.report(), "ours": self.against_both("ours", self.shared_load(SHARED_ROWS))}


def ours(packing: bool = True, **env: object) -> Variant:
    """`env` holds variables without their `SWIFT_EXT_`."""
    variables = {f"SWIFT_EXT_{name}": value for name, value in env.items()}
    return Variant({"model_type": OURS, "packing": packing}, {**LIMIT, **variables})


def one_question(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """Nothing to share: ours with one flag added, and packed and fused as a recipe's long job is."""
    race = QwenRace(folder, [row for row in Maker(folder).mix(scale) if "images" in row])
    packed = ours(FUSED_LAYERS=1)
    variants = {
        "unpacked": ours(False, FUSED_LAYERS=0),
        "packed and fused": packed,
        "in packs of 2048": replace(packed, options={**packed.options, "packing_length": 2048}),
    }
    race.run({**race.baselines(), **variants}, repeats)
    flops, rate = race.sizes.total_flops(race.alone), matmul_rate(torch.device(DEVICE))
    return {
        **race.report(),
        **{name: race.against_both(name, race.alone) for name in variants},
        "matmul GFLOP per second": rate / 1e9,
        "share of that rate": {
            name: summary([flops / each / rate for each in race.seconds(name)]) for name in variants
        },
    }


def pages(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """About four questions a page. The built-in cannot pack without flash-attn."""
    race = QwenRace(folder, Maker(folder).pages(3 * scale))
    race.run({"ours": ours(SHARE_PREFIX=SHARED_ROWS), **race.baselines()}, repeats)
    return {**race.report(), "ours": race.against_both("ours", race.shared_load(SHARED_ROWS))}


def system_prompt(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """Four questions a page, behind a system prompt of 1,500 tokens."""
    maker = Maker(folder)
    system = {"role": "system", "content": maker.text(1500, 1500)}
    rows = [{**row, "messages": [system, *row["messages"]]} for row in maker.pages(4 * scale, [4])]
    return TreeRace(folder, rows).figures(repeats)


def trajectories(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """Trajectories of 15 steps, a row a step, with all screenshots kept."""
    maker = Maker(folder)
    return TreeRace(folder, [row for _ in range(scale) for row in maker.trajectory(15)]).figures(repeats)


def clip_questions(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """Seven questions a clip."""
    return TreeRace(folder, Maker(folder).clips(2 * scale, questions=7)).figures(repeats)


def upper_half(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """Ours with LoRA on the upper two of the four layers, against ours with LoRA on all."""
    race, everywhere = QwenRace(folder, Maker(folder).pages(3 * scale)), ours(SHARE_PREFIX=SHARED_ROWS)
    upper = replace(everywhere, options={**everywhere.options, "target_regex": r".*language_model.layers.[23].*_proj"})
    race.run({"every layer": everywhere, "upper half": upper}, repeats)
    load, counted = race.shared_load(SHARED_ROWS), {}
    for name, sizes in {"FLOPs": race.sizes, "FLOPs at 8B": models.REAL}.items():
        # The backward pass is about half of the decoder's work.
        counted[name] = sizes.total_flops(load) / (sizes.total_flops(load) - sizes.flops(load, False)["decoder"] / 4)
    return {**race.report(), "time": race.speed_up("upper half", "every layer"), **counted}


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
    added = {name: race.tensor_bytes(variant) / 2**20 for name, variant in variants.items()}
    ratios = {name: added["ours"] / added[name] for name in variants if name != "ours"}
    return {"tokens": race.tokens, "MiB of tensors beside the weights": added, "ours over": ratios}


def long_row(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """One step on a clip of about 4,000 tokens in the 8B's shape, with and without what a long row gets."""
    maker = Maker(folder)
    row = maker.row(maker.text(30, 30), maker.text(10, 10), videos=[[maker.image(448, 320)] * 52])
    race, figures = QwenRace(folder, [row], models.NARROW), {}
    for name, is_on in {"recomputing": 0, "as a long row": 1}.items():
        variant = ours(ACTIVATION_GB=0, LONG_ROWS=is_on)
        variant = replace(variant, env={**variant.env, "BENCH_LONG_ROW": 1})
        figures[name] = race.tensor_bytes(variant) / race.tokens
    ratio = figures["as a long row"] / figures["recomputing"]
    return {"tokens": race.tokens, "bytes a token": figures, "ratio": ratio}
