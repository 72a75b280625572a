"""Embedding rows: the query and passage prompts."""

from __future__ import annotations

import re
from typing import Any

from swift.template import TemplateInputs

from swift_ext.bridge.templates.encoded import Encoded
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.bridge.templates.sequences import PlannedInputs
from swift_ext.errors import RowError


class EmbeddingTemplate(MediaTemplate):
    """`messages` is a query. Positives, negatives and a page with no text are passages. A prefix overrides either."""

    preparer: Any

    def _embedding_encode(self, inputs: TemplateInputs) -> Encoded:
        if self.is_training and not inputs.positive:
            raise RowError("malformed_row", "The row has no passage.", 'Add "positive_messages".')
        for passage in (*inputs.positive, *inputs.negative):
            PlannedInputs.of(passage).side = "passage"
        if isinstance(label := inputs.chosen.label, str):
            inputs.chosen.label = _similarity(label)
        if self.is_training and any(passage.images for passage in inputs.positive[1:]):
            detail = "Only the first of positive_messages is used, and a later one has an image."
            raise RowError("unused_media", detail, "Write a row for each passage.")
        encoded: Encoded = super()._embedding_encode(inputs)
        return encoded

    def _preprocess_inputs(self, inputs: PlannedInputs) -> None:
        """Write the publisher's one layout: the prefix, then the images, then the text."""
        super()._preprocess_inputs(inputs)
        text = " ".join(filter(None, [inputs.system, *(message["content"] for message in inputs.messages)]))
        if inputs.images:
            # The look-behind keeps a long run of spaces from taking quadratic time.
            text = " ".join(filter(None, re.split(r"(?:(?<!\s)\s+)?<image>\s*", text)))
        if inputs.images and not text.strip():
            inputs.side = "passage"
        for side, prefix in self.preparer.prefixes.items():
            if prefix and (text == prefix or text.startswith(f"{prefix} ")):
                inputs.side, text = side, text[len(prefix) + 1 :]
                break
        if not text.strip() and not inputs.images:
            raise RowError("empty_text", f"A {inputs.side} has no text and no image.", "Fill it in, or remove it.")
        prefix = self.preparer.prefixes[inputs.side]
        content = (f"{prefix} " if prefix else "") + "<image> " * len(inputs.images) + text
        inputs.system, inputs.messages = None, [{"role": "user", "content": content}]

    def _length_limit(self, inputs: PlannedInputs) -> int | None:
        """The publisher's limit for the side holds unless the user gives `--max_length`."""
        limit: int = self.max_length
        return self.preparer.max_lengths[inputs.side] if limit == self.model_info.max_model_len else limit


def _similarity(label: str) -> float | None:
    """A pair's label, where it is text, as every CSV cell is."""
    text = label.strip().lower()
    try:
        return float({"true": "1", "false": "0"}.get(text, text)) if text else None
    except ValueError:
        raise RowError(
            "malformed_row", f"The label {label!r:.40} is no number.", "Give the pair's similarity."
        ) from None
