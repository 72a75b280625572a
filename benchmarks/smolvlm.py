"""Real SmolVLM for three epochs of four questions an image: `swift sft` with our recipe's switches against TRL.

Run as a program, it is TRL's side: `python -m benchmarks.smolvlm ROWS BATCH_SIZE RESULT`.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from benchmarks import models, workloads
from benchmarks.training import DEVICE, DTYPE, JOB, SHARED_ROWS, summary, timed
from swift_ext.modeling.speedups.allocator import keep_freed_memory
from tests import jobs

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EPOCHS, QUESTIONS = 3, 4


def weights() -> str:
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def against_trl(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """Both see each image as one tile. TRL does not checkpoint, and takes the faster of two batch sizes."""
    maker, result = workloads.Maker(folder), folder / "result.json"
    photos = [maker.image(640, 480) for _ in range(4 * scale)]
    rows = [maker.row(maker.text(20, 40), maker.text(4, 16), images=[each]) for each in photos * QUESTIONS]
    dataset = workloads.write(folder / "rows.jsonl", rows)

    def ours() -> float:
        shutil.rmtree(folder / "features", ignore_errors=True)
        options = {**JOB, "callbacks": "run_timer", "num_train_epochs": EPOCHS, "packing": True}
        options.update(model=weights(), dataset=dataset, output_dir=folder / "out", max_length=2048)
        env = {"MAX_NUM": 1, "SWIFT_EXT_SHARE_PREFIX": SHARED_ROWS, "SWIFT_EXT_FEATURE_CACHE": folder / "features"}
        jobs.job("sft", folder=folder, env={**env, "BENCH_RESULT": result}, deadline=3600, **options)
        return json.loads(result.read_text())

    def trl(size: int) -> float:
        subprocess.run([sys.executable, "-m", __name__, dataset, str(size), result], check=True, capture_output=True)
        return json.loads(result.read_text())

    first = {size: trl(size) for size in (1, QUESTIONS)}
    best = min(first, key=first.__getitem__)
    rounds = [(trl(best) if number else first[best], ours()) for number in range(repeats)]
    return {
        "TRL's seconds by batch size": {str(size): seconds for size, seconds in first.items()},
        "our seconds": summary([seconds for _, seconds in rounds]),
        "ours against TRL": summary([theirs / seconds for theirs, seconds in rounds]),
    }


def train_with_trl(rows: Path, size: int) -> float:
    """The seconds of `train()`."""
    from datasets import Dataset, Image, List
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    keep_freed_memory()
    if DEVICE == "cpu":
        torch.set_num_threads(1)
    records = []
    for row in map(json.loads, rows.read_text().splitlines()):
        question, answer = row["messages"]
        question["content"] = question["content"].removeprefix("<image>")
        records.append({"prompt": [question], "completion": [answer], "images": row["images"]})
    config = SFTConfig(
        output_dir=str(rows.parent / "trl"),
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=len(records) // size,
        gradient_checkpointing=False,
        bf16=DTYPE.itemsize == 2,
        dataloader_num_workers=JOB["dataloader_num_workers"],
        max_length=None,
        save_strategy="no",
        report_to="none",
    )
    trainer = SFTTrainer(
        AutoModelForImageTextToText.from_pretrained(weights(), dtype=DTYPE),
        config,
        train_dataset=Dataset.from_list(records).cast_column("images", List(Image())),
        processing_class=AutoProcessor.from_pretrained(weights(), do_image_splitting=False),
        peft_config=LoraConfig(r=models.LORA_RANK, target_modules=r".*text_model.*_proj"),
    )
    return timed(trainer.train)


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(train_with_trl(Path(sys.argv[1]), int(sys.argv[2]))))
