"""Seeded datasets. The benchmark's tokenizer has a token for each byte, so a character is a token."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

Row = dict[str, Any]

DOCVQA_QUESTIONS = (4, 2, 6, 3, 5, 1, 7, 4, 3, 4)
"""A mean of 3.9 questions for each page."""


def picture(rng: np.random.Generator, width: int, height: int) -> Image.Image:
    """Smooth colour with grain, which compresses about as a photo does."""
    coarse = rng.integers(0, 255, (height // 32 + 2, width // 32 + 2, 3), dtype=np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray((smooth + rng.integers(-8, 8, smooth.shape, dtype=np.int16)).clip(0, 255).astype(np.uint8))


class Maker:
    def __init__(self, folder: Path, seed: int = 0) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.rng, self.files = folder, np.random.default_rng(seed), 0

    def text(self, least: int, most: int) -> str:
        return "".join(self.rng.choice(list("abcdefghijklmnopqrstuvwxyz"), self.rng.integers(least, most + 1)))

    def row(self, question: str, answer: str, **media: list[str]) -> Row:
        tags = "".join(f"<{kind[:-1]}>" for kind in media)
        turns = [{"role": "user", "content": tags + question}, {"role": "assistant", "content": answer}]
        return {"messages": turns, **media}

    def _path(self, suffix: str) -> str:
        self.files += 1
        return str(self.folder / f"{self.files}{suffix}")

    def image(self, width: int, height: int) -> str:
        picture(self.rng, width, height).save(path := self._path(".jpg"), quality=90)
        return path

    def page(self) -> str:
        """A letter page at 200 dpi, which the default cap brings down to 1,240 tokens."""
        return self.image(1700, 2200)

    def clip(self) -> str:
        """Eight seconds of a pan at 640 x 360, of which 16 frames are sampled."""
        scene = np.asarray(picture(self.rng, 640 + 192, 360))
        with av.open(path := self._path(".mp4"), "w") as container:
            stream = container.add_stream("libx264", rate=24)
            stream.width, stream.height, stream.pix_fmt = 640, 360, "yuv420p"
            for shift in range(192):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, shift : shift + 640].copy(), "rgb24")))
            container.mux(stream.encode())
        return path

    def mix(self, scale: int) -> list[Row]:
        """55% photos near 640 x 480, 25% pages at the pixel cap and 20% text."""

        def rows() -> Iterator[Row]:
            for _ in range(11 * scale):
                photo = self.image(int(self.rng.integers(580, 700)), int(self.rng.integers(420, 540)))
                yield self.row(self.text(10, 40), self.text(5, 100), images=[photo])
            for _ in range(5 * scale):
                yield self.row(self.text(10, 40), self.text(5, 100), images=[self.page()])
            for _ in range(4 * scale):
                yield self.row(self.text(20, 120), self.text(40, 300))

        return self._shuffled(list(rows()))

    def clips(self, count: int, questions: int) -> list[Row]:
        return self._asked("videos", [(self.clip(), questions) for _ in range(count)])

    def pages(self, count: int, questions: Sequence[int] = DOCVQA_QUESTIONS) -> list[Row]:
        """The pages take their counts of `questions` in turn."""
        return self._asked("images", [(self.page(), each) for each in islice(cycle(questions), count)])

    def trajectory(self, steps: int) -> list[Row]:
        """A row for each step, with every phone screenshot so far. One takes 253 tokens."""
        turns, screens, rows = [], [], []
        for step in range(steps):
            screens.append(self.image(352, 736))
            task = "" if step else self.text(40, 80)
            turns += self.row(task, self.text(10, 30), images=screens)["messages"]
            rows.append({"messages": list(turns), "images": list(screens)})
        return self._shuffled(rows)

    def _asked(self, kind: str, files: list[tuple[str, int]]) -> list[Row]:
        rows = [self.row(self.text(8, 20), self.text(2, 12), **{kind: [f]}) for f, count in files for _ in range(count)]
        return self._shuffled(rows)

    def _shuffled(self, rows: list[Row]) -> list[Row]:
        return [rows[index] for index in self.rng.permutation(len(rows))]


def write(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
