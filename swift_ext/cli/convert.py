"""`swift-ext convert`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from swift_ext.outputs import add_overwrite_flag


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "swift-ext convert", description="Write rows from the files of a labelling tool.", allow_abbrev=False
    )
    parser.add_argument("format", choices=["coco", "folders", "label-studio", "yolo"])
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
        choices=["category", "image"],
        help="for boxes: a row for each category in an image (default), or one for the whole image",
    )
    parser.add_argument("--prompt", metavar="TEXT", help="the question; <ref-object> stands for the category")
    parser.add_argument("--empty", metavar="TEXT", help="the reply for an image with no object (default: no row)")
    parser.add_argument(
        "--boxes",
        choices=["upright", "stored"],
        help="whether boxes were drawn on photos turned upright by their EXIF (default: found from the labels)",
    )
    add_overwrite_flag(parser)
    return parser


def run(argv: Sequence[str]) -> list[Path]:
    """Convert, and return the files written."""
    options = make_parser().parse_args(argv)

    from swift_ext.convert.run import convert

    return convert(options)


def main(argv: Sequence[str]) -> int:
    run(argv)
    return 0
