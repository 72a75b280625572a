"""Completes each checkpoint and export, so that it is served as it was trained."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

from swift_ext import settings
from swift_ext.bridge.patches import around, family_of
from swift_ext.modeling import checkpoint
from swift_ext.settings import optional_json


def complete(folder: str, processor: Any) -> None:
    """Add the media limits. Beside whole weights, also set them where servers read them."""
    target, source = Path(folder), Path(processor.model_info.model_dir)
    settings.write_saved(target, processor.swift_ext_limits)
    if not (target / "config.json").is_file():
        return
    # transformers 5 writes tokenizer files that version 4, on which the publishers' code runs, cannot read.
    if len(processor) == processor.swift_ext_stored_tokens:
        checkpoint.copy_files(source, target, checkpoint.TOKENIZER_FILES)
    name, limits = processor.swift_ext_served
    stored = optional_json(target / name)
    if any(stored.get(key) != value for key, value in limits.items()):
        if "shortest_edge" in (stored.get("size") or {}) and "max_pixels" in limits:
            stored["size"] = {"shortest_edge": limits["min_pixels"], "longest_edge": limits["max_pixels"]}
        settings.write_json(target / name, {**stored, **limits})


@around(importlib.import_module("swift.pipelines.export.merge_lora"), "save_checkpoint")
@around(importlib.import_module("swift.pipelines.export.quant"), "save_checkpoint")
def _complete_export(original: Any, model: Any, processor: Any, output_dir: str, **keywords: Any) -> None:
    original(model, processor, output_dir, **keywords)
    if family_of(processor):
        complete(output_dir, processor)
