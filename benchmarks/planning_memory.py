"""Measures what planning with shared prefixes adds to a process's peak memory: python -m benchmarks.planning_memory

Each row has about 1,000 tokens of text after its image, and `--rows-per-image` rows are about one image. Every count of
rows is planned in a fresh child process, by training's own function. Needs Linux.

`--quick` takes a question's bytes for its tokens, in place of the template and the tokenizer. Those take most of the
time, and keep nothing for a row.
"""

from __future__ import annotations

import argparse
import ctypes
import io
import json
import multiprocessing
import random
import re
import string
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from PIL import Image

from swift_ext import media
from swift_ext.bridge.checking import load_training_data, read_training_job
from swift_ext.bridge.datasets import planned
from swift_ext.bridge.templates.encoded import Encoded, as_encoded
from swift_ext.data.records import Record
from swift_ext.families.spec import Preparer
from swift_ext.geometry.plan import RowPlan, Span
from swift_ext.runner.media import MediaLoader
from swift_ext.runner.schedule import Options

MINIATURE = Path(__file__).parent.parent / "tests" / "reference" / "keye-vl-preview" / "checkpoint"
WARM_UP_ROWS = 200


def write_dataset(folder: Path, rows: int, rows_per_image: int) -> Path:
    """The miniature's tokenizer takes a token for each letter."""
    data, rng, path = io.BytesIO(), random.Random(0), folder / "rows.jsonl"
    Image.linear_gradient("L").resize((56, 56)).save(data, "JPEG")
    picture = data.getvalue()
    with path.open("w") as file:
        for number in range(rows):
            image = folder / f"{number // rows_per_image}.jpg"
            if number % rows_per_image == 0:
                # A comment segment makes each file's content its own.
                image.write_bytes(picture[:2] + b"\xff\xfe\x00\x0a%08d" % number + picture[2:])
            question = "<image>" + "".join(rng.choices(string.ascii_lowercase, k=970))
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": "Yes."}]
            file.write(json.dumps({"messages": messages, "images": [str(image)]}) + "\n")
    return path


def quick_plan(preparer: Preparer, row: Record, **_: bool) -> Encoded:
    image = preparer.plan_image(media.resolve(row["images"][0]))
    tokens, offsets = preparer.tokens(image)
    ids = [*tokens, *row["messages"][0]["content"].encode().ljust(1000 - len(tokens))]
    return {**as_encoded(RowPlan(ids, spans=(Span(0, len(tokens), offsets, image),))), "lengths": [len(ids)]}


def memory(name: str) -> int:
    """A figure of /proc/self/status, in bytes."""
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(count: int, rows_per_image: int, quick: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        dataset = write_dataset(Path(folder), count, rows_per_image)
        job = read_training_job(
            ["--model", str(MINIATURE), "--dataset", str(dataset), "--packing", "true", "--max_length", "4096"]
        )
        data = load_training_data(job)
        job, rows = replace(job, output_dir=folder), data.splits["training"]
        if quick:
            data.template.plan = partial(quick_plan, data.template.preparer)
        options = Options(packing=True, capacity=4096, share=8)
        planned.prepare(
            data.template,
            rows.select(range(WARM_UP_ROWS)),
            job,
            options,
            "training",
            MediaLoader(data.template.preparer),
        )
        # The dataset is a mapped file, whose pages are not planning's. Touch them all before the peak is reset.
        for _ in rows.iter(1000):
            pass
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = memory("VmRSS")
        packs = planned.prepare(data.template, rows, job, options, "training", MediaLoader(data.template.preparer))
        added = memory("VmHWM") - before
        tokens = sum(sum(entry.lengths) for entry in packs.entries) / count
        print(f"{count:,} rows of {tokens:,.0f} tokens: {added / 1e6:.1f} MB more, {added / count:,.0f} bytes a row")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--rows-per-image", type=int, default=1)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    for count in options.rows:
        arguments = count, options.rows_per_image, options.quick
        child = multiprocessing.get_context("fork").Process(target=measure, args=arguments)
        child.start()
        child.join()


if __name__ == "__main__":
    main()
