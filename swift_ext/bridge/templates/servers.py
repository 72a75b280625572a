"""Encodes a row for an inference server, such as vLLM, which expands each image and clip itself."""

from __future__ import annotations

from typing import Any

from swift_ext.bridge.templates.encoded import Encoded
from swift_ext.families.spec import Preparer
from swift_ext.geometry.plan import RowPlan

SERVER_MODES = ("vllm", "sglang", "lmdeploy")


def for_server(row: RowPlan, preparer: Preparer, engine: str) -> Encoded:
    """The same row with each span folded back into the placeholder that the server expands it"""
    encoded: Encoded = {"input_ids": []}
    options: dict[str, Any] = {}
    done = 0
    for span in row.spans:
        served = preparer.for_server(span.media, engine)
        encoded["input_ids"] += row.ids[done : span.start] + served.placeholder
        encoded.setdefault(f"{span.media.kind}s", []).append(served.data)
        for name, value in served.options.items():
            options[name] = options.get(name, []) + value if isinstance(value, list) else value
        done = span.end
    encoded["input_ids"] += row.ids[done:]
    return {**encoded, "mm_processor_kwargs": options} if options and engine == "vllm" else encoded
