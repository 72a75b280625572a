"""`swift-ext label` against ms-swift's built-in `infer` at its best batch size: four questions a page, five choices."""

from __future__ import annotations

import json
import resource
from functools import partial
from pathlib import Path

from swift.pipelines import infer_main
from swift.template.templates.qwen import Qwen2VLTemplate

from benchmarks.qwen import LIMIT, OURS, QwenRace
from benchmarks.score import BATCH_SIZES, quietly
from benchmarks.training import DTYPE, summary
from benchmarks.workloads import Maker
from swift_ext.cli import label as command
from swift_ext.demo import miniature
from swift_ext.swapping import swapped
from tests import jobs
from tests.support import environment

QUESTIONS = 4
CHOICES = list("abcde")
"""Each is one token, so the built-in writes two: the choice and the end of the turn."""


def labelling(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """Both commands run whole in this process, loading included. The built-in gives no confidence."""
    maker = Maker(folder / "pages")
    questions, pages = [maker.text(8, 20) for _ in range(QUESTIONS)], [maker.page() for _ in range(4 * scale)]
    rows = [maker.row(question, "a", images=[page]) for page in pages for question in questions]
    race = QwenRace(folder, rows)
    flags = {"model": race.model, "torch_dtype": str(DTYPE).removeprefix("torch.")}

    def infer(size: int) -> None:
        asking = {"val_dataset": race.dataset, "max_batch_size": size, "max_new_tokens": 2, "temperature": 0}
        infer_main(jobs.flags({**flags, **asking, "model_type": "qwen3_vl", "result_path": folder / "infer.jsonl"}))

    def label() -> None:
        asking = {"question": questions, "choices": CHOICES, "model_type": OURS, "output": folder / "labels.csv"}
        command.main([str(maker.folder), "--fresh", "--overwrite", *jobs.flags({**flags, **asking})])

    # The built-in's template holds the real vocabulary's id as a constant.
    pad = json.loads((race.model / "config.json").read_text())["image_token_id"]
    with environment({"XDG_CACHE_HOME": folder / "cache", **LIMIT}), swapped(Qwen2VLTemplate, "image_token_id", pad):
        quietly(label)
        by_size = {size: quietly(partial(infer, size)) for size in BATCH_SIZES}
        best = min(by_size, key=by_size.__getitem__)
        ratios = [quietly(partial(infer, best)) / quietly(label) for _ in range(repeats)]
    return {
        "rows": len(rows),
        "seconds of the built-in, by batch size": by_size,
        "label against the built-in at its best": summary(ratios),
    }


def pile_memory(folder: Path, scale: int, repeats: int) -> dict[str, object]:
    """The process's memory after a pile and after one of ten times the files, on a miniature. A first one warms up."""
    model, resident = miniature.build("keye_vl", folder / "model"), []
    counts = [100 * scale, 200 * scale, 2000 * scale]
    for count in counts:
        maker = Maker(folder / str(count), seed=count)
        for _ in range(count):
            maker.image(56, 56)
        asking = {"model": model, "question": "Which?", "choices": CHOICES[:2], "output": folder / f"{count}.csv"}
        with environment({"XDG_CACHE_HOME": folder / "cache", "MIN_PIXELS": 3136}):
            seconds = quietly(partial(command.main, [str(maker.folder), *jobs.flags(asking)]))
        resident.append({"seconds": seconds, "peak MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024})
    return {f"{count} files": figures for count, figures in zip(counts[1:], resident[1:], strict=True)}
