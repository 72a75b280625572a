"""Time to the first token at turn 8 of a conversation about one video, with reuse and without.

Usage: python -m benchmarks.chat CHECKPOINT [--repeats N]
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import av
import numpy as np
import torch
from swift.infer_engine import RequestConfig, TransformersEngine
from swift.model import get_model_processor
from swift.template import get_template

import swift_ext

WIDTH, HEIGHT = 640, 360
SECONDS, RATE = 8, 10
"""At the default of 2 frames a second, 16 are sampled."""
REPLY_TOKENS = 24
QUESTIONS = (
    "<video>What happens in this clip?",
    "Which way does it move?",
    "What colours do you see?",
    "Does the speed change?",
    "What is in the background?",
    "How does it begin?",
    "How does it end?",
    "Sum it up in one line.",
)


def measure(checkpoint: Path, workdir: Path, repeats: int) -> dict[str, Any]:
    """Each time covers the whole request: reading the row, any decoding and tower, the prompt, and one token."""
    swift_ext.register()
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda:0", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    model, processor = get_model_processor(str(checkpoint), torch_dtype=dtype, device_map=device)
    engines = {}
    for name, switch in (("reuse", "1"), ("fresh", "0")):
        with mock.patch.dict(os.environ, SWIFT_EXT_CHAT_REUSE=switch):
            engines[name] = TransformersEngine(model, template=get_template(processor))
    video = _write_video(workdir / "chat.mp4")
    fed: list[int] = []
    model.register_forward_pre_hook(lambda _, __, given: fed.append(given["input_ids"].shape[1]), with_kwargs=True)

    def ask(name: str, messages: list[dict[str, str]], tokens: int) -> Any:
        config = RequestConfig(max_tokens=tokens, temperature=0, return_details=True)
        return engines[name].infer([{"messages": messages, "videos": [video]}], config)[0].choices[0]

    messages: list[dict[str, str]] = []
    for question in QUESTIONS[:-1]:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": ask("reuse", messages, REPLY_TOKENS).message.content})
    eighth = [*messages, {"role": "user", "content": QUESTIONS[-1]}]

    seconds: dict[str, list[float]] = {name: [] for name in engines}
    computed, first_tokens = {}, set()
    # The first round warms up both paths, and is not counted.
    for number in range(repeats + 1):
        if number:
            # Back to the end of turn 7, or turn 8 would find itself.
            engines["reuse"].prefix_cache.clear()
            ask("reuse", messages[:-1], REPLY_TOKENS)
        for name in sorted(engines, reverse=number % 2 == 1):
            fed.clear()
            began = time.perf_counter()
            # Reading the token back waits for the device.
            first_tokens.add(tuple(ask(name, eighth, 1).token_ids))
            seconds[name].append(time.perf_counter() - began)
            computed[name] = fed[0]

    figures = {name: {**_summary(seconds[name][1:]), "computed_tokens": computed[name]} for name in engines}
    (span,) = engines["fresh"].template.plan({"messages": eighth, "videos": [video]})["spans"]
    return {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "repeats": repeats,
        "frames": len(span.media.frames),
        "video_tokens": span.length,
        **figures,
        "speedup": figures["fresh"]["median_seconds"] / figures["reuse"]["median_seconds"],
        "same_first_token": len(first_tokens) == 1,
    }


def _summary(seconds: list[float]) -> dict[str, float]:
    return {"median_seconds": statistics.median(seconds), "min_seconds": min(seconds), "max_seconds": max(seconds)}


def _write_video(path: Path) -> str:
    """Coloured blocks that slide sideways."""
    path.parent.mkdir(parents=True, exist_ok=True)
    blocks = np.random.default_rng(0).integers(0, 256, (HEIGHT // 20, WIDTH // 20, 3), dtype=np.uint8)
    picture = blocks.repeat(20, 0).repeat(20, 1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=RATE)
        stream.width, stream.height, stream.pix_fmt = WIDTH, HEIGHT, "yuv420p"
        for number in range(SECONDS * RATE):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, 3 * number, 1), format="rgb24")))
        container.mux(stream.encode())
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1.")
    with tempfile.TemporaryDirectory() as workdir:
        print(json.dumps(measure(arguments.checkpoint, Path(workdir), arguments.repeats), indent=2))


if __name__ == "__main__":
    main()
