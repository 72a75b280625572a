"""Embedding rows: the query and passage prompts, and their vectors from `swift infer`."""

from __future__ import annotations

import re
from typing import Any

from swift.pipelines.infer.infer import SwiftInfer

from swift_ext.bridge.patches import around, family_of
from swift_ext.bridge.templates.base import MediaTemplate
from swift_ext.errors import RowError


class EmbeddingTemplate(MediaTemplate):
    """`messages` is a query, and positives and negatives are passages, unless a text begins with a prefix."""

    preparer: Any

    def _embedding_encode(self, inputs: Any) -> dict[str, Any]:
        if self.is_training and not inputs.positive:
            raise RowError("malformed_row", "The row has no passage.", 'Add "positive_messages".')
        for passage in (*inputs.positive, *inputs.negative):
            passage.side = "passage"
        encoded: dict[str, Any] = super()._embedding_encode(inputs)
        return encoded

    def _preprocess_inputs(self, inputs: Any) -> None:
        """Write the publisher's one layout: the prefix, then the images, then the text."""
        super()._preprocess_inputs(inputs)
        text = " ".join(filter(None, [inputs.system, *(message["content"] for message in inputs.messages)]))
        if inputs.images:
            text = " ".join(filter(None, re.split(r"\s*<image>\s*", text)))
        inputs.side = getattr(inputs, "side", "query")
        for side, prefix in self.preparer.prefixes.items():
            if prefix and (text == prefix or text.startswith(f"{prefix} ")):
                inputs.side, text = side, text[len(prefix) + 1 :]
                break
        if not text.strip() and not inputs.images:
            raise RowError("empty_text", f"A {inputs.side} has no text and no image.", "Fill it in, or remove it.")
        prefix = self.preparer.prefixes[inputs.side]
        content = " ".join([*[prefix] * bool(prefix), *["<image>"] * len(inputs.images), text])
        inputs.system, inputs.messages = None, [{"role": "user", "content": content}]

    def _length_limit(self, inputs: Any) -> int | None:
        """The publisher's limit for the side holds unless the user gives `--max_length`."""
        limit: int = self.max_length
        return self.preparer.max_lengths[inputs.side] if limit == self.model_info.max_model_len else limit


@around(SwiftInfer, "_batch_infer")
def _embeddings_as_responses(original: Any, self: Any, val_dataset: Any, request_config: Any) -> Any:
    """ms-swift looks for a chat reply in every result, and an embedding has none."""
    args = self.args
    if not family_of(args) or args.task_type != "embedding":
        return original(self, val_dataset, request_config)
    rows = list(val_dataset)
    if args.rank >= 0:
        size = -(-len(rows) // args.global_world_size)
        rows = rows[args.rank * size : (args.rank + 1) * size]
    results = self.infer(rows, request_config, use_tqdm=True, **self.infer_kwargs)
    return [{"response": result.data[0].embedding, **row} for row, result in zip(rows, results, strict=True)]
