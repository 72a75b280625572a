"""Completes each checkpoint and export, so that it is served as it was trained."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

from swift_ext import hub
from swift_ext.data.chat_templates import set_default, set_default_system
from swift_ext.data.reply_style import ReplyStyle
from swift_ext.errors import SetupError
from swift_ext.families.spec import ChatFormat, Preparer
from swift_ext.json_files import JsonObject, optional_json, read_json, write_json
from swift_ext.limits import ROOT_KEY, SAVED_FILE, write_saved
from swift_ext.modeling import checkpoint

TOKENIZER_CONFIG = "tokenizer_config.json"


@dataclass
class ExportNotes:
    """What saving must know about a tokenizer. An export is handed the tokenizer, but not the template."""

    stored_tokens: int = 0
    """Its size before any `--new_special_tokens`, which tells whether the original files still fit."""
    preparer: Preparer | None = None
    """The latest template's, with the limits in force."""
    root: str | None = None
    """The folder under which that template looks for relative media paths."""
    style: ReplyStyle = ReplyStyle()
    chat_format: ChatFormat = ChatFormat()
    system: str | None = None
    """The system prompt of rows that have none."""


_notes: WeakKeyDictionary[PreTrainedTokenizerBase, ExportNotes] = WeakKeyDictionary()


def export_notes(tokenizer: PreTrainedTokenizerBase) -> ExportNotes:
    """The notes on `tokenizer`, for the loader and the template to fill in."""
    return _notes.setdefault(tokenizer, ExportNotes())


def complete(folder: str, processor: PreTrainedTokenizerBase, log: Sequence[JsonObject] = ()) -> None:
    """Add what the checkpoint remembers, and its card. Beside whole weights, also set all that where servers read it.

    `log` is the trainer's history, with the validation scores.
    """
    target, source = Path(folder), Path(processor.model_info.model_dir)
    notes = export_notes(processor)
    if notes.preparer is None:
        raise SetupError(f"{folder} cannot be completed: no template was built for its tokenizer.")
    write_saved(target, notes.preparer.limits)
    root = {ROOT_KEY: notes.root} if notes.root else {}
    write_json(target / SAVED_FILE, {**read_json(target / SAVED_FILE), **root, **notes.style.chosen()})
    hub.make_ready(target, notes.preparer, notes.style, log)
    if not (target / "config.json").is_file():
        return
    # transformers 5 writes tokenizer files that version 4, on which the publishers' code runs, cannot read.
    original = optional_json(source / TOKENIZER_CONFIG)
    if len(processor) == notes.stored_tokens and not isinstance(original.get("extra_special_tokens"), list):
        checkpoint.copy_files(source, target, checkpoint.TOKENIZER_FILES)
    else:
        checkpoint.copy_files(source, target, ("vocab.json", "merges.txt"))
        write_json(target / TOKENIZER_CONFIG, _with_added_tokens(original, processor))
    reasons = notes.style.enable_thinking
    if notes.chat_format.has_switch and reasons not in (None, notes.chat_format.reasons_by_default):
        set_default(target, "enable_thinking", bool(reasons))
    if notes.style.preserve_thinking is notes.chat_format.drops_reasoning:
        set_default(target, "preserve_thinking", notes.chat_format.drops_reasoning)
    if notes.system and notes.system != notes.chat_format.server_system:
        set_default_system(target, notes.system)
    for name, limits in notes.preparer.server_settings().items():
        stored = optional_json(target / name)
        if any(stored.get(key) != value for key, value in limits.items()):
            write_json(target / name, {**stored, **limits})


def _with_added_tokens(config: JsonObject, tokenizer: PreTrainedTokenizerBase) -> JsonObject:
    """A tokenizer's configuration with the tokens that it has now, as both transformers 4 and 5 read them."""
    named = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    config = {**config, **named}
    if isinstance(config.get("extra_special_tokens"), list):
        del config["extra_special_tokens"]
    if config.get("tokenizer_class", "TokenizersBackend") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["additional_special_tokens"] = [each for each in tokenizer.all_special_tokens if each not in named.values()]
    config["added_tokens_decoder"] = {id_: each.__getstate__() for id_, each in tokenizer.added_tokens_decoder.items()}
    return config
