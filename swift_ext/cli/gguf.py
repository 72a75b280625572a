"""`swift-ext export --to gguf`. Nothing heavy is imported until the flags are known to be in order."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from swift_ext.cli.parsing import parse_with_infer_flags
from swift_ext.config import flags_in
from swift_ext.errors import SetupError
from swift_ext.gguf.tools import LlamaCpp
from swift_ext.outputs import OutputFolder, add_overwrite_flag
from swift_ext.report.quiet import quieten

OWN_FLAGS = ("to", "llama_cpp", "quantize")
MODEL_FLAGS = (
    *("model_type", "template", "torch_dtype", "system", "enable_thinking", "max_pixels", "device_map"),
    *("use_hf", "hub_token", "model_revision", "external_plugins", "load_args"),
)
"""The flags of `swift export` that decide what the model is."""


def is_asked_for(words: Sequence[str]) -> bool:
    """Whether the words of `swift-ext export` are for this command."""
    return not flags_in(words).keys().isdisjoint(OWN_FLAGS)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("swift-ext export", allow_abbrev=False)
    parser.add_argument("--to", choices=["gguf"], required=True)
    parser.add_argument("--llama_cpp", type=Path, metavar="FOLDER", required=True)
    parser.add_argument("--quantize", default="F16", metavar="TYPE")
    parser.add_argument("--adapters", metavar="CHECKPOINT")
    parser.add_argument("--model")
    parser.add_argument("--merge_lora", type=str.lower, choices=["true"])
    parser.add_argument("--output_dir", metavar="DIR")
    add_overwrite_flag(parser)
    given, words = parse_with_infer_flags(parser, argv)
    if others := flags_in(words).keys() - set(MODEL_FLAGS):
        raise SetupError(f"`swift-ext export --to gguf` does not take --{min(others)}. To quantise, give --quantize.")
    if not (source := given.adapters or given.model):
        raise SetupError("Give the checkpoint to convert, with --adapters or --model.")
    llama_cpp = LlamaCpp.find(given.llama_cpp.expanduser(), given.quantize)
    default = f"{source.rstrip('/') if Path(source).is_dir() else Path(source).name}-gguf"
    inputs = list(filter(None, [given.adapters, given.model, given.llama_cpp]))
    output = OutputFolder.claim(given.output_dir or default, inputs, overwrite=given.overwrite)
    quieten(keep_warnings=True)

    from swift_ext import register
    from swift_ext.gguf.export import export
    from swift_ext.score.folders import one_checkpoint

    register()
    export(one_checkpoint(given.adapters, given.model, best=True), words, llama_cpp, output)
    return 0
