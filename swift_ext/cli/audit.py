"""`swift-ext audit`. Nothing heavy is imported until the flags are known to be in order."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from swift_ext.audit.options import AuditOptions
from swift_ext.cli.parsing import command_parser, parse_with_infer_flags
from swift_ext.config import flags_in
from swift_ext.data.inputs import files_of_rows, named_files
from swift_ext.errors import SetupError
from swift_ext.outputs import add_overwrite_flag
from swift_ext.report.files import ReportFiles
from swift_ext.report.quiet import quieten
from swift_ext.score.options import is_idle

EPILOG = """\
Where a model runs, other flags are those of `swift infer`, such as --torch_dtype, --max_new_tokens and --columns.
No data is changed.

exit status: 0 once ranked, 1 if no row could be, 2 for wrong usage"""


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "audit",
        usage="%(prog)s (RUN | (--adapters CHECKPOINT | --model MODEL) --dataset FILE...) [FLAGS]",
        description="Rank rows by how likely their label is wrong.",
        epilog=EPILOG,
    )
    add = parser.add_argument
    add("run", nargs="?", metavar="RUN", help="a run's output folder or a checkpoint, for the losses that it kept")
    add("--adapters", metavar="CHECKPOINT", help="a checkpoint, or a run's output folder for its last one")
    add("--model", metavar="MODEL", help="a whole model; with an adapter, its base model")
    add("--dataset", nargs="+", action="extend", default=[], metavar="FILE", help="rows to run the model over")
    add("--json", type=Path, metavar="FILE", help="write all the rows as JSON, most suspect first")
    add("--report", type=Path, metavar="FILE", help="write one HTML page, with the first rows and the model's answers")
    add("--top", type=int, default=AuditOptions.top, metavar="N", help="rows to print and show (default: %(default)s)")
    add_overwrite_flag(parser)
    add("--max_batch_size", type=int, default=16, metavar="N", help="rows at a time (default: 16)")
    return parser


def main(argv: Sequence[str]) -> int:
    given, words = _parse(argv)
    options = AuditOptions(**{field.name: getattr(given, field.name) for field in fields(AuditOptions)})
    inputs = [*options.dataset, *filter(None, [options.adapters, options.model])]
    files = ReportFiles.claim(given, list(named_files(["--dataset", *inputs, *words])))
    quieten(keep_warnings=True)

    from swift_ext.audit import page, run, terminal
    from swift_ext.bridge.serving.scored_rows import read_scoring_job

    job = read_scoring_job(words)
    result = run.audit(job, options, with_evidence=files.page is not None)
    print(terminal.render(result, options.top), flush=True)
    files.spare([result.checkpoint, *{suspect.origin.file for suspect in result.suspects}])
    files.spare(files_of_rows((row.record for row in result.rows), result.template and result.template.root_image_dir))
    if files.json:
        files.json.write_json_report(result.as_json())
    if files.page:
        files.page.write(page.render(result))
    return int(not result.suspects)


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's own arguments, and the words for `swift infer`."""
    given, words = parse_with_infer_flags(make_parser(), argv)
    if idle := [name for name in flags_in(words) if is_idle(name)]:
        raise SetupError(f"`swift-ext audit` does not take --{idle[0]}, which would do nothing.")
    return given, words
