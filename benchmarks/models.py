"""The benchmark's models, and the FLOPs by which they are held to the 8B's proportions."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import save_file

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
    tower_heads: int = 2

    def flops(self, rows: Sequence[RowPlan], needed: bool = False) -> dict[str, float]:
        """One epoch of LoRA with checkpointing: the frozen tower runs once, and the decoder runs forward, again
        to recompute, and backward to its inputs. Causal attention counts as half of the square.
        `needed` leaves out all recomputation, and the logits of unsupervised tokens.
        """
        grids = [grid.patches for row in rows for span in row.spans for grid in span.media.grids]
        tower, query, key = self.tower_width, self.heads * HEAD_SIZE, self.key_heads * HEAD_SIZE
        per_patch = self.tower_layers * (4 * tower**2 + 2 * tower * self.tower_inner) + 588 * tower
        per_patch += 4 * tower**2 + tower * self.width
        linears = [(self.width, query)] * 2 + [(self.width, key)] * 2 + [(self.width, self.inner)] * 3
        passes = 2 if needed else 3
        per_token = sum(passes * a * b + (passes + 1) * LORA_RANK * (a + b) for a, b in linears)
        predicted = sum(row.supervised if needed else len(row) for row in rows)
        attention = 2 * (passes + 1) * query
        return {
            "tower": sum(2 * per_patch * n + 4 * self.tower_layers * tower * n**2 for n in grids),
            "decoder": self.layers * sum(2 * per_token * len(row) + attention * len(row) ** 2 for row in rows),
            "head": 4 * self.width * self.vocabulary * predicted,
        }

    def shares(self, rows: Sequence[RowPlan]) -> dict[str, float]:
        flops = self.flops(rows)
        return {part: count / sum(flops.values()) for part, count in flops.items()}


REAL = Sizes(4096, 36, 32, 8, 12288, 151936, 1152, 27, 4304, 16)
SMALL = Sizes(1024, 4, 2, 1, 3648, 4352, 128, 1, 512)
"""1/144 of the 8B's decoder and head. Two heads keep attention's part of the decoder as it is in the 8B."""
NARROW = Sizes(256, 36, 2, 1, 768, 9496, 72, 27, 269)
"""The 8B's layers at 1/16 of every width, the vocabulary included, which keeps the proportions of its memory."""


def scaled_for(rows: Sequence[RowPlan]) -> Sizes:
    """`SMALL` with the tower that has the 8B's share on these rows. Its MLP stays 2 to 6 times its width."""
    wanted = REAL.shares(rows)["tower"]
    towers = ((width, inner) for width in range(64, 769, 16) for inner in range(2 * width, 6 * width + 1, 16))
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
        "num_attention_heads": sizes.tower_heads,
    }


def build_keye(sizes: Sizes, folder: Path) -> Path:
    return miniature.build("keye_vl", folder, text=_decoder(sizes), vision=_tower(sizes))


def describe_keye(sizes: Sizes, folder: Path) -> Path:
    """The same without weights."""
    miniature.describe("keye_vl", folder, _decoder(sizes), _tower(sizes))
    return folder


def _qwen_tower(sizes: Sizes) -> dict[str, object]:
    """Qwen3-VL 8B has the sizes of Keye's 8B, so the same proportions hold. A small tower taps one layer."""
    tapped = [8, 16, 24] if sizes.tower_layers > 24 else [0]
    return {**_tower(sizes), "deepstack_visual_indexes": tapped, "num_position_embeddings": 48 * 48}


def build_qwen(sizes: Sizes, folder: Path) -> Path:
    if sizes != REAL:
        return miniature.build("qwen3_vl_ext", folder, text=_decoder(sizes), vision=_qwen_tower(sizes))
    return build_large_qwen(sizes, folder)


def build_large_qwen(sizes: Sizes, folder: Path, shards: int = 16) -> Path:
    """In bfloat16, drawn on the GPU if there is one, and written a shard at a time."""
    shapes = miniature.describe("qwen3_vl_ext", folder, _decoder(sizes), _qwen_tower(sizes)).state_dict()
    files = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(shapes)}
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def drawn(name: str) -> torch.Tensor:
        tensor = torch.empty_like(shapes[name], dtype=torch.bfloat16, device=device)
        return (tensor.normal_(std=0.02) if tensor.ndim > 1 else tensor.fill_(not name.endswith("bias"))).cpu()

    for file in set(files.values()):
        save_file({name: drawn(name) for name in files if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
