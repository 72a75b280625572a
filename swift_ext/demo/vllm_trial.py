"""`python -m swift_ext.demo.vllm_trial FAMILY`: asks a miniature one question, on vLLM and on transformers."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from swift_ext import register
from swift_ext.bridge.serving.checkpoints import Checkpoint, CheckpointSettings, SharedModel
from swift_ext.demo import miniature
from swift_ext.errors import SetupError

TOLERANCE = 2e-3
"""Float32 kernels differ by less, and a wrong position or feature by more."""
ENGINE = {"kv_cache_memory_bytes": 2**26, "kernel_config": {"enable_jit_warmup": False}}
ON_VLLM = [
    *("--infer_backend", "vllm", "--vllm_enforce_eager", "true", "--vllm_max_model_len", "2048"),
    *("--vllm_max_num_seqs", "4", "--vllm_gpu_memory_utilization", "0.1", "--vllm_engine_kwargs", json.dumps(ENGINE)),
]


def outcome(family: str, model: Path, image: Path, flags: list[str]) -> np.ndarray:
    """The log-probabilities of a short greedy reply, or an embedding."""
    words = ["--model_type", family, "--torch_dtype", "float32", *flags]
    shared = SharedModel([CheckpointSettings(Checkpoint(family, str(model)), words)])
    request = shared.request(most_tokens=4)
    if request:
        request.logprobs = True
    row = {"messages": [{"role": "user", "content": "Look at <image> and say what it is."}], "images": [str(image)]}
    (response,) = shared.engine.infer([row], request)
    if shared.embeds:
        return np.array(response.data[0].embedding)
    return np.array([token["logprob"] for token in response.choices[0].logprobs["content"]])


def main(family: str) -> None:
    register()
    with tempfile.TemporaryDirectory(prefix="swift-ext-trial-") as folder:
        # Weights this large make a wrong position or feature show.
        model, image = miniature.build(family, Path(folder, "model"), init_std=0.1), Path(folder, "noise.png")
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (100, 150, 3), dtype=np.uint8)).save(image)
        trained, served = (outcome(family, model, image, flags) for flags in ([], ON_VLLM))
    if trained.shape != served.shape or not np.abs(trained - served).max() <= TOLERANCE:
        raise SetupError(f"for one prompt it gives {served[:4].round(3)}, where training has {trained[:4].round(3)}.")


if __name__ == "__main__":
    main(sys.argv[1])
