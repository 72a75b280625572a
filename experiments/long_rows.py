"""Does one clip of 256,000 tokens fit 80 GB, and one of 64,000 fit 24 GB with QLoRA? Emulated, with no GPU.

A video recipe takes one step on hollow tensors, as in `recipe_memory`.
"""

from __future__ import annotations

import logging
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmarks.workloads import Maker, Row
from experiments.recipe_memory import GB, emulate, estimate_of
from swift_ext.check.estimate import RESERVED_BYTES

PAIR_TOKENS, TIMESTAMP_TOKENS = 768, 16
"""Of two frames of 1,024 x 768, and at least around them."""
LIMITS = {"VIDEO_MAX_TOKEN_NUM": str(PAIR_TOKENS), "FPS_MAX_FRAMES": "768", "VIDEO_TOTAL_PIXELS": str(10**9)}
QLORA = ("--quant_method", "bnb", "--quant_bits", "4")
CASES = (
    ("qwen3_vl_video", 256_000, 80, ()),
    ("qwen3_vl_video", 128_000, 80, ()),
    ("qwen3_vl_video", 64_000, 24, QLORA),
    ("qwen3_5_video", 160_000, 80, ()),
)


def fits(recipe: str, tokens: int, card_gb: int, flags: Sequence[str], folder: Path) -> bool:
    def clips(maker: Maker) -> list[Row]:
        """As many as one step of the recipe holds."""
        count = 2 * math.ceil(tokens / (PAIR_TOKENS + TIMESTAMP_TOKENS))
        frames = ([maker.image(1024, 768)] * count for _ in range(4))
        return [maker.row(maker.text(30, 30), maker.text(200, 200), videos=[each]) for each in frames]

    with mock.patch.dict("os.environ", LIMITS):
        # A pack has room for one clip.
        estimate = estimate_of(recipe, clips, folder, "--max_length", str(tokens * 1024 // 1000), *flags)
    estimate = replace(estimate, card=card_gb * GB)
    least, auto = emulate(estimate, card_gb)
    relief = estimate.relief.describe_relief(estimate.host_bytes / GB)
    print(f"{recipe}, {estimate.largest.tokens:,} tokens on {card_gb} GB {' '.join(flags)}: {relief}")
    print(f"    least: {least}\n    auto:  {auto}; {estimate.auto_choice}", flush=True)
    is_predicted = least.is_predicted and auto.is_predicted
    return is_predicted and estimate.card_bytes <= estimate.card and auto.emulated <= estimate.card - RESERVED_BYTES


def main(argv: Sequence[str]) -> int:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="swift-ext-hollow-") as scratch:
        results = [fits(*case, Path(scratch, str(case[1]))) for case in CASES]
    logging.disable(logging.NOTSET)
    return int(not all(results))
