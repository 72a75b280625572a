"""Write a miniature: a model of a real family with a few small layers and random weights, for dry runs on a CPU."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from swift_ext.errors import SetupError


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("swift-ext miniature", description=__doc__)
    parser.add_argument("family", metavar="MODEL_TYPE", help="one of swift_ext's model types; a wrong one lists them")
    parser.add_argument("--output", type=Path, default=Path("miniature"), metavar="DIR", help="default: %(default)s")
    options = parser.parse_args(argv)
    folder = options.output.expanduser()
    try:
        if folder.exists() and any(folder.iterdir()):
            raise SetupError(f"{folder} holds files already. Remove it, or name another with --output.")
        # This takes seconds to import, which `--help` must not wait for.
        from swift_ext.demo.miniature import build

        build(options.family, folder)
    except OSError as error:
        raise SetupError(f"{folder} cannot be written ({error.strerror}). Name another with --output.") from error
    print(f"Wrote {folder}. Its answers mean nothing. To try a recipe with it, add:")
    print(f"  --model {shlex.quote(str(folder))} --model_type {options.family}")
    return 0
