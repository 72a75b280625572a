"""`swift-ext score` against `swift infer` at its best batch size, on four questions a page."""

from __future__ import annotations

import io
import json
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from swift.model import get_model_processor
from swift.pipelines import infer_main

from benchmarks import workloads
from benchmarks.training import DTYPE, Race, summary, timed
from swift_ext.cli import score as command
from tests import jobs
from tests.support import environment

QUESTIONS, NEW_TOKENS = 4, 12
BATCH_SIZES = (1, 4, 16)


def quietly(work: Callable[[], object]) -> float:
    """The seconds that a command takes, with its output hidden."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return timed(work)


def _write_adapter(model: Path, folder: Path) -> Path:
    torch.manual_seed(0)
    config = LoraConfig(target_modules=r"model\.layers\..*_proj", init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(get_model_processor(str(model), device_map="cpu")[0], config).save_pretrained(folder)
    return folder


def scoring(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """Both commands run whole in this process, loading included, on one adapter and the same shuffled rows."""
    maker = workloads.Maker(folder)
    race = Race(folder, maker._asked("images", [(maker.page(), QUESTIONS) for _ in range(6 * scale)]))
    flags = {
        "model": race.model,
        "adapters": _write_adapter(race.model, folder / "adapter"),
        "torch_dtype": str(DTYPE).removeprefix("torch."),
        "max_new_tokens": NEW_TOKENS,
        "temperature": 0,
    }
    theirs, ours = folder / "infer.jsonl", folder / "score.json"

    def infer(size: int) -> None:
        theirs.unlink(missing_ok=True)
        infer_main(jobs.flags({**flags, "val_dataset": race.dataset, "max_batch_size": size, "result_path": theirs}))

    def score() -> None:
        command.main(["--fresh", *jobs.flags({**flags, "dataset": race.dataset, "json": ours})])

    with environment({"XDG_CACHE_HOME": folder / "cache"}):
        quietly(score)
        by_size = {size: quietly(partial(infer, size)) for size in BATCH_SIZES}
        best = min(by_size, key=by_size.__getitem__)
        ratios = [quietly(partial(infer, best)) / quietly(score) for _ in range(repeats)]
        with environment({"SWIFT_EXT_CHAT_REUSE": 0}):
            without_reuse = quietly(partial(infer, best)) / quietly(score)
    wanted = [json.loads(line)["response"] for line in theirs.read_text().splitlines()]
    found = [row["response"] for row in json.loads(ours.read_text())["runs"][0]["replies"]]
    return {
        "rows": len(wanted),
        "seconds of swift infer, by batch size": by_size,
        "score against swift infer at its best": summary(ratios),
        "and with the plugin's prefix cache off in swift infer": without_reuse,
        "same answers": sum(a == b for a, b in zip(found, wanted, strict=True)),
    }
