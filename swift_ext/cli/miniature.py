"""Write a miniature: a model of a real family with a few small layers and random weights, for dry runs on a CPU."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from swift_ext.launch import as_argument
from swift_ext.outputs import OutputFolder, add_overwrite_flag


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("swift-ext miniature", description=__doc__)
    parser.add_argument("family", metavar="MODEL_TYPE", help="one of swift_ext's model types; a wrong one lists them")
    parser.add_argument("--output", type=Path, default=Path("miniature"), metavar="DIR", help="default: %(default)s")
    add_overwrite_flag(parser)
    options = parser.parse_args(argv)
    folder = OutputFolder.claim(options.output, overwrite=options.overwrite).path
    # This takes seconds to import, which `--help` must not wait for.
    from swift_ext.demo.miniature import build

    build(options.family, folder)
    print(f"Wrote {folder}. Its answers mean nothing. To try a recipe with it, add:")
    print(f"  {shlex.join(['--model', as_argument(folder), '--model_type', options.family])}")
    return 0
