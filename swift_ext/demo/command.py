"""Train a model through real swift commands, and score it before and after.

By default a miniature Keye-VL learns to read handwritten digits, with no download.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from swift_ext.outputs import add_overwrite_flag


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("swift-ext demo", description=__doc__)
    parser.add_argument("--pretrained", action="store_true", help="download SmolVLM-256M (0.5 GB), and tune that")
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: output/demo, or output/demo-pretrained")
    add_overwrite_flag(parser)
    options = parser.parse_args(argv)
    # Each takes seconds to import, which `--help` must not wait for.
    if options.pretrained:
        from swift_ext.demo import pretrained

        pretrained.run(options.output or Path("output", "demo-pretrained"), options.overwrite)
    else:
        from swift_ext.demo import from_scratch

        from_scratch.run(options.output or Path("output", "demo"), options.overwrite)
    return 0
