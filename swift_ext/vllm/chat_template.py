"""Writes a family's chat format as a Jinja template, for servers that build the prompt themselves."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from swift_ext.data.chat_templates import chat_format_of, default_system
from swift_ext.families.spec import Family
from swift_ext.json_files import optional_json


def trained_system(family: Family, folder: Path) -> str | None:
    """The system prompt that training gave rows without one. ms-swift saves `--system` in args.json."""
    given: str | None = optional_json(folder / "args.json").get("system")
    return (default_system(family, chat_format_of(family, folder)) if given is None else given) or None


def chat_template(family: Family, system: str | None, placeholders: Mapping[str, str]) -> str:
    """The template. `system` is the default system prompt, and `placeholders` the text for each kind of media."""
    prompt = family.prompt
    values = {
        "prefix": "".join(prompt.prefix),
        "system_prefix": "".join(prompt.system_prefix or ()).split("{{SYSTEM}}"),
        "question": "".join(prompt.prompt).split("{{QUERY}}"),
        "after_reply": "".join(prompt.chat_sep or ()),
        "system": (system or "").strip() if family.chat_format.trims_turns else system or "",
        "placeholders": placeholders,
        "trims": family.chat_format.trims_turns,
        "spaces": family.spaces_turns,
    }
    body = Path(__file__).with_suffix(".jinja").read_text()
    return f"{{%- set family = {json.dumps(values, ensure_ascii=False)} -%}}\n{body}"
