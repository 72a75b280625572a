"""Converts one dataset, from its labels to the files of rows."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from swift_ext.convert import coco, folders, label_studio, placing, yolo
from swift_ext.convert.labels import Labelled, Remarks
from swift_ext.convert.rows import RowWriter
from swift_ext.data.records import Record
from swift_ext.data.writing import split_path, write_rows
from swift_ext.errors import SetupError
from swift_ext.outputs import OutputFile

READERS = {"coco": coco.read, "folders": folders.read, "label-studio": label_studio.read, "yolo": yolo.read}


def convert(options: argparse.Namespace) -> list[Path]:
    """Convert one dataset, say what was left out or changed, and return the files written."""
    if not os.path.exists(options.source):
        raise SetupError(f"There is no {options.source}.")
    if options.images and not options.images.is_dir():
        raise SetupError(f"--images {options.images} is no folder.")
    output = options.output or _default_output(options.source)
    remarks = Remarks()
    try:
        listed = READERS[options.format](options.source, options.images, remarks)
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
    return [file.path for file in claimed.values()]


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
