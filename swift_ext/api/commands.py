"""One function for each command that does work."""

from __future__ import annotations

import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from swift_ext.api import notebook
from swift_ext.api.calling import call
from swift_ext.api.keywords import CommandLine, Value
from swift_ext.api.results import Labels, Report, Run
from swift_ext.api.rows import Rows, StrPath, files_of, is_stored
from swift_ext.data.writing import split_path
from swift_ext.errors import SetupError
from swift_ext.json_files import JsonObject, read_json

Paths = StrPath | Sequence[StrPath]


def check(
    config: StrPath | None = None,
    *,
    dataset: Rows | None = None,
    val_dataset: Rows | None = None,
    gpu_memory: float | None = None,
    **flags: Value,
) -> Report:
    """Read the rows as training will, and report every bad one and whether the job fits. No weights are loaded."""
    given = {"dataset": dataset, "val_dataset": val_dataset, "gpu_memory": gpu_memory, **flags}
    return _report(CommandLine.of("check", given, config))


def sft(
    config: StrPath | None = None, *, dataset: Rows | None = None, val_dataset: Rows | None = None, **flags: Value
) -> Run:
    """Teach a model the replies in the rows. `config` is a recipe's name or a file."""
    return _train(CommandLine.of("sft", {"dataset": dataset, "val_dataset": val_dataset, **flags}, config))


def pt(
    config: StrPath | None = None, *, dataset: Rows | None = None, val_dataset: Rows | None = None, **flags: Value
) -> Run:
    """Teach a model every token of the rows, with no chat format."""
    return _train(CommandLine.of("pt", {"dataset": dataset, "val_dataset": val_dataset, **flags}, config))


def rlhf(
    config: StrPath | None = None, *, dataset: Rows | None = None, val_dataset: Rows | None = None, **flags: Value
) -> Run:
    """Train on preferred and rejected replies, or on rewards."""
    return _train(CommandLine.of("rlhf", {"dataset": dataset, "val_dataset": val_dataset, **flags}, config))


def score(
    *,
    dataset: Rows | None = None,
    adapters: Paths | None = None,
    model: Paths | None = None,
    against: StrPath | None = None,
    predictions: Rows | None = None,
    corpus: Rows | None = None,
    **flags: Value,
) -> Report:
    """Answer held-out rows, and compare with their last replies. `against="base"` also scores the untuned model."""
    rows = {"dataset": dataset, "predictions": predictions, "corpus": corpus}
    return _report(CommandLine.of("score", {**rows, "adapters": adapters, "model": model, "against": against, **flags}))


def audit(run: StrPath | None = None, *, dataset: Rows | None = None, **flags: Value) -> Report:
    """Rank rows by how likely their label is wrong: those of `run`, or those of `dataset` under a checkpoint."""
    return _report(CommandLine.of("audit", {"dataset": dataset, **flags}).after(run))


def label(
    dataset: Rows | None = None, *, output: StrPath = "labels.csv", calibrate: Rows | None = None, **flags: Value
) -> Labels:
    """Answer a folder of files or rows without replies, into the table `output`, least sure first."""
    line = CommandLine.of("label", {"dataset": dataset, "output": output, "calibrate": calibrate, **flags})
    with tempfile.TemporaryDirectory(prefix="swift-ext-") as scratch:
        page = _page_file(line, scratch)
        outcome = call(line)
        return Labels(Path(output).expanduser().absolute(), outcome.status == 0, _text_of(page))


def infer(config: StrPath | None = None, *, val_dataset: Rows | None = None, **flags: Value) -> list[JsonObject]:
    """Answer the rows of `val_dataset`, and return the lines that `--result_path` gets: one for each row, in order."""
    line = CommandLine.of("infer", {"val_dataset": val_dataset, **flags}, config)
    if not line.config().values("val_dataset"):
        raise SetupError("Give the rows to answer as val_dataset. For a conversation, use swift_ext.Chat.")
    with tempfile.TemporaryDirectory(prefix="swift-ext-") as scratch:
        configured = line.config().values("result_path")
        results = line.file_for("result_path", Path(configured[0]) if configured else Path(scratch, "replies.jsonl"))
        call(line, scratch)
        with results.open(encoding="utf-8") as lines:
            return [json.loads(text) for text in lines]


def export(
    config: StrPath | None = None,
    *,
    adapters: Paths | None = None,
    output_dir: StrPath | None = None,
    to: Literal["gguf"] | None = None,
    **flags: Value,
) -> Path:
    """Write a model that servers load, as with `merge_lora=True` or `to="gguf"`, and return its folder."""
    line = CommandLine.of("export", {"adapters": adapters, "output_dir": output_dir, "to": to, **flags}, config)
    folders = line.config().values("output_dir")
    if not folders:
        raise SetupError("Give output_dir, the folder to write.")
    call(line)
    return Path(folders[0]).expanduser().absolute()


def convert(format: Literal["coco", "folders", "label-studio", "yolo"], source: StrPath, **flags: Value) -> list[Path]:
    """Write rows from a labelling tool's files, and return the files of rows: one for each split that it has."""
    return call(CommandLine.of("convert", flags).after(format, source)).written


def split(dataset: Rows, *, val: float | None = None, **flags: Value) -> tuple[Path, Path]:
    """Hold the share `val` of the rows out, with no image on both sides. Returns the training and validation files."""
    line = CommandLine.of("split", {"val": val, **flags})
    files = files_of(dataset, "dataset")
    if len(files) > 1:
        raise SetupError(f"split takes one dataset, and was given {len(files)}. Join them first.")
    source = Path(files[0])
    if is_stored(source):
        source = _copy_for(source, line.flags)
        line.flags["overwrite"] = ("true",)
    call(line.after(source))
    return split_path(source, "train").absolute(), split_path(source, "val").absolute()


def _copy_for(stored: Path, flags: Mapping[str, object]) -> Path:
    """A copy of rows from memory, in a folder for these flags. Their split then replaces no other split's files."""
    folder = stored.parent / hashlib.sha256(repr(sorted(flags.items())).encode()).hexdigest()[:16]
    folder.mkdir(exist_ok=True)
    return Path(shutil.copy(stored, folder))


def _train(line: CommandLine) -> Run:
    outcome = call(line)
    if outcome.folder is None:
        raise RuntimeError(f"`swift {line.command}` has ended without naming its output folder.")
    return Run(outcome.folder, outcome.history, outcome.checkpoint)


def _report(line: CommandLine) -> Report:
    with tempfile.TemporaryDirectory(prefix="swift-ext-") as scratch:
        content = line.file_for("json", Path(scratch, "report.json"))
        page = _page_file(line, scratch)
        outcome = call(line)
        return Report(line.command, outcome.status == 0, read_json(content), _text_of(page))


def _page_file(line: CommandLine, scratch: str) -> Path | None:
    """Where the command is to write its page. Drawing one takes time, so unasked it does that only for a notebook."""
    if "report" in line.flags or notebook.is_running():
        return line.file_for("report", Path(scratch, "report.html"))
    return None


def _text_of(page: Path | None) -> str | None:
    return page.read_text(encoding="utf-8") if page else None
