"""Times `swift-ext check` on single-image rows: python benchmarks/check.py [--rows 100000] [--model FOLDER]

Every row has a JPEG of its own. The time is the whole command's, imports included, with an empty dataset cache.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

MINIATURE = Path(__file__).parent.parent / "tests" / "reference" / "keye-vl-preview" / "checkpoint"


def write_dataset(folder: Path, rows: int) -> Path:
    pictures = []
    for size in ((640, 480), (480, 640), (800, 600), (1024, 768)):
        data = io.BytesIO()
        Image.linear_gradient("L").resize(size).save(data, "JPEG", quality=20, optimize=True)
        pictures.append(data.getvalue())
    path = folder / "rows.jsonl"
    with path.open("w") as file:
        for number in range(rows):
            image, picture = folder / str(number // 1000) / f"{number}.jpg", pictures[number % len(pictures)]
            image.parent.mkdir(exist_ok=True)
            # A comment segment makes each file's content its own.
            image.write_bytes(picture[:2] + b"\xff\xfe\x00\x0a%08d" % number + picture[2:])
            messages = [
                {"role": "user", "content": f"<image>What does picture {number} show?"},
                {"role": "assistant", "content": "A gradient that runs from black at the top to white at the bottom."},
            ]
            file.write(json.dumps({"messages": messages, "images": [str(image)]}) + "\n")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--model", default=str(MINIATURE))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        dataset = write_dataset(Path(folder), options.rows)
        flags = ["--model", options.model, "--dataset", str(dataset), "--max_length", "4096", "--max_pixels", "1003520"]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "swift_ext", "check", *flags],
            env={**os.environ, "MODELSCOPE_CACHE": folder},
            check=True,
        )
        seconds = time.perf_counter() - start
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(
            f"{options.rows:,} rows on {os.cpu_count()} cores: {seconds:.0f} s, "
            f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU, {usage.ru_maxrss / 1024:,.0f} MiB in the largest process",
            flush=True,
        )


if __name__ == "__main__":
    main()
