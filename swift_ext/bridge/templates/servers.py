"""Encodes a row for vLLM, which puts each image and clip into the prompt itself."""

from __future__ import annotations

from transformers import PreTrainedConfig

from swift_ext.bridge.templates.encoded import Encoded
from swift_ext.families.spec import Preparer, ServerMedia
from swift_ext.geometry.plan import MediaPlan, RowPlan
from swift_ext.json_files import JsonObject
from swift_ext.vllm.prepared import Prepared, placeholders
from swift_ext.vllm.support import decoder_architecture, refuse_other_backend

SERVER_MODES = ("vllm", "sglang", "lmdeploy")


def for_server(row: RowPlan, preparer: Preparer, engine: str, config: PreTrainedConfig) -> Encoded:
    """The row with each span folded back into the placeholder that vLLM expands, and the media to do so with."""
    refuse_other_backend(engine)
    to_plugin = decoder_architecture(config)
    encoded: Encoded = {"input_ids": []}
    options: JsonObject = {}
    done = 0
    for span in row.spans:
        served = _for_plugin(span.media, preparer) if to_plugin else preparer.for_server(span.media)
        encoded["input_ids"] += row.ids[done : span.start] + served.placeholder
        encoded.setdefault(f"{span.media.kind}s", []).append(served.data)
        for name, value in served.options.items():
            options[name] = options.get(name, []) + value if isinstance(value, list) else value
        done = span.end
    encoded["input_ids"] += row.ids[done:]
    return {**encoded, "mm_processor_kwargs": options} if options else encoded


def _for_plugin(plan: MediaPlan, preparer: Preparer) -> ServerMedia:
    return ServerMedia(placeholders(preparer)[plan.kind], Prepared.of(plan, preparer))
