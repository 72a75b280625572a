"""Writes an Ollama Modelfile. Without a template of its own there, Ollama would use no chat format."""

from __future__ import annotations

import json

from swift_ext.families.spec import Family

OPENS_WITH_IMAGE = '(and (ge (len .Content) 5) (eq (slice .Content 0 5) "[img-"))'
"""Ollama writes an image into its message as [img-0]."""


def modelfile(family: Family, files: list[str], system: str | None, reply_prefix: str) -> str:
    """`system` is for conversations that have none, and `reply_prefix` opens or closes the reasoning."""
    prompt, space = family.prompt, " " * family.spaces_turns
    before_system, _, after_system = "".join(prompt.system_prefix or ()).partition("{{SYSTEM}}")
    before_question, _, after_question = "".join(prompt.prompt).partition("{{QUERY}}")
    without_system = before_system + space + system + after_system if system else "".join(prompt.prefix)
    question_space = f"{{{{ if not {OPENS_WITH_IMAGE} }}}} {{{{ end }}}}" * family.spaces_turns
    template = [
        *("{{ if .System }}", _text(before_system + space), "{{ .System }}", _text(after_system)),
        *("{{ else }}", _text(without_system), "{{ end }}"),
        "{{ range .Messages }}",
        *('{{ if eq .Role "user" }}', _text(before_question), question_space, "{{ .Content }}", _text(after_question)),
        *('{{ else if eq .Role "assistant" }}', _text(space), "{{ .Content }}", _text("".join(prompt.chat_sep or ()))),
        "{{ end }}{{ end }}",
        _text(reply_prefix),
    ]
    lines = [f"FROM ./{name}" for name in files]
    lines += [f'TEMPLATE """{"".join(template)}"""', f'PARAMETER stop "{"".join(prompt.suffix)}"']
    # Its default would lower the odds of every token that the prompt has too.
    return "\n".join([*lines, "PARAMETER repeat_penalty 1", ""])


def _text(text: str) -> str:
    """As a string in Go's templates, so that nothing in it can act or end the template."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""
