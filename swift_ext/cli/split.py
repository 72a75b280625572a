"""`swift-ext split`: divides a dataset into training and validation rows, with nothing in common."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from swift_ext.outputs import add_overwrite_flag


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "swift-ext split",
        description="Write FILE.train.jsonl and FILE.val.jsonl. All rows about one image, clip or document, or about "
        "copies of it, stay on one side.",
        allow_abbrev=False,
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="rows in any layout and format that training reads")
    parser.add_argument("--val", type=float, default=0.1, metavar="SHARE", help="of the rows (default: 0.1)")
    parser.add_argument(
        "--by",
        nargs="+",
        action="extend",
        default=[],
        metavar="COLUMN",
        help="also keep rows together that have the same value here, such as a patient; meta.id looks within meta",
    )
    parser.add_argument("--seed", type=int, default=42, help="default: 42")
    add_overwrite_flag(parser)
    return parser


def main(argv: Sequence[str]) -> int:
    options = make_parser().parse_args(argv)

    from swift_ext.data.split import split

    split(options.file, options.val, options.by, options.seed, options.overwrite)
    return 0
