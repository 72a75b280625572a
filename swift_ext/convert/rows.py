"""Words the questions and replies for labelled images."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from swift_ext import media
from swift_ext.convert.labels import Labelled, Remarks, Shape
from swift_ext.data import file_tree
from swift_ext.data.records import Record
from swift_ext.errors import SetupError

PROMPTS = {"category": "Find every <ref-object>.", "image": "Find every object."}
"""The question for boxes, by `--per`."""
CATEGORY = "<ref-object>"


class RowWriter:
    """Makes rows under the user's flags. All images are known first, so that every row has the same form."""

    def __init__(
        self, images: Sequence[Labelled], per: str | None, prompt: str | None, empty: str | None, remarks: Remarks
    ) -> None:
        self._per, self._prompt, self._empty, self._remarks = per or "category", prompt, empty, remarks
        self._categories = sorted({shape.category for image in images for shape in image.shapes})
        self._fields = sorted({name for image in images for name in image.answers})
        self._lists = {name for image in images for name, each in image.answers.items() if isinstance(each, list)}
        if self._categories and prompt and (CATEGORY in prompt) != (self._per == "category"):
            raise SetupError(f"--prompt must hold {CATEGORY} with --per category, and must not with --per image.")
        if self._fields and not self._categories and (per == "category" or empty or CATEGORY in (prompt or "")):
            raise SetupError(f"The labels have no boxes. Remove --per category, --empty and {CATEGORY}.")

    def rows(self, image: Labelled, folder: Path) -> Iterator[Record]:
        """The image's rows, for a file in `folder`."""
        if image.answers:
            yield from self._answered(image, folder)
        if image.shapes or image.incomplete:
            yield from self._grounded(image, folder)
        elif self._categories and self._empty:
            for category in self._categories if self._per == "category" else [""]:
                yield _row(image, folder, self._box_prompt().replace(CATEGORY, category), self._empty)
        elif self._categories:
            self._remarks.add("images without a usable box (give their reply with --empty), left out", image.file)
        elif not image.answers:
            self._remarks.add("images with no label, left out", image.file)

    def _answered(self, image: Labelled, folder: Path) -> Iterator[Record]:
        answers: Record = dict.fromkeys(self._fields)
        for name, answer in image.answers.items():
            answers[name] = [answer] if name in self._lists and isinstance(answer, str) else answer
        if len(answers) > 1:
            question = f"Answer as JSON with the keys {', '.join(self._fields)}."
            reply = json.dumps(answers, ensure_ascii=False)
        else:
            question, answer = "Label this.", answers[self._fields[0]]
            reply = answer if isinstance(answer, str) else "\n".join(answer)
        # Where there are boxes too, --prompt asks for those.
        prompt = None if self._categories else self._prompt
        row = _row(image, folder, prompt or image.question or question, reply)
        pages = _page_count(image)
        if pages == 1:
            yield row
            return
        self._remarks.add("documents of several pages, which get a row for each", image.file)
        for page in range(1, pages + 1):
            yield {**row, "images": [{"path": row["images"][0], "page": page}]}

    def _box_prompt(self) -> str:
        return self._prompt or PROMPTS[self._per]

    def _grounded(self, image: Labelled, folder: Path) -> Iterator[Record]:
        prompt = self._box_prompt()
        remark = "rows that would not list all their objects, left out"
        if self._per == "image" and image.incomplete:
            self._remarks.add(remark, image.file)
        elif self._per == "image":
            reply = "\n".join([f"{CATEGORY}<bbox>"] * len(image.shapes))
            names = [shape.category for shape in image.shapes]
            yield {**_row(image, folder, prompt, reply), "objects": _objects(image, names, image.shapes)}
        else:
            by_category: dict[str, list[Shape]] = {}
            for shape in image.shapes:
                by_category.setdefault(shape.category, []).append(shape)
            for category, shapes in by_category.items():
                if image.lists_all(category):
                    objects = _objects(image, [category] * prompt.count(CATEGORY), shapes)
                    yield {**_row(image, folder, prompt, "<bbox>" * len(shapes)), "objects": objects}
                else:
                    self._remarks.add(remark, f"{image.file}: {category}")


def _page_count(image: Labelled) -> int:
    if isinstance(image.file, str) or file_tree.kind_of(image.file) == "video":
        return 1
    return media.page_count(media.resolve(image.file.absolute()))


def _row(image: Labelled, folder: Path, question: str, reply: str) -> Record:
    kind = "video" if file_tree.kind_of(image.file) == "video" else "image"
    if f"<{kind}>" not in question:
        question = f"<{kind}>{question}"
    path = image.file
    if isinstance(path, Path):
        # A link to a file keeps its name, since that may be all that says what it is.
        path = os.path.relpath(path.parent.resolve() / path.name, folder.resolve())
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return {"messages": messages, f"{kind}s": [path]}


def _objects(image: Labelled, names: list[str], shapes: list[Shape]) -> Record:
    boxes = [[int(value) if value == int(value) else value for value in shape.corners] for shape in shapes]
    objects: Record = {"ref": names, "bbox": boxes}
    if image.in_fractions:
        objects["bbox_type"] = "norm1"
    return objects
