"""The `vllm serve` command for an export, and what still differs from training under it."""

from __future__ import annotations

import shlex
from pathlib import Path

from swift_ext.data.chat_templates import chat_format_of
from swift_ext.families.spec import Family, Preparer
from swift_ext.vllm import CONFIG_FORMAT, TESTED_VERSION
from swift_ext.vllm.chat_template import trained_system
from swift_ext.vllm.support import YARN, decoder_architecture, has_other_rope

TOOL_PARSERS: dict[str | None, str] = {"hermes": "hermes", "qwen3_5": "qwen3_coder"}
"""vLLM's name for each notation of tool calls."""


def how_to_serve(folder: Path, family: Family, preparer: Preparer, destination: Path | None = None) -> str:
    """The text that ends an export to `folder`, which may be about to move to `destination`."""
    words, needs = ["vllm", "serve", str(destination or folder), "--host", "127.0.0.1"], f"vLLM {TESTED_VERSION}"
    config = family.model.config_class.from_pretrained(folder)
    if has_other_rope(config):
        return YARN
    if family.task == "causal_lm":
        words += ["--enable-auto-tool-choice", "--tool-call-parser", TOOL_PARSERS[family.prompt.agent_template]]
    chat_format = chat_format_of(family, folder)
    if chat_format.reasons_by_default:
        words += ["--reasoning-parser", "qwen3"]
    if decoder_architecture(config):
        words += ["--config-format", CONFIG_FORMAT]
        needs += ", with swift_ext installed beside it"
        differences = _with_plugin(family)
    else:
        differences = _without_plugin(preparer, trained_system(family, folder), chat_format.server_system)
    lines = [f"To serve it on {needs}:", "", f"    {shlex.join(words)}", "", "What still differs from training:"]
    lines += [f"- {each}" for each in differences]
    lines.append("`swift-ext deploy --infer_backend vllm` has none of these.")
    return "\n".join(lines)


def _with_plugin(family: Family) -> list[str]:
    if family.task == "embedding":
        return ["No prefix is added. Begin a text with that of its side, and put a space on each side of an image."]
    return ["A media token in a request's text is not spelled out as text."]


def _without_plugin(preparer: Preparer, system: str | None, served_system: str | None) -> list[str]:
    differences = ["vLLM resizes images with another library, which moves some pixel values by a few levels."]
    if system != served_system:
        ours, theirs = (repr(each) if each else "none" for each in (system, served_system))
        differences.append(f"Without a system prompt, a row trained with {ours}, and a request gets {theirs}.")
    lora = "vLLM silently drops the tower's and the projector's part of an adapter given to --lora-modules."
    return [*differences, *preparer.serving_notes(has_video=True), lora]
