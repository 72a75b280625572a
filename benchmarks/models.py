"""The benchmark's models, and the FLOPs by which they are held to the 8B's proportions."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import transformers

from swift_ext.demo import miniature
from swift_ext.geometry.plan import RowPlan

HEAD_SIZE = 128
LORA_RANK = 8


@dataclass(frozen=True)
class Sizes:
    width: int
    layers: int
    heads: int
    key_heads: int
    inner: int
    vocabulary: int
    tower_width: int
    tower_layers: int
    tower_inner: int

    def flops(self, rows: Sequence[RowPlan], ours: bool = False) -> dict[str, float]:
        """One epoch of LoRA with checkpointing: the frozen tower runs once, and the decoder runs forward, again
        to recompute, and backward to its inputs. Causal attention counts as half of the square.
        `ours` leaves out what we skip: the recomputed `down_proj`, and the logits of unsupervised tokens.
        """
        grids = [grid.patches for row in rows for span in row.spans for grid in span.media.grids]
        tower, query, key = self.tower_width, self.heads * HEAD_SIZE, self.key_heads * HEAD_SIZE
        per_patch = self.tower_layers * (4 * tower**2 + 2 * tower * self.tower_inner) + 588 * tower
        per_patch += 4 * tower**2 + tower * self.width
        linears = [(self.width, query)] * 2 + [(self.width, key)] * 2 + [(self.width, self.inner)] * 3
        per_token = sum(3 * a * b + 4 * LORA_RANK * (a + b) for a, b in linears)
        per_token -= self.inner * self.width * ours
        predicted = sum(row.supervised if ours else len(row) for row in rows)
        return {
            "tower": sum(2 * per_patch * n + 4 * self.tower_layers * tower * n**2 for n in grids),
            "decoder": self.layers * sum(2 * per_token * len(row) + 8 * query * len(row) ** 2 for row in rows),
            "head": 4 * self.width * self.vocabulary * predicted,
        }

    def shares(self, rows: Sequence[RowPlan]) -> dict[str, float]:
        flops = self.flops(rows)
        return {part: count / sum(flops.values()) for part, count in flops.items()}


REAL = Sizes(4096, 36, 32, 8, 12288, 151936, 1152, 27, 4304)
SMALL = Sizes(1024, 2, 2, 1, 3648, 2176, 128, 1, 512)
"""1/288 of the 8B's decoder and head. Two heads keep attention's part of the decoder as it is in the 8B."""


def scaled_for(rows: Sequence[RowPlan]) -> Sizes:
    """`SMALL` with the tower that has the 8B's share on these rows. Its MLP stays 2 to 6 times its width."""
    wanted = REAL.shares(rows)["tower"]
    towers = ((width, inner) for width in range(64, 513, 16) for inner in range(2 * width, 6 * width + 1, 16))
    candidates = (replace(SMALL, tower_width=width, tower_inner=inner) for width, inner in towers)
    return min(candidates, key=lambda sizes: abs(sizes.shares(rows)["tower"] - wanted))


def _decoder(sizes: Sizes) -> dict[str, int]:
    return {
        "hidden_size": sizes.width,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.key_heads,
        "head_dim": HEAD_SIZE,
        "intermediate_size": sizes.inner,
        "vocab_size": sizes.vocabulary,
        "max_position_embeddings": 40960,
    }


def _tower(sizes: Sizes) -> dict[str, int]:
    return {
        "hidden_size": sizes.tower_width,
        "intermediate_size": sizes.tower_inner,
        "num_hidden_layers": sizes.tower_layers,
        "num_attention_heads": 2,
    }


def build_keye(sizes: Sizes, folder: Path) -> Path:
    return miniature.build("keye_vl", folder, text=_decoder(sizes), vision=_tower(sizes))


def build_qwen(sizes: Sizes, folder: Path) -> Path:
    """Qwen3-VL 8B has the sizes of Keye's 8B, so the same proportions hold. One layer feeds DeepStack."""
    tower = {**_tower(sizes), "deepstack_visual_indexes": [0], "num_position_embeddings": 48 * 48}
    return miniature.build("qwen3_vl_ext", folder, text=_decoder(sizes), vision=tower)


def build_peer(sizes: Sizes, keye: Path, folder: Path) -> Path:
    """Qwen3-VL has Keye's decoder. With 14-pixel patches and Keye's tokenizer, it gets the same tokens."""
    ids = {k: v for k, v in json.loads((keye / "config.json").read_text()).items() if k.endswith("_token_id")}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    patches = {"patch_size": 14, "temporal_patch_size": 1}
    tower = {
        "depth": sizes.tower_layers,
        "hidden_size": sizes.tower_width,
        "intermediate_size": sizes.tower_inner,
        "num_heads": 2,
        "out_hidden_size": sizes.width,
        "num_position_embeddings": 729,
        "deepstack_visual_indexes": [],
    }
    config = transformers.Qwen3VLConfig(
        text_config={**_decoder(sizes), "rope_parameters": rope}, vision_config={**tower, **patches}, **ids
    )
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**patches),
        video_processor=transformers.Qwen3VLVideoProcessor(**patches),
        tokenizer=transformers.AutoTokenizer.from_pretrained(keye),
    ).save_pretrained(folder)
    return folder
