"""Refuses a row whose text is too large to tokenize: a tokenizer takes about 300 bytes of memory for each byte."""

from __future__ import annotations

from collections.abc import Mapping

from swift_ext.errors import RowError


def check_text(*parts: object, limit: int) -> None:
    """Raise if the strings in `parts`, at any depth of lists and mappings, add up to over `limit` bytes of UTF-8."""
    size, waiting = 0, list(parts)
    while waiting:
        part = waiting.pop()
        if isinstance(part, str):
            size += len(part) if part.isascii() else len(part.encode(errors="surrogatepass"))
        elif isinstance(part, Mapping):
            waiting += [*part, *part.values()]
        elif isinstance(part, list | tuple):
            waiting += part
    if size > limit:
        raise RowError(
            "too_long",
            f"The text is {size:,} bytes long, over the limit of {limit:,}.",
            "Shorten it, or raise SWIFT_EXT_MAX_TEXT_MB. Base64 media belongs in a media entry, not in the text.",
        )
