"""Encodes a row for an inference server, such as vLLM, which puts each image and clip into the prompt itself."""

from __future__ import annotations

from importlib.util import find_spec

from transformers import PreTrainedConfig

from swift_ext.bridge.templates.encoded import Encoded
from swift_ext.families.spec import Keys, Preparer, ServerMedia
from swift_ext.geometry.plan import MediaPlan, RowPlan
from swift_ext.vllm import untested_version
from swift_ext.vllm.prepared import Prepared, placeholders
from swift_ext.vllm.support import decoder_architecture

SERVER_MODES = ("vllm", "sglang", "lmdeploy")


def uses_plugin(config: PreTrainedConfig) -> bool:
    """Whether swift_ext's vLLM plugin serves this model, rather than a model of vLLM's own."""
    return bool(decoder_architecture(config) and find_spec("vllm") and not untested_version())


def for_server(row: RowPlan, preparer: Preparer, engine: str, config: PreTrainedConfig | None = None) -> Encoded:
    """The row with each span folded back into the placeholder that the server expands, and the media to do so with."""
    to_plugin = engine == "vllm" and config is not None and uses_plugin(config)
    encoded: Encoded = {"input_ids": []}
    options: Keys = {}
    done = 0
    for span in row.spans:
        served = _for_plugin(span.media, preparer) if to_plugin else preparer.for_server(span.media, engine)
        encoded["input_ids"] += row.ids[done : span.start] + served.placeholder
        encoded.setdefault(f"{span.media.kind}s", []).append(served.data)
        for name, value in served.options.items():
            options[name] = options.get(name, []) + value if isinstance(value, list) else value
        done = span.end
    encoded["input_ids"] += row.ids[done:]
    return {**encoded, "mm_processor_kwargs": options} if options and engine == "vllm" else encoded


def _for_plugin(plan: MediaPlan, preparer: Preparer) -> ServerMedia:
    return ServerMedia(placeholders(preparer)[plan.kind], Prepared.of(plan, preparer))
