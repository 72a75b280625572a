"""Keeps tokens, keys and the credentials in URLs out of what swift_ext prints and stores."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

HIDDEN = "<hidden>"
SECRET_FLAGS = ("hub_token", "api_key", "swanlab_token", "swanlab_secret", "swanlab_webhook_url")
SHORTEST_UNMISTAKABLE = 8
"""A shorter secret may also be an ordinary word, so it is hidden only where it follows a secret's name."""
TEXT_KEYS = ("content", "text", "response", "labels")
"""Where a row holds what a person or a model wrote."""

_SECRET_VARIABLE = re.compile(r"[A-Z0-9_]+_(TOKEN|KEY|SECRET|PASSWORD)")
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]*://[^\n]+\s*", re.IGNORECASE)
# A URL that has been taken for a path has lost one of its slashes.
_USER_INFO = re.compile(r"(://?)([^\s/?#]+)@")
_WORD = re.compile(r'[^\s"]+')
_PARAMETER = re.compile(r"[\w.-]+=")
_PUNCTUATION = "'`.,;:)]}"

_secrets: dict[str, re.Pattern[str]] = {}
"""Each secret that this process knows of, and the pattern that finds it."""


def remember(settings: Mapping[str, object]) -> None:
    """Note the secrets among flags, a config's keys or environment variables, so that they are hidden from now on."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            remember(value)
        elif isinstance(value, list):
            for item in value:
                remember({name: item})
        elif value and _names_a_secret(str(name)):
            _add(str(value))
        elif isinstance(value, str) and _URL.fullmatch(value):
            _add_credentials(value)


def remember_words(words: Sequence[str]) -> None:
    """Note the secrets on a command line."""
    for word, following in pairwise([*words, ""]):
        flag, _, attached = word.partition("=")
        remember({flag.removeprefix("--") if flag.startswith("--") else "": attached or following})


def hide_secrets(text: str) -> str:
    """`text` without the remembered secrets. Anything else in it, such as a link in a system prompt, stays."""
    for pattern in list(_secrets.values()):
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def redact(text: str) -> str:
    """A message or a media file's name, without remembered secrets and without any URL's user, password and query."""
    if "@" in text:
        text = _USER_INFO.sub(r"\1", text)
    if "?" in text:
        text = _WORD.sub(_without_query, text)
    return hide_secrets(text)


def redact_urls(row: object) -> object:
    """A copy of a row in which each value that is a URL is redacted. The conversation's text stays as it is."""
    if isinstance(row, Mapping):
        copy = {}
        for key, value in row.items():
            is_text = key in TEXT_KEYS and isinstance(value, str)
            copy[key] = value if is_text else redact_urls(value)
        return copy
    if isinstance(row, list):
        return [redact_urls(item) for item in row]
    if isinstance(row, str) and _URL.fullmatch(row):
        return redact(row)
    return row


def redact_logs() -> None:
    """Redact all that ms-swift, swift_ext and the HTTP client log."""
    for name in "swift", "swift_ext", "urllib3.connectionpool":
        logging.getLogger(name).addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = redact(logging.Formatter().formatException(record.exc_info))
    return True


def _without_query(word: re.Match[str]) -> str:
    """HTTP clients also quote a URL without its scheme and host, so a query is known by its `name=` too."""
    body = word[0].rstrip(_PUNCTUATION)
    address, _, query = body.partition("?")
    if query and ("://" in address or _PARAMETER.match(query)):
        return f"{address}?{HIDDEN}{word[0][len(body) :]}"
    return word[0]


def _names_a_secret(name: str) -> bool:
    return name.replace("-", "_") in SECRET_FLAGS or bool(_SECRET_VARIABLE.fullmatch(name))


def _add_credentials(url: str) -> None:
    if user_info := _USER_INFO.search(url):
        _add(user_info[2])
    if query := url.partition("?")[2]:
        _add(query)


def _add(secret: str) -> None:
    for spelling in secret, json.dumps(secret, ensure_ascii=False)[1:-1], repr(secret)[1:-1]:
        if len(secret) >= SHORTEST_UNMISTAKABLE:
            pattern = rf"(){re.escape(spelling)}"
        else:
            pattern = rf"((?i:[_-]token|[_-]key|_secret|_password)\W{{1,4}}){re.escape(spelling)}(?!\w)"
        _secrets[spelling] = re.compile(pattern)
