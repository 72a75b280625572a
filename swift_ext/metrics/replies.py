"""Finds the answer in a reply: after its reasoning, and within `<answer>` or `\\boxed{}`."""

from __future__ import annotations

import re
import unicodedata

from swift_ext.metrics.documents import documents

BOXED = "\\boxed{"
CALL_TAGS = ("<tool_call>", "<function=")

_PIECE = re.compile(r".{1,1000}[^\x00-\x7f]{0,1000}", re.DOTALL)
_BRACE = re.compile(r"\\boxed\{|\\.|[{}]")
_PLAIN_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")


def composed(text: str) -> str:
    """Return `text` in Unicode's composed form. Piece by piece, since a long run of accents takes quadratic time."""
    if text.isascii():
        return text
    return "".join(unicodedata.normalize("NFC", piece) for piece in _PIECE.findall(text))


def final_answer(reply: str) -> str:
    """Return what a reply gives as its answer: its last `\\boxed{}`, else its last `<answer>`, else all it says."""
    return unboxed(without_reasoning(reply))


def after_reasoning(reply: str) -> str:
    """Return a reply as it is written, but for its `<think>` block."""
    return reply.rpartition("</think>")[2].strip()


def without_reasoning(reply: str) -> str:
    """Return what follows a reply's reasoning, or what the last `<answer>` block there holds."""
    text = composed(reply).strip()
    if text.startswith("<analysis>") and "</analysis>" in text:
        text = text.partition("</analysis>")[2]
    text = after_reasoning(text)
    if text.startswith("<think>"):
        return ""
    if "</answer>" not in text:
        return text
    prose = _prose(text)
    end = prose.rfind("</answer>")
    start = prose.rfind("<answer>", 0, max(end, 0))
    return text if start < 0 else text[start + len("<answer>") : end].strip()


def unboxed(text: str) -> str:
    """Return what the last whole `\\boxed{}` holds, or else `text`."""
    if BOXED not in text:
        return text
    opened: list[re.Match[str]] = []
    last = None
    for brace in _BRACE.finditer(_prose(text)):
        if brace[0] in (BOXED, "{"):
            opened.append(brace)
        elif brace[0] == "}" and opened and (opening := opened.pop())[0] == BOXED:
            last = slice(opening.end(), brace.start())
    if last is None:
        return text
    return _PLAIN_TEXT.sub(r"\1", text[last]).replace("\\%", "%").strip()


def _prose(text: str) -> str:
    """Blank out JSON and tool calls, within which a mark is only data."""
    if any(tag in text for tag in CALL_TAGS):
        return ""
    pieces, done = [], 0
    for document in documents(text):
        pieces += [text[done : document.start], " " * (document.end - document.start)]
        done = document.end
    return "".join([*pieces, text[done:]])
