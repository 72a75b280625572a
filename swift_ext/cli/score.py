"""`swift-ext score`. Nothing heavy is imported until the flags are known to be in order."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from swift_ext import register
from swift_ext.cli.parsing import command_parser
from swift_ext.data.inputs import files_of_rows, named_files
from swift_ext.errors import SetupError
from swift_ext.forms import add_form_flags
from swift_ext.outputs import add_overwrite_flag
from swift_ext.report.files import ReportFiles
from swift_ext.report.quiet import quieten
from swift_ext.score.options import USAGE, ScoreOptions, refuse_idle_flags

EPILOG = """\
Other flags are those of `swift infer`, such as --max_new_tokens, --system, --torch_dtype, --columns and
--external_plugins. Decoding is greedy unless you give --temperature.

exit status: 0 once scored, 1 if every row of a run failed or --no_worse_than is not shown, 2 for wrong usage"""


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "score",
        usage="%(prog)s (--adapters CHECKPOINT... | --model MODEL... | --predictions FILE... | --endpoint URL) "
        "--dataset FILE [FLAGS]",
        description="Answer a dataset's rows, and compare with their last replies.",
        epilog=EPILOG,
    )

    def several(*flags: str, metavar: str, text: str) -> None:
        parser.add_argument(*flags, nargs="+", action="extend", default=[], metavar=metavar, help=text)

    several("--adapters", metavar="CHECKPOINT", text="checkpoints, or a run's output folder for all of its own")
    several("--model", metavar="MODEL", text="whole models or output folders; with --adapters, their base model")
    several("--predictions", metavar="FILE", text="stored replies: a `response` for each row")
    several("--dataset", metavar="FILE", text="the rows, in any form that training reads")
    choices = "exact, anls, cer, wer, vqa, relaxed, json, iou, point, call, retrieval or your own"
    several("--metric", metavar="NAME", text=f"{choices}; the first ranks (default: chosen from the rows)")
    parser.add_argument("--against", metavar="base", help="compare with the untuned model, or a given folder or file")
    gate = "fail unless each dataset's interval rules out a larger fall than this, such as 0.02"
    parser.add_argument("--no_worse_than", type=float, metavar="SHARE", help=gate)
    add_form_flags(parser)
    several(
        "--corpus", metavar="FILE", text="for an embedder: further passages to search, as rows or a folder of pages"
    )
    server = "an OpenAI-compatible server; with a checkpoint too, tell whether it serves that as trained"
    parser.add_argument("--endpoint", metavar="URL", help=server)
    parser.add_argument("--served_model_name", metavar="NAME", help="the server's model (default: its only one)")
    parser.add_argument("--max_requests", type=int, metavar="N", help="requests at a time (default: 4)")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for each try of a request (default: 600)")
    parser.add_argument("--control", choices=["blank"], help="answer again with black images and frames")
    several("--by", metavar="COLUMN", text="split the scores by this column's values")
    scales = ["1000", "100", "1", "pixels"]
    parser.add_argument("--box_scale", choices=scales, help="what the boxes and points of --predictions run up to")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the scores and every reply as JSON")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write one HTML page, with the rows to look at")
    add_overwrite_flag(parser)
    parser.add_argument("--max_batch_size", type=int, default=16, metavar="N", help="rows at a time (default: 16)")
    parser.add_argument("--fresh", action="store_true", help="answer again what an earlier run has answered")
    return parser


def main(argv: Sequence[str]) -> int:
    parser = make_parser()
    given, words = parser.parse_known_args(argv)
    refuse_idle_flags(words)
    if not given.dataset or not (given.adapters or given.model or given.predictions or given.endpoint):
        raise SetupError(f"{USAGE}\n\n{parser.format_help()}")
    options = ScoreOptions(**{field.name: getattr(given, field.name) for field in fields(ScoreOptions)})
    inputs = [*options.dataset, *options.predictions, *options.adapters, *options.model, *options.corpus]
    inputs += filter(None, [options.against, options.schema])
    files = ReportFiles.claim(given, list(named_files(["--dataset", *inputs, *words])))
    quieten(keep_warnings=True)

    from swift_ext.bridge.serving.scored_rows import read_scoring_job
    from swift_ext.score import page, runs, terminal

    register()
    job = read_scoring_job(words)
    results = runs.score(job, options)
    print(terminal.render(results), flush=True)
    files.spare(files_of_rows((row.record for row in results.rows), job.settings.media_root))
    if files.json:
        files.json.write_json_report(results.as_json())
    if files.page:
        files.page.write(page.render(results))
    has_failed = any(len(run.failures) == len(run.answers) for run in results.runs)
    return int(has_failed or not all(each.passes for each in results.changes))
