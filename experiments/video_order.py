"""Does SmolVLM2 learn from video through `auto_ext`? It is asked which of two colours a shape has at the end.

Each clip is also played backwards, so its frames say nothing of the answer, and their order everything.
"""

from __future__ import annotations

import argparse
import json
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTION = "Is the shape red or blue at the end? Answer with one word."
ANSWERS = ("Red.", "Blue.")
SIDE, FPS, SECONDS = 128, 8, 3
TRAINING_SCENES, UNSEEN_SCENES = 16, 12
WANTED = 0.85
SMALL_FRAMES = {"size": {"longest_edge": SIDE}, "max_image_size": {"longest_edge": SIDE}}
OPTIONS = {**SMALL_FRAMES, "video_processor": SMALL_FRAMES, "image_seq_len": (SIDE // 64) ** 2}
"""Frames of 128 pixels, in place of 512, take a sixteenth of the tower's work. The processor takes one a second."""
TRAINING = {
    "torch_dtype": "float32",
    "lora_rank": 8,
    "learning_rate": 4e-4,
    "lr_scheduler_type": "constant",
    "num_train_epochs": 2,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 1,
    "gradient_checkpointing": "false",
    "packing": "false",
    "dataloader_num_workers": 0,
    # A step then has a clip and its reverse, which differ in nothing but the order.
    "dataset_shuffle": "false",
    "train_dataloader_shuffle": "false",
    "add_version": "false",
    "report_to": "none",
}


def draw_scene(rng: random.Random) -> list[Image.Image]:
    """A shape of any kind, size and place, which turns from some blue to some red."""
    radius = rng.randint(40, 60)
    centre = rng.randint(radius, SIDE - radius), rng.randint(radius, SIDE - radius)
    sides, turn, ground = rng.choice((4, 5, 6, 32)), rng.randrange(360), (rng.randint(0, 255),) * 3
    blue = rng.randint(0, 50), rng.randint(0, 90), rng.randint(190, 255)
    red = rng.randint(190, 255), rng.randint(0, 60), rng.randint(0, 50)
    frames = []
    for colour in np.linspace(blue, red, FPS * SECONDS, dtype=int).tolist():
        frames.append(Image.new("RGB", (SIDE, SIDE), ground))
        ImageDraw.Draw(frames[-1]).regular_polygon((*centre, radius), sides, turn, fill=tuple(colour))
    return frames


def write_clip(path: Path, frames: list[Image.Image]) -> None:
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=FPS)
        stream.width, stream.height, stream.pix_fmt = SIDE, SIDE, "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def write_dataset(path: Path, scenes: int, rng: random.Random) -> list[dict]:
    rows = []
    for _ in range(scenes):
        frames = draw_scene(rng)
        for answer, played in zip(ANSWERS, (frames, frames[::-1]), strict=True):
            write_clip(clip := path.with_name(f"{path.stem}-{len(rows)}.mp4"), played)
            turns = [{"role": "user", "content": f"<video>{QUESTION}"}, {"role": "assistant", "content": answer}]
            rows.append({"messages": turns, "videos": [str(clip)]})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def swift_ext(*words: object, **options: object) -> None:
    flags = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
    subprocess.run([sys.executable, "-m", "swift_ext", *map(str, words), *flags], check=True)


def plain_replies(merged: Path, rows: list[dict]) -> list[str]:
    """The export's greedy replies in transformers alone, whose own reader decodes and samples the clips."""
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from transformers.video_utils import load_video

    model, processor = AutoModelForImageTextToText.from_pretrained(merged), AutoProcessor.from_pretrained(merged)
    question = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}]
    text, replies = processor.apply_chat_template(question, add_generation_prompt=True), []
    for row in rows:
        sample = processor.video_processor.sample_frames
        frames, metadata = load_video(row["videos"][0], backend="pyav", sample_indices_fn=sample)
        inputs = processor(text=[text], videos=[[frames]], video_metadata=[metadata], return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        replies.append(processor.decode(ids, skip_special_tokens=True).strip())
    return replies


def cpu_minutes() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages) / 60


def report(scores: dict, rows: list[dict], plain: list[str], minutes: float) -> int:
    """Print the figures, and return 1 if one misses its target."""
    runs = {run["role"]: [reply["response"] for reply in run["replies"]] for run in scores["runs"]}
    tuned, untuned = runs.pop("scored"), *runs.values()
    answers = [row["messages"][1]["content"] for row in rows]
    before, after = (np.mean([*map(begins_with, replies, answers)]) for replies in (untuned, tuned))
    same = sum(ours.strip() == theirs for ours, theirs in zip(tuned, plain, strict=True))
    print(
        f"Right on {len(rows)} unseen clips: {before:.0%} untuned and {after:.0%} tuned, where {WANTED:.0%} is wanted."
    )
    print(f"The merged export gives the same reply in plain transformers for {same} of them.")
    print(f"All took {minutes:.1f} minutes of CPU time.")
    return int(after <= WANTED or same < len(rows))


def begins_with(reply: str, answer: str) -> bool:
    """The untuned model has a style of its own, which is not held against it."""
    return reply.strip().lower().startswith(answer.lower().rstrip("."))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m experiments video_order", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output/experiments/video_order"))
    folder, began = parser.parse_args(argv).output.resolve() / "run", cpu_minutes()
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "clips").mkdir(parents=True)
    training, unseen, rng = folder / "clips/training.jsonl", folder / "clips/unseen.jsonl", random.Random(0)
    write_dataset(training, TRAINING_SCENES, rng)
    rows = write_dataset(unseen, UNSEEN_SCENES, rng)

    config = {"ENV": {"PROCESSOR_OPTIONS": json.dumps(OPTIONS), "SWIFT_EXT_FEATURE_CACHE": str(folder / "features")}}
    config.update(model=MODEL, use_hf=True, check_model=False)
    (folder / "config.json").write_text(json.dumps(config))
    swift_ext("sft", folder / "config.json", dataset=training, output_dir=folder / "trained", **TRAINING)
    adapter, scores = folder / "trained/last-checkpoint", folder / "scores.json"
    swift_ext("score", adapters=adapter, against="base", dataset=unseen, metric="exact", max_new_tokens=6, json=scores)
    swift_ext("export", adapters=adapter, merge_lora="true", output_dir=folder / "merged")
    return report(json.loads(scores.read_text()), rows, plain_replies(folder / "merged", rows), cpu_minutes() - began)
