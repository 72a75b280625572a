"""The command line. Nothing heavy is imported until the flags are known to be in order."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from swift_ext.errors import SetupError

EPILOG = """\
Every other flag is training's: --model, --dataset, --val_dataset, --max_length and so on.
With rlhf_type in the config or the flags, rows are read as `swift rlhf` reads them.

exit status: 0 if every row can be trained on, 1 if not, 2 for wrong usage"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "swift-ext check",
        usage="%(prog)s [CONFIG.yaml] [TRAINING FLAGS] [--decode] [--json FILE] [--report FILE] [--workers N]",
        description="Read a dataset as training will, without loading weights, and report every bad row.",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--decode",
        nargs="?",
        const="true",
        default="false",
        type=str.lower,
        choices=("true", "false"),
        help="decode every image and sampled frame, and not only their headers",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the findings as JSON")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write one HTML page, with sample rows")
    parser.add_argument("--workers", type=int, metavar="N", help="processes to read with (default: one per core)")
    return parser


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options, words = parser.parse_known_args(argv)
    if not words:
        raise SetupError(f"Give a config, or --model and --dataset.\n\n{parser.format_help()}")
    if options.workers is not None and options.workers < 1:
        raise SetupError("--workers must be 1 or more.")
    if not words[0].startswith("-") and not os.path.isfile(words[0]):
        raise SetupError(f"There is no config {os.path.abspath(words[0])}.")
    for path in filter(None, (options.json, options.report)):
        _prepare_output(path, words)
    _quieten()

    from swift_ext.bridge.datasets.job import open_job
    from swift_ext.check import findings, measure, page, terminal

    job = open_job(words)
    rows = measure.measure_all(job, options.decode == "true", options.workers)
    found = findings.gather(job, rows, options.decode == "true")
    if options.json:
        options.json.write_text(json.dumps(found.as_json(), indent=2) + "\n")
    if options.report:
        options.report.write_text(page.render(job, rows, found), encoding="utf-8", errors="backslashreplace")
    print(terminal.render(found))
    return int(found.count("error") > 0)


def _prepare_output(path: Path, words: Sequence[str]) -> None:
    """Fail before the dataset is read, and not after."""
    try:
        if path.exists() and any(os.path.isfile(word) and path.samefile(word) for word in words):
            raise SetupError(f"{path} is an input, and would be overwritten. Name another file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SetupError(f"{path} cannot be written. Name another file.")
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error}") from error


def _quieten() -> None:
    """The libraries' start-up messages would bury the findings. `LOG_LEVEL=INFO` brings them back."""
    os.environ.setdefault("LOG_LEVEL", "WARNING")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    # ms-swift warns that a checkpoint's code will run, and for these models none does.
    logging.getLogger("swift").addFilter(lambda record: "trust_remote_code=True" not in str(record.msg))
    if not (logger := logging.getLogger("swift_ext")).handlers:
        logger.addHandler(logging.NullHandler())
