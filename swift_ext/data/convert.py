"""`swift-ext convert coco`: writes grounding rows from a COCO annotation file."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from swift_ext.data.records import Record, describe
from swift_ext.errors import SetupError
from swift_ext.outputs import OutputFile, add_overwrite_flag

PROMPTS = {"category": "Find every <ref-object>.", "image": "Find every object."}
REQUIRED = {"images": ("id", "file_name"), "categories": ("id", "name"), "annotations": ("image_id", "category_id")}

Found = list[tuple[str, list[float]]]
"""One image's objects: each one's category, and its box as x1, y1, x2, y2."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "swift-ext convert", description="Write grounding rows from a COCO annotation file.", allow_abbrev=False
    )
    parser.add_argument("format", choices=["coco"])
    parser.add_argument("annotations", type=Path, metavar="FILE", help="such as instances_train2017.json")
    parser.add_argument("--images", type=Path, metavar="FOLDER", help="where the images are (default: near FILE)")
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="default: FILE with the ending .jsonl")
    parser.add_argument(
        "--per",
        choices=list(PROMPTS),
        default="category",
        help="a row for each category in an image (default), or one for the whole image",
    )
    parser.add_argument("--prompt", metavar="TEXT", help="the question; <ref-object> stands for the category")
    add_overwrite_flag(parser)
    return parser


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_args(argv)
    source, prompt = options.annotations, options.prompt or PROMPTS[options.per]
    if ("<ref-object>" in prompt) != (options.per == "category"):
        raise SetupError("--prompt must hold <ref-object> with --per category, and must not with --per image.")
    output = options.output or source.with_suffix(".jsonl")
    coco = _read(source)
    folder = options.images or _image_folder(source, coco["images"])
    inputs = [source, *(folder / image["file_name"] for image in coco["images"])]
    file = OutputFile.claim(output, inputs, overwrite=options.overwrite)
    remarks: Counter[str] = Counter()
    objects = _objects(source, coco, remarks)
    rows: list[Record] = []
    for image in coco["images"]:
        path = folder / image["file_name"]
        remarks["images without a usable box, left out"] += not objects[image["id"]]
        remarks[f"images not found in {folder} (name their folder with --images)"] += not path.is_file()
        relative = os.path.relpath(path.parent.resolve() / path.name, output.parent.resolve())
        rows += _rows(relative, objects[image["id"]], options.per, prompt)
    for remark, count in (+remarks).items():
        print(f"swift-ext: {remark}: {count:,}", file=sys.stderr)
    if not rows:
        raise SetupError(f"{source} has no usable box.")
    with file.open() as lines:
        lines.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    print(f"Wrote {len(rows):,} rows with {sum(map(len, objects.values())):,} boxes to {output}.")
    return 0


def _read(source: Path) -> Record:
    try:
        coco: Record = json.loads(source.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"{source} cannot be read as JSON: {error}") from error
    for section, keys in REQUIRED.items():
        items = coco.get(section) if isinstance(coco, dict) else None
        if not isinstance(items, list):
            raise SetupError(f'{source} is no COCO file of boxes: it has no list "{section}".')
        for number, item in enumerate(items, 1):
            if not isinstance(item, dict) or not all(isinstance(item.get(key), int | str) for key in keys):
                raise SetupError(
                    f"{source}: item {number} of {section} is {describe(item)}. It needs {' and '.join(keys)}."
                )
        if "id" in keys and (twice := [key for key, n in Counter(item["id"] for item in items).items() if n > 1]):
            raise SetupError(f"{source}: two {section} have the id {twice[0]!r}. Give each its own.")
    return coco


def _image_folder(source: Path, images: list[Record]) -> Path:
    """Beside the file, in `images`, or as COCO has it: `train2017` for `annotations/instances_train2017.json`."""
    here, split = source.absolute().parent, source.stem.rpartition("_")[2]
    folders = [base / name for base in (here, here.parent) for name in ("", "images", split, f"images/{split}")]
    return max(folders, key=lambda folder: sum((folder / image["file_name"]).is_file() for image in images[:20]))


def _objects(source: Path, coco: Record, remarks: Counter[str]) -> dict[object, Found]:
    names = {category["id"]: str(category["name"]) for category in coco["categories"]}
    images = {image["id"]: image for image in coco["images"]}
    objects: dict[object, Found] = {key: [] for key in images}
    for number, annotation in enumerate(coco["annotations"], 1):
        where = f"{source}: annotation {number}"
        for key, known in (("image_id", images), ("category_id", names)):
            if annotation[key] not in known:
                raise SetupError(f"{where} has the {key} {annotation[key]!r}, which the file does not list.")
        box = _corners(where, annotation.get("bbox"), images[annotation["image_id"]], remarks)
        if annotation.get("iscrowd"):
            remarks["crowd boxes, left out"] += 1
        elif box[0] >= box[2] or box[1] >= box[3]:
            remarks["boxes with no area in their image, left out"] += 1
        else:
            objects[annotation["image_id"]].append((names[annotation["category_id"]], box))
    return objects


def _corners(where: str, box: object, image: Record, remarks: Counter[str]) -> list[float]:
    values = box if isinstance(box, list) else []
    if len(values) != 4 or not all(isinstance(each, int | float) and math.isfinite(each) for each in values):
        raise SetupError(f"{where} has the bbox {box!r:.80}. Give [x, y, width, height].")
    x, y, width, height = values
    corners = [round(each, 6) for each in (x, y, x + width, y + height)]
    edges = [
        image[key] if isinstance(image.get(key), int | float) and image[key] else math.inf
        for key in ("width", "height")
    ]
    inside = [min(max(each, 0), edge) for each, edge in zip(corners, edges * 2, strict=True)]
    remarks["boxes cut to their image's edge"] += inside != corners
    return inside


def _rows(path: str, found: Found, per: str, prompt: str) -> Iterator[Record]:
    def row(reply: str, refs: list[str], boxes: list[list[float]]) -> Record:
        question = prompt if "<image>" in prompt else f"<image>{prompt}"
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        return {"messages": messages, "images": [path], "objects": {"ref": refs, "bbox": boxes}}

    if per == "category":
        for name in dict.fromkeys(name for name, _ in found):
            boxes = [box for each, box in found if each == name]
            yield row("<bbox>" * len(boxes), [name] * prompt.count("<ref-object>"), boxes)
    elif found:
        yield row(
            "\n".join(["<ref-object><bbox>"] * len(found)), [name for name, _ in found], [box for _, box in found]
        )
