"""Puts what ms-swift's commands write under the rules of `swift_ext.outputs`, for our models."""

from __future__ import annotations

import logging
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import cast

from datasets import Dataset
from swift.arguments import BaseArguments, ExportArguments, InferArguments, SftArguments
from swift.pipelines.base import SwiftPipeline
from swift.pipelines.export import SwiftExport
from swift.pipelines.infer.infer import SwiftInfer
from swift.pipelines.train.sft import SwiftSft
from swift.utils import JsonlWriter, append_to_jsonl, is_master, safe_ddp_context
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer

from swift_ext import settings
from swift_ext.bridge.job import job_of
from swift_ext.bridge.patches import extend, family_of
from swift_ext.config import FILE_VARIABLE
from swift_ext.data.inputs import files_of_rows, paths_in
from swift_ext.data.records import Record
from swift_ext.json_files import optional_json
from swift_ext.limits import SAVED_FILE
from swift_ext.logs import dispensable
from swift_ext.modeling.checkpoint import MODEL_FILES
from swift_ext.outputs import OutputFile, OutputFolder, RunFolder, whole_file
from swift_ext.saving import complete, export_notes
from swift_ext.vllm.command import how_to_serve

logger = logging.getLogger("swift_ext")

INPUT_FLAGS = (
    *("model_dir", "adapters", "ref_model", "ref_adapters", "reward_model", "teacher_model", "external_plugins"),
    *("dataset", "val_dataset", "cached_dataset", "cached_val_dataset", "custom_dataset_info"),
)
JSONL_LOGS = ("logging.jsonl", "completions.jsonl")
SPLIT_FILE = "val_dataset.jsonl"
CACHED_DATASET_FILES = ("val", SPLIT_FILE, "skipped_rows.jsonl")


def protect_outputs(pipeline: SwiftPipeline) -> None:
    """Check a command's outputs before it loads any weights, and have it write them safely."""
    args = pipeline.args
    if not family_of(args):
        return
    if isinstance(pipeline, SwiftExport):
        extend(pipeline, ProtectedExport)
    elif isinstance(pipeline, SwiftSft) and isinstance(args, SftArguments):
        extend(pipeline, ProtectedTraining).claim_folder()
    elif isinstance(pipeline, SwiftInfer) and args.result_path and _answers_a_dataset(args):
        extend(pipeline, ProtectedInference).claim_results()
    elif isinstance(pipeline, SwiftInfer) and args.result_path:
        # A chat's or a server's record is a log, which is added to.
        OutputFile(Path(args.result_path)).spare(filter(os.path.isfile, _inputs(args)))


def _answers_a_dataset(args: InferArguments) -> bool:
    return not getattr(args, "eval_human", True)


def _inputs(args: BaseArguments) -> list[str]:
    values = [getattr(args, name, None) for name in INPUT_FLAGS]
    return list(paths_in([*values, os.environ.get(FILE_VARIABLE)]))


def _may_overwrite(args: BaseArguments) -> bool:
    return settings.overwrite() or getattr(args, "exist_ok", False)


class ProtectedTraining(SwiftSft):
    """Has its output folder to itself, and removes no other job's checkpoints unless told to."""

    def claim_folder(self) -> None:
        args = self.args
        files = ["args.json", SPLIT_FILE] if args.split_dataset_ratio else ["args.json"]
        if config := os.environ.get(FILE_VARIABLE):
            copy = Path(args.output_dir, Path(config).name)
            if copy.exists() and copy.samefile(config):
                # ms-swift would copy the config onto itself.
                del os.environ[FILE_VARIABLE]
            else:
                files.append(copy.name)
        self._folder = RunFolder.claim(
            args.output_dir, _inputs(args), files, resumed=args.resume_from_checkpoint, overwrite=_may_overwrite(args)
        )
        self._lock = self._folder.lock() if is_master() else nullcontext()

    def main(self) -> dict[str, object]:
        with self._lock:
            return super().main()

    def _save_val_dataset(self, val_dataset: Dataset | None) -> None:
        """ms-swift would add the held-out rows to those that the job wrote before it was resumed."""
        if is_master() and isinstance(val_dataset, Dataset) and not self.args.val_dataset:
            with whole_file(Path(self.args.output_dir, SPLIT_FILE)) as partial:
                partial.touch()
                append_to_jsonl(str(partial), val_dataset.to_list())

    def train(self, trainer: Trainer) -> dict[str, object]:
        # Only now, so that a job which fails on its flags or rows costs no checkpoint.
        if is_master():
            self._folder.remove_earlier_checkpoints()
        return super().train(trainer)


class ProtectedInference(SwiftInfer):
    """Writes the replies to a partial file as they come, which gets its name once every row is answered."""

    def claim_results(self) -> None:
        args = self.args
        self._results = OutputFile.claim(args.result_path, _inputs(args), overwrite=_may_overwrite(args))

    def run(self) -> list[Record]:
        if not is_master():
            self.jsonl_writer = None
            return self.infer_dataset()
        with self._results.growing() as partial:
            self.jsonl_writer = JsonlWriter(str(partial))
            results = self.infer_dataset()
            self._results.spare(files_of_rows(results, job_of(self.args).settings.media_root))
        logger.info("The replies are in %s.", self._results.path)
        return results


class ProtectedExport(SwiftExport):
    """Builds a quantised model or a cached dataset out of sight, and then moves it into place."""

    def run(self) -> None:
        args = self.args
        if not (args.quant_method or args.to_cached_dataset):
            return super().run()
        folder = OutputFolder.claim(args.output_dir, _inputs(args), overwrite=_may_overwrite(args))
        with _staged(args, folder, MODEL_FILES if args.quant_method else CACHED_DATASET_FILES):
            super().run()
        if args.to_cached_dataset:
            flags = ["--cached_dataset", str(folder.path / "train")]
            if (folder.path / "val").is_dir():
                flags += ["--cached_val_dataset", str(folder.path / "val")]
            print(f"To train on it, give: {shlex.join(flags)}")


def leave_folder_to_claim(original: Callable[[ExportArguments], None], args: ExportArguments) -> None:
    """Name the export's folder. ms-swift would refuse, with a traceback, even one that is empty."""
    if not family_of(args) or args.to_ollama or args.to_peft_format:
        return original(args)
    given, args.exist_ok = args.exist_ok, True
    original(args)
    args.exist_ok = given


def merge_whole(original: Callable[..., None], args: ExportArguments | InferArguments, **keywords: object) -> None:
    """Merge an adapter. ms-swift would take any folder that exists for the result, be it old or half written."""
    if not family_of(args):
        return original(args, **keywords)
    asked = getattr(args, "output_dir", None)
    path = Path(asked or f"{args.adapters[0]}-merged")
    # The first rank merges, and the others find its result.
    with safe_ddp_context(None):
        if not asked and _is_merged(path, Path(args.adapters[0])):
            return original(args, **keywords)
        folder = OutputFolder.claim(path, _inputs(args), overwrite=_may_overwrite(args))
        with _staged(args, folder, MODEL_FILES):
            original(args, **keywords, replace_if_exists=True)
    args.output_dir, args.model, args.model_dir = asked, str(path), str(path)


def _is_merged(merged: Path, adapter: Path) -> bool:
    """Whether a merge that is only a step on the way has been completed since the adapter's weights were written."""
    last_written = merged / SAVED_FILE
    if not last_written.is_file():
        return False
    return all(weights.stat().st_ctime <= last_written.stat().st_ctime for weights in adapter.rglob("adapter_model.*"))


@contextmanager
def _staged(args: BaseArguments, folder: OutputFolder, outdated: Sequence[str]) -> Iterator[None]:
    """Have ms-swift write to a staging folder, and name the final one in what it logs."""

    def name_final_folder(record: logging.LogRecord) -> bool:
        record.msg, record.args = record.getMessage().replace(str(staging), str(folder.path)), ()
        return True

    loggers = [logging.getLogger("swift"), logger]
    with folder.open(outdated) as staging:
        args.output_dir = str(staging)
        for each in loggers:
            each.addFilter(name_final_folder)
        try:
            yield
        finally:
            args.output_dir = str(folder.path)
            for each in loggers:
                each.removeFilter(name_final_folder)


def complete_export(
    original: Callable[..., None],
    model: PreTrainedModel | None,
    processor: PreTrainedTokenizerBase,
    output_dir: str,
    **keywords: object,
) -> None:
    """Complete what `swift export` has saved."""
    original(model, processor, output_dir, **keywords)
    if family := family_of(processor):
        states = (
            optional_json(Path(each, "trainer_state.json"))
            for each in cast(list[str], keywords.get("model_dirs") or ())
        )
        complete(output_dir, processor, next(states, {}).get("log_history", ()))
        if (preparer := export_notes(processor).preparer) and not preparer.runs_own_forward:
            folder = Path(output_dir)
            print(how_to_serve(folder, family, preparer, OutputFolder.destination(folder)))


def write_log_if_possible(original: Callable[[JsonlWriter, str], None], writer: JsonlWriter, text: str) -> None:
    """ms-swift's record of losses or completions is no reason to end a job. Its other files are."""
    if Path(writer.fpath).name not in JSONL_LOGS:
        return original(writer, text)
    with dispensable(writer.fpath):
        original(writer, text)
