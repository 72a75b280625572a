"""`swift-ext label`. Nothing heavy is imported until the flags are known to be in order."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from swift_ext.cli.parsing import command_parser, parse_with_infer_flags
from swift_ext.config import flags_in
from swift_ext.data.file_tree import kind_of
from swift_ext.data.inputs import named_files
from swift_ext.errors import SetupError
from swift_ext.forms import add_form_flags
from swift_ext.label.options import LabelOptions
from swift_ext.outputs import OutputFile, add_overwrite_flag
from swift_ext.report.quiet import quieten
from swift_ext.report.text import printable
from swift_ext.score.options import is_idle

EPILOG = """\
Other flags are those of `swift infer`, such as --infer_backend vllm, --max_new_tokens and --torch_dtype.
Correct the table in a spreadsheet, save it as CSV, and give it to `swift-ext sft` as --dataset.

exit status: 0 once labelled, 1 if every row failed, 2 for wrong usage"""
MOST_FAILURES = 10


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "label",
        usage="%(prog)s (FOLDER --question TEXT | ROWS) (--adapters CHECKPOINT | --model MODEL) --output FILE [FLAGS]",
        description="Answer a pile of files, least sure first, and mark the answers that a person should check.",
        epilog=EPILOG,
    )
    add = parser.add_argument

    def several(flag: str, metavar: str, text: str) -> None:
        add(flag, nargs="+", action="extend", default=[], metavar=metavar, help=text)

    add("sources", nargs="*", metavar="FOLDER or ROWS", help="images, clips and PDFs, or a dataset with no replies")
    several("--dataset", "ROWS", "the same, by a flag")
    add("--adapters", metavar="CHECKPOINT", help="a checkpoint, or a run's output folder for its best or last one")
    add("--model", metavar="MODEL", help="a whole model; with an adapter, its base model")
    several("--question", "TEXT", "what to ask about each image, clip and page")
    add_form_flags(parser)
    several("--calibrate", "ROWS", "held-out rows with true answers, from which the threshold for review is chosen")
    add("--accuracy", type=float, metavar="SHARE", help="what the answers that need no review must reach, such as 0.98")
    add("--metric", metavar="NAME", help="what makes an answer right, as in `score` (default: chosen from the rows)")
    add("--output", "-o", default="labels.csv", metavar="FILE", help="the table, .csv or .jsonl (default: %(default)s)")
    add("--report", type=Path, metavar="FILE", help="write one HTML page, with the least sure answers")
    add_overwrite_flag(parser)
    add("--max_batch_size", type=int, default=16, metavar="N", help="rows at a time (default: 16)")
    add("--fresh", action="store_true", help="answer again what an earlier run has answered")
    return parser


def main(argv: Sequence[str]) -> int:
    given, words = _parse(argv)
    options = LabelOptions(**{field.name: getattr(given, field.name) for field in fields(LabelOptions)})
    named = [*options.sources, *options.calibrate, *filter(None, [options.adapters, options.model, options.schema])]
    # A folder's files are inputs only if they are media, which a table or a report is not.
    inputs = set(named_files(["--dataset", *named, *words])) - {each for each in options.sources if os.path.isdir(each)}
    table = OutputFile.claim(options.output, inputs, overwrite=given.overwrite)
    report = given.report and OutputFile.claim(given.report, inputs, overwrite=given.overwrite, is_report=True)
    if report and (os.path.realpath(report.path) == os.path.realpath(table.path) or kind_of(report.path)):
        raise SetupError("--report names the table or a media file. Give a name that ends in .html.")
    quieten(keep_warnings=True)

    from swift_ext import register
    from swift_ext.bridge.serving.scored_rows import read_scoring_job
    from swift_ext.label import page, run, summary

    register()
    result = run.label(read_scoring_job(words), options)
    result.table.write(table)
    for line in result.failures(MOST_FAILURES):
        print(printable(f"Failed: {line.get('source') or line['file']}: {line['error'][:500]}"))
    print(*map(printable, summary.sentences(result)), f"The table is {table.path}, least sure first.", sep="\n")
    if report:
        report.write(page.render(result))
    return int(result.failed == result.lines)


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's own arguments, and the words for `swift infer`."""
    given, words = parse_with_infer_flags(make_parser(), argv)
    given.sources += given.dataset
    if not given.sources and len(given.question) > 1 and os.path.exists(given.question[-1]):
        # The folder stood right after the questions.
        given.sources.append(given.question.pop())
    flags = flags_in(words)
    if idle := [name for name in flags if is_idle(name) and not name.startswith(("infer_backend", "vllm_"))]:
        raise SetupError(f"`swift-ext label` does not take --{idle[0]}, which would do nothing.")
    return given, words
