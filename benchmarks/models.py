"""The benchmark's models, and the FLOPs by which they are held to the 8B's proportions."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from swift_ext.demo import miniature
from swift_ext.geometry.load import Load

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

    def flops(self, load: Load, recomputing: bool = True) -> dict[str, float]:
        """Of LoRA: the frozen tower runs once, and the decoder runs forward, again if it is `recomputing`, and
        backward to its inputs. Causal attention counts as half of the square.
        """
        tower, query, key = self.tower_width, self.heads * HEAD_SIZE, self.key_heads * HEAD_SIZE
        per_patch = self.tower_layers * (4 * tower**2 + 2 * tower * self.tower_inner) + 588 * tower
        per_patch += 4 * tower**2 + tower * self.width
        linears = [(self.width, query)] * 2 + [(self.width, key)] * 2 + [(self.width, self.inner)] * 3
        passes = 3 if recomputing else 2
        per_token = sum(passes * a * b + (passes + 1) * LORA_RANK * (a + b) for a, b in linears)
        return {
            "tower": 2 * per_patch * load.patches + 4 * self.tower_layers * tower * load.patch_pairs,
            "decoder": self.layers * (2 * per_token * load.tokens + 4 * (passes + 1) * query * load.pairs),
            "head": 4 * self.width * self.vocabulary * load.supervised,
        }

    def total_flops(self, load: Load, recomputing: bool = False) -> float:
        return sum(self.flops(load, recomputing).values())

    def shares(self, load: Load) -> dict[str, float]:
        """Each part's share of the FLOPs, with every layer recomputed and every token's logits."""
        flops = self.flops(replace(load, supervised=load.tokens))
        return {part: count / sum(flops.values()) for part, count in flops.items()}


REAL = Sizes(4096, 36, 32, 8, 12288, 151936, 1152, 27, 4304, 16)
SMALL = Sizes(1024, 4, 2, 1, 3648, 4352, 128, 1, 512)
"""1/144 of the 8B's decoder and head. Two heads keep attention's part of the decoder as it is in the 8B."""
SMALLER = Sizes(768, 2, 1, 1, 2448, 1408, 128, 1, 512)
"""1/576 of them, with attention's part kept too. It is for workloads that the built-in takes long over."""
NARROW = Sizes(256, 36, 2, 1, 768, 9496, 72, 27, 269)
"""The 8B's layers at 1/16 of every width, the vocabulary included, which keeps the proportions of its memory."""


def scaled_for(load: Load, decoder: Sizes) -> Sizes:
    """`decoder` with the tower that has the 8B's share of this load. Its MLP stays 2 to 6 times its width."""
    wanted = REAL.shares(load)["tower"]
    towers = ((width, inner) for width in range(32, 769, 16) for inner in range(2 * width, 6 * width + 1, 16))
    candidates = (replace(decoder, tower_width=width, tower_inner=inner) for width, inner in towers)
    return min(candidates, key=lambda sizes: abs(sizes.shares(load)["tower"] - wanted))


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
