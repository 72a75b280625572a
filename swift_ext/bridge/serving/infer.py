"""The pipeline behind `swift infer`, for our models: one result for each row, written as it comes."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, cast

from swift.dataset import RowPreprocessor
from swift.infer_engine import RequestConfig
from swift.metrics import InferStats, compute_rouge_bleu
from swift.pipelines.infer.infer import SwiftInfer
from swift.utils import is_master
from tqdm import tqdm

from swift_ext import settings
from swift_ext.bridge.datasets.questions import last_reply, question, taught_reply
from swift_ext.bridge.datasets.skipping import reading, skipped_on_all_ranks
from swift_ext.bridge.serving.sampling import check_form, with_form
from swift_ext.data.in_order import RowOrError, RowsWithErrors
from swift_ext.data.records import Record, own_columns
from swift_ext.data.summary import sum_up
from swift_ext.errors import Origin, RowError
from swift_ext.forms import ReplyForm
from swift_ext.job import Job
from swift_ext.media import keeping_downloads
from swift_ext.metrics.replies import after_reasoning
from swift_ext.redaction import redact_urls
from swift_ext.runner.survey import from_all_ranks

logger = logging.getLogger("swift_ext")

BATCHES_BETWEEN_MEETINGS = 8
"""Ranks wait for each other to write their results, so they do that less often than one process."""


@dataclass
class Outcome:
    """What became of one row."""

    origin: Origin | None
    row: Record = field(default_factory=dict)
    labels: object = None
    response: object = None
    logprobs: object = None
    error: RowError | None = None
    cut: bool = False

    def result(self, generative: bool) -> Record:
        """The row's line in `--result_path`. A column whose name is taken gets `row_` in front."""
        result: Record = {"response": self.response, "labels": self.labels, "logprobs": self.logprobs}
        result["file"], result["line"] = (self.origin.file, self.origin.line) if self.origin else (None, None)
        if self.error:
            result["error"] = f"[{self.error.cause}] {self.error.message}"
        if self.cut:
            result["cut"] = True
        row = cast(Record, redact_urls(self.row))
        if generative and row.get("messages"):
            reply = [] if self.error else [{"role": "assistant", "content": self.response}]
            row = {**row, "messages": [*question(row)["messages"], *reply]}
        taken = {*result, "error", "cut"}
        return result | {f"row_{name}" if name in taken else name: value for name, value in own_columns(row).items()}


class InferPipeline(SwiftInfer):
    """Answers each row of a dataset. One that fails gets an `error`, and ends the job only under `--strict true`."""

    job: Job
    form: ReplyForm | None = None

    def take_form(self) -> None:
        """Read `--choices` or `--schema`, and check the flags against it, before the model loads."""
        self.form = ReplyForm.of_flags(*settings.form_flags())
        check_form(self.args, self.form)
        if self.form and self.form.choices:
            # A choice comes whole.
            self.args.stream = False

    def infer(self, requests: list[Record], config: RequestConfig | None, **keywords: object) -> list[Any]:
        """Every reply, in a chat too, is asked for here."""
        return self.infer_engine.infer(requests, with_form(config, self.form) if self.form else config, **keywords)

    @keeping_downloads()
    def infer_dataset(self) -> list[Record]:
        self._skipped = skipped_on_all_ranks(self.job)
        config, rows = self.args.get_request_config(), self._load_rows()
        self.infer_kwargs["metrics"] = [InferStats()]
        streams = bool(config and config.stream)
        # The engine then returns a request's error in its place.
        self.infer_engine.strict = streams
        results, errors = [], []
        for outcome in self._outcomes(rows, config, streams):
            results.append(outcome.result(generative=not self.job.embeds))
            if self.jsonl_writer:
                self.jsonl_writer.append(results[-1])
            if outcome.error:
                errors.append(outcome.error)
                self._skipped.skip(outcome.error, "not answered")
        if is_master():
            print(self.infer_kwargs["metrics"][0].compute())
            self._report(results, errors)
        del self.infer_kwargs["metrics"]
        return results

    def _load_rows(self) -> RowsWithErrors:
        """Load the rows with all their columns, and keep the errors of those that cannot be read."""
        args, unread = self.args, list[RowError]()

        def skip(error: RowError) -> None:
            self._skipped.skip(error, "not answered")
            unread.append(error)

        chosen, args.remove_unused_columns = args.remove_unused_columns, False
        with reading(skip):
            rows = self._prepare_val_dataset()
        args.remove_unused_columns = chosen
        if not args.val_dataset or args.val_dataset_sample:
            # Of a split or a sample, nobody can say whether an unreadable row would have been in it.
            unread.clear()
        return RowsWithErrors(rows, unread)

    def _outcomes(self, rows: RowsWithErrors, config: RequestConfig, streams: bool) -> Iterator[Outcome]:
        """Every rank answers a share of each chunk of rows, and learns the whole chunk's outcomes."""
        args, remaining = self.args, iter(rows)
        # The ranks of one tensor-parallel vLLM engine answer the same rows.
        together = args.vllm_tensor_parallel_size if args.infer_backend == "vllm" and args.rank >= 0 else 1
        engine, engines = max(args.rank, 0) // together, max(args.global_world_size // together, 1)
        size = 1 if streams else self._chunk_rows(engines) or len(rows)
        with tqdm(total=len(rows), unit="row", dynamic_ncols=True, disable=streams or not is_master()) as bar:
            while chunk := list(islice(remaining, size)):
                share = chunk[len(chunk) * engine // engines : len(chunk) * (engine + 1) // engines]
                outcomes = [self._begin(row) for row in share]
                if asked := [outcome for outcome in outcomes if not outcome.error]:
                    (self._show if streams else self._answer)(asked, config)
                yield from from_all_ranks(outcomes if args.rank % together == 0 else [])
                bar.update(len(chunk))

    def _chunk_rows(self, engines: int) -> int | None:
        """How many rows are answered before results are written. None for all. Servers batch by themselves."""
        args = self.args
        most = args.write_batch_size if args.write_batch_size > 0 else None
        if args.infer_backend != "transformers" or args.max_batch_size <= 0 or not most:
            return most
        return min(most, args.max_batch_size * (engines * BATCHES_BETWEEN_MEETINGS if engines > 1 else 1))

    def _begin(self, read: RowOrError) -> Outcome:
        if read.error:
            return Outcome(read.origin, error=read.error)
        row = read.record
        outcome = Outcome(read.origin, self.template.anchored(row), last_reply(row))
        if self.job.embeds:
            outcome.labels = row.get("label")
            return outcome
        try:
            with self.template.adding_origin(row):
                outcome.labels = taught_reply(self.template, row)
        except RowError as error:
            outcome.error = error
        return outcome

    def _request(self, row: Record) -> Record:
        """What the engine gets: no column that `--remove_unused_columns` removes."""
        if self.args.remove_unused_columns:
            unused = own_columns(row).keys() - RowPreprocessor.standard_keys
            row = {name: value for name, value in row.items() if name not in unused}
        return row if self.job.embeds else question(row)

    def _answer(self, outcomes: list[Outcome], config: RequestConfig) -> None:
        requests = [self._request(outcome.row) for outcome in outcomes]
        for outcome, reply in zip(
            outcomes, self.infer(requests, config, use_tqdm=False, **self.infer_kwargs), strict=True
        ):
            if isinstance(reply, RowError):
                outcome.error, reply.origin = reply, outcome.origin
            elif isinstance(reply, Exception):
                raise reply
            elif self.job.embeds:
                outcome.response = reply.data[0].embedding
            else:
                outcome.response, outcome.logprobs = reply.choices[0].message.content, reply.choices[0].logprobs
                # A choice may be longer than the limit on new tokens, by which ms-swift judges.
                is_choice = self.form is not None and after_reasoning(str(outcome.response)) in self.form.choices
                outcome.cut = reply.choices[0].finish_reason == "length" and not is_choice

    def _show(self, outcomes: list[Outcome], config: RequestConfig) -> None:
        """Answer under `--stream true`, printing each reply as it grows."""
        for outcome in outcomes:
            request = self._request(outcome.row)
            print(f"[QUERY] {last['content']}" if (last := next(reversed(request["messages"]), None)) else "[QUERY]")
            if outcome.labels:
                print(f"[LABELS] {outcome.labels}")
            print("[RESPONSE] ", end="")
            try:
                outcome.response = ""
                for chunk in self.infer([request], config, use_tqdm=False, **self.infer_kwargs)[0]:
                    print(piece := chunk.choices[0].delta.content, end="", flush=True)
                    outcome.response += piece
                    outcome.cut = chunk.choices[0].finish_reason == "length"
            except RowError as error:
                outcome.response, outcome.error, error.origin = None, error, outcome.origin
            print("\n" + "-" * 50)

    def _report(self, results: list[Record], errors: list[RowError]) -> None:
        """Count the failures, and compute `--metric`. There a row that has a label and no answer is wrong."""
        if causes := Counter(error.cause for error in errors):
            listed = ", ".join(f"{cause}: {count}" for cause, count in sorted(causes.items()))
            logger.warning("Rows not answered: %d of %d (%s).", causes.total(), len(results), listed)
        if cut := sum("cut" in each for each in results):
            logger.warning("Replies cut short: %d of %d. --max_new_tokens raises the limit.", cut, len(results))
        for paragraph in sum_up(errors):
            logger.warning("%s", paragraph)
        pairs = [(each["response"] or "", each["labels"]) for each in results if each["labels"] is not None]
        if self.args.metric and not pairs:
            logger.warning("--metric %s is not computed: no row ends with a reply to compare with.", self.args.metric)
        elif self.args.metric == "acc":
            logger.info("%s", {"acc": sum(reply == label for reply, label in pairs) / len(pairs)})
        elif self.args.metric == "rouge":
            logger.info("%s", compute_rouge_bleu(*map(list, zip(*pairs, strict=True))))
