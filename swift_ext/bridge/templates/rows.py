"""Encodes a row for any family: its rules, then its plan, then its tokens, and last its pixels."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

from swift.dataset import RowPreprocessor
from swift.infer_engine import InferRequest
from swift.template import Template, TemplateInputs
from swift.template.template_inputs import normalize_openai_tool_calls

from swift_ext.bridge.patches import is_refusal
from swift_ext.bridge.templates.encoded import Encoded, as_encoded, row_plan, sequences
from swift_ext.bridge.templates.sequences import PlannedInputs, SequenceTemplate
from swift_ext.data import entries, layouts, parts, records, rules, unused
from swift_ext.data.form import check_columns, check_form
from swift_ext.data.messages import before_swift
from swift_ext.data.options import with_span_columns
from swift_ext.data.records import Record
from swift_ext.errors import ORIGIN_KEY, Origin, RowError, SetupError
from swift_ext.geometry.load import RowSize
from swift_ext.geometry.plan import IGNORE, RowPlan, Span
from swift_ext.nesting import check_nesting, too_deep
from swift_ext.runner.media import Loaded, MediaLoader
from swift_ext.runner.template import Example

RowInput: TypeAlias = Record | InferRequest | TemplateInputs

_encode_once = inspect.unwrap(Template.encode)
"""ms-swift tries a failing row three times, which would triple a decoding deadline."""


class _OwnCopy(TemplateInputs):
    """Made from a row for one encoding, so ms-swift need not copy it again."""

    def __deepcopy__(self, memo: dict[int, object]) -> _OwnCopy:
        return self


class MediaTemplate(SequenceTemplate):
    """The template that every family's derives from."""

    def set_mode(self, mode: str) -> None:
        super().set_mode(mode)
        takes_loss = self.is_training and self.task_type == "causal_lm"
        if takes_loss and self.template_backend == "jinja" and self._loss_scale != "all":
            raise SetupError(
                "--template_backend jinja cannot tell a reply from its prompt, so both would take a loss. "
                "Remove the flag for training, or give --loss_scale all if that is meant."
            )

    def plan(self, row: RowInput, **options: bool) -> Any:
        """`encode` without the pixels. Only a clip whose length depends on its content is decoded, once."""
        if isinstance(row, InferRequest):
            row = vars(row)
        with self.adding_origin(row):
            inputs = row if isinstance(row, TemplateInputs) else self._inputs(records.without_nulls(row))
            return _encode_once(self, inputs, **options)

    def anchored(self, row: Record) -> Record:
        """The row with paths that lead to its media even without its origin."""
        return entries.anchored(row, self.root_image_dir)

    def _inputs(self, given: Record) -> TemplateInputs:
        """ms-swift's record of the row, in which each sequence knows where the row came from."""
        row = standard_row(given)
        records.raise_fault(row)
        if self.mode == "kto":
            row["label"] = rules.kto_label(row.get("label"))
            # KTO pairs each row with another's reply, and ms-swift would refuse the row where the two are alike.
            if row["messages"] and row.get("rejected_response") == row["messages"][-1]["content"]:
                row = parts.flatten({**row, "rejected_messages": row["messages"]})
        inputs = _OwnCopy.from_dict(row)
        if self.mode == "rlhf" and inputs.rejected is None:
            remedy = 'Add "rejected_response", or give the two replies as "chosen" and "rejected".'
            raise RowError("malformed_row", "The row has no rejected reply.", remedy)
        origin, folder = Origin.of(row), records.folder_of(row)
        for each in filter(None, [inputs.chosen, inputs.rejected, *inputs.positive, *inputs.negative]):
            sequence = PlannedInputs.of(each)
            sequence.origin, sequence.folder = origin, folder
        inputs.chosen.warnings = [note for note in records.notes_of(row) if note.cause != unused.NO_REPLY]
        return inputs

    def encode(self, inputs: RowInput, return_template_inputs: bool = False, return_length: bool = False) -> Any:
        planned = self.plan(inputs, return_template_inputs=return_template_inputs, return_length=return_length)
        with self.adding_origin(inputs):
            for encoded in planned if isinstance(planned, list) else [planned]:
                self.load(encoded)
        return planned

    def load(self, encoded: Encoded, media: MediaLoader | None = None) -> None:
        """Add what the tower needs to a planned row, except for media in a prefix that it shares."""
        load_once = cache((media or MediaLoader(self.preparer)).load)

        def for_spans(spans: tuple[Span, ...]) -> list[Loaded]:
            return [load_once(span.media) if span.start >= encoded.get("shared", 0) else Loaded() for span in spans]

        for key in [key for key in encoded if key.endswith("spans")]:
            spans = encoded[key]
            loaded = [for_spans(each) for each in spans] if key == "negative_spans" else for_spans(spans)
            encoded[key.removesuffix("spans") + "loaded"] = loaded

    def examples(self, row: Record) -> list[Example]:
        """What the row becomes, for the runner."""
        planned = self.plan(row, return_length=True)
        examples = []
        for encoded in planned if isinstance(planned, list) else [planned]:
            plans = tuple(row_plan(each) for _, each in sequences(encoded))
            truncated = self.truncation_strategy != "split" and any(key.endswith("cut_from") for key in encoded)
            examples.append(Example(plans, RowSize.of(plans, self.preparer.joined_frames), truncated, encoded))
        return examples

    def loaded(self, example: Example, media: MediaLoader, shared: int = 0) -> Encoded:
        """The example with its media, as `data_collator` takes it."""
        encoded = {**example.item, "shared": shared}
        self.load(encoded, media)
        return encoded

    def filler(self) -> Encoded:
        end = self.tokenizer.eos_token_id
        return as_encoded(RowPlan([end, end], [IGNORE, end]))

    @staticmethod
    @contextmanager
    def adding_origin(row: object) -> Iterator[None]:
        """Whatever is wrong with `row` leaves as a `RowError` that says where the row is. A bug leaves as it is."""
        given = row if isinstance(row, dict) else {}
        try:
            yield
        except RowError as error:
            error.origin = error.origin or Origin.of(given)
            error.remedy = unused.explained(error, given)
            raise
        except SetupError:
            raise
        except RecursionError:
            # From JSON that a tool or a tool call holds as text, and that ms-swift parses.
            raise too_deep(Origin.of(given)) from None
        except (AssertionError, ValueError) as error:
            if not is_refusal(error):
                raise
            raise RowError("malformed_row", *_in_words(error), Origin.of(given)) from error


def standard_row(given: Record) -> Record:
    """The row with text in every message. One that no loader has seen gets the notes that loading would add."""
    if "messages" not in given:
        raise layouts.unknown(given)
    check_nesting(given)
    check_form(given)
    check_columns(given)
    given = before_swift(given)
    # Tool responses are put in the order of their calls before their media is listed.
    ordered = {
        name: normalize_openai_tool_calls(given[name])
        for name in ("messages", "rejected_messages")
        if parts.is_conversation(given.get(name))
    }
    row = parts.flatten({**given, **ordered})
    if row.get("objects"):
        row["objects"] = rules.with_boxes(row["objects"])
    if ORIGIN_KEY not in row:
        row = with_span_columns(row)
        records.add_fault(row, unused.faults(row, RowPreprocessor.standard_keys))
        records.add_notes(row, unused.missing_reply(row, RowPreprocessor.standard_keys))
        if row.get("objects") and len(row["objects"]["bbox"]) > 1:
            count = rules.BoxCount()
            count.add(row["objects"]["bbox"])
            records.add_fault(row, count.faults())
    return row


def _in_words(error: Exception) -> tuple[str, str]:
    """The detail and the remedy for what ms-swift raises on a row."""
    text = str(error)
    if text.startswith(("query_role", "response_role")):
        detail = f"A message with the role {text.partition(': ')[2][:40]} is out of place."
        return (
            detail,
            f"Use the roles {rules.ROLES}. A system message comes first, and a reply follows each tool response.",
        )
    if text.startswith("rejected_response: "):
        same = layouts.same_replies()
        return same.detail, same.remedy
    return f"ms-swift cannot encode the row ({type(error).__name__}: {text[:300]}).", layouts.REMEDY
