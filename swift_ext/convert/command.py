"""The command line of `swift-ext convert`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from swift_ext.convert import coco, folders, label_studio, placing, yolo
from swift_ext.convert.labels import Labelled, Remarks
from swift_ext.convert.rows import PROMPTS, RowWriter
from swift_ext.data.records import Record
from swift_ext.data.writing import split_path, write_rows
from swift_ext.errors import SetupError
from swift_ext.outputs import OutputFile, add_overwrite_flag

FORMATS = {"coco": coco.read, "folders": folders.read, "label-studio": label_studio.read, "yolo": yolo.read}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "swift-ext convert", description="Write rows from the files of a labelling tool.", allow_abbrev=False
    )
    parser.add_argument("format", choices=list(FORMATS))
    parser.add_argument(
        "source", type=Path, metavar="SOURCE", help="the JSON file of coco or label-studio, or the folder of the others"
    )
    parser.add_argument("--images", type=Path, metavar="FOLDER", help="where the images are (default: near SOURCE)")
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        metavar="FILE",
        help="default: SOURCE with the ending .jsonl; several splits are written as FILE.train.jsonl and so on",
    )
    parser.add_argument(
        "--per",
        choices=list(PROMPTS),
        help="for boxes: a row for each category in an image (default), or one for the whole image",
    )
    parser.add_argument("--prompt", metavar="TEXT", help="the question; <ref-object> stands for the category")
    parser.add_argument("--empty", metavar="TEXT", help="the reply for an image with no object (default: no row)")
    parser.add_argument(
        "--boxes",
        choices=[placing.UPRIGHT, placing.STORED],
        help="whether boxes were drawn on photos turned upright by their EXIF (default: found from the labels)",
    )
    add_overwrite_flag(parser)
    return parser


def main(argv: Sequence[str]) -> int:
    """Convert one dataset, and say what was left out or changed."""
    options = _parser().parse_args(argv)
    if not os.path.exists(options.source):
        raise SetupError(f"There is no {options.source}.")
    if options.images and not options.images.is_dir():
        raise SetupError(f"--images {options.images} is no folder.")
    output = options.output or _default_output(options.source)
    remarks = Remarks()
    try:
        listed = FORMATS[options.format](options.source, options.images, remarks)
        rows = _rows_by_split(placing.place(listed, options.boxes, remarks), options, output.parent, remarks)
    finally:
        for line in remarks.lines():
            print(line, file=sys.stderr)
    if not rows:
        raise SetupError(f"{options.source} has no usable box or answer.")
    inputs = [image.file for image in listed if isinstance(image.file, Path)]
    if options.source.is_file():
        inputs.append(options.source)
    elif output.suffix != ".jsonl":
        inputs.append(options.source)  # Any other file in the folder may hold labels.
    claimed = {}
    for split in rows:
        path = split_path(output, split or "other") if len(rows) > 1 else output
        claimed[split] = OutputFile.claim(path, inputs, overwrite=options.overwrite)
    write_rows({claimed[split]: rows[split] for split in rows})
    for split, file in claimed.items():
        boxes = sum(len(row["objects"]["bbox"]) for row in rows[split] if "objects" in row)
        with_boxes = f" with {boxes:,} boxes" if boxes else ""
        print(f"Wrote {len(rows[split]):,} rows{with_boxes} to {file.path}.")
    return 0


def _default_output(source: Path) -> Path:
    """Beside a folder and not in it, where the next conversion would find it."""
    if not source.is_dir():
        return source.with_suffix(".jsonl")
    folder = source if source.name not in ("", "..") else source.resolve()
    return folder.parent / f"{folder.name}.jsonl"


def _rows_by_split(
    images: list[Labelled], options: argparse.Namespace, folder: Path, remarks: Remarks
) -> dict[str, list[Record]]:
    if options.boxes and images and not any(image.shapes or image.incomplete for image in images):
        raise SetupError("The labels have no boxes. Remove --boxes.")
    writer = RowWriter(images, options.per, options.prompt, options.empty, remarks)
    rows: dict[str, list[Record]] = {}
    for image in images:
        for row in writer.rows(image, folder):
            rows.setdefault(image.split, []).append(row)
    return rows
