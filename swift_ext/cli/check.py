"""`swift-ext check`. Nothing heavy is imported until the flags are known to be in order."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from swift_ext.cli.parsing import command_parser
from swift_ext.data.inputs import files_of_rows, named_files
from swift_ext.errors import SetupError
from swift_ext.outputs import add_overwrite_flag
from swift_ext.report.files import ReportFiles
from swift_ext.report.quiet import quieten
from swift_ext.settings import positive

EPILOG = """\
Every other flag is training's: --model, --dataset, --val_dataset, --max_length and so on.
With rlhf_type in the config or the flags, rows are read as `swift rlhf` reads them.

exit status: 0 if every row can be trained on and the job fits, 1 if not, 2 for wrong usage"""


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "check",
        usage="%(prog)s [CONFIG.yaml] [TRAINING FLAGS] [--gpus N] [--gpu_memory GB] [--decode] [--report FILE] ...",
        description="Read a dataset as training will, without loading weights, and report every bad row.\n"
        "Also compute the job's steps, its memory on each GPU and its hours.",
        epilog=EPILOG,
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
    parser.add_argument("--gpus", type=int, metavar="N", help="GPUs to plan for (default: NPROC_PER_NODE, or 1)")
    parser.add_argument("--gpu_memory", type=float, metavar="GB", help="each one's memory: say whether the job fits")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the findings as JSON")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write one HTML page, with sample rows")
    add_overwrite_flag(parser)
    parser.add_argument("--workers", type=int, metavar="N", help="processes to read with (default: one per core)")
    return parser


def main(argv: Sequence[str]) -> int:
    parser = make_parser()
    options, words = parser.parse_known_args(argv)
    if not words:
        raise SetupError(f"Give a config, or --model and --dataset.\n\n{parser.format_help()}")
    for name in ("workers", "gpus"):
        if getattr(options, name) is not None and getattr(options, name) < 1:
            raise SetupError(f"--{name} must be 1 or more.")
    if options.gpu_memory is not None:
        positive("--gpu_memory", options.gpu_memory)
    if not words[0].startswith("-") and not os.path.isfile(words[0]):
        raise SetupError(f"There is no config {os.path.abspath(words[0])}.")
    files = ReportFiles.claim(options, list(named_files(words)))
    quieten()

    from swift_ext.bridge.checking import read_training_job
    from swift_ext.check import page, terminal
    from swift_ext.check.run import check

    job = read_training_job(words, options.gpus)
    result = check(job, decode=options.decode == "true", gpu_memory=options.gpu_memory, workers=options.workers)
    found, data = result.findings, result.data
    files.spare(files_of_rows(chain(*data.splits.values()), data.template.root_image_dir))
    if files.json:
        files.json.write_json_report(found.as_json())
    if files.page:
        files.page.write(page.render(result))
    print(terminal.render(found))
    return int(found.count("error") > 0 or found.too_large)
