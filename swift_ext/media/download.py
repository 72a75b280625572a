"""Fetch a URL into memory, within limits of size and time."""

from __future__ import annotations

import io
import math
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool, Retry
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import InvalidHeader, MaxRetryError

from swift_ext.errors import RowError
from swift_ext.media import limits
from swift_ext.media.errors import with_evidence
from swift_ext.media.guard import in_force
from swift_ext.media.kept import fetch_once
from swift_ext.media.source import Source
from swift_ext.redaction import redact
from swift_ext.settings import Settings

# The pause before another try doubles each time, unless the server names one.
_FIRST_PAUSE = 0.25
_MOST_RETRIES = 6
# A host that cannot be reached has usually gone for good, and a dataset may name thousands.
_MOST_RETRIES_UNREACHED = 2
_LONGEST_PAUSE = 600

# A server that keeps trickling never trips the timeout, so the whole body gets this many of them.
_TIMEOUTS_PER_BODY = 30

_REMEDY = "Check the URL, raise SWIFT_TIMEOUT for a slow server, or save the file to disk and give its path."


class _GuardedConnection(HTTPConnection):
    """Checks the address that it has reached before it sends anything: a name may resolve anew after its check."""

    def _new_conn(self) -> socket.socket:
        connected = super()._new_conn()
        with ExitStack() as on_refusal:
            on_refusal.enter_context(connected)
            if guard := in_force.get():
                guard.check_url(self.host, connected.getpeername()[0])
            on_refusal.pop_all()
        return connected


class _GuardedTlsConnection(_GuardedConnection, HTTPSConnection):
    pass


class _Pool(HTTPConnectionPool):
    ConnectionCls = _GuardedConnection


class _TlsPool(HTTPSConnectionPool):
    ConnectionCls = _GuardedTlsConnection


class _Adapter(HTTPAdapter):
    """Sends each hop of a download: the first request, and one for every redirect."""

    def __init__(self) -> None:
        super().__init__()
        self.poolmanager.pool_classes_by_scheme = {"http": _Pool, "https": _TlsPool}

    def send(self, request: requests.PreparedRequest, *arguments: Any, **keywords: Any) -> requests.Response:
        if guard := in_force.get():
            guard.check_url(str(request.url))
        response = super().send(request, *arguments, **keywords)
        if response.is_redirect:
            # requests would read all of a redirect's body into memory, however long it is.
            response.raw.close()
        return response


def download(url: str) -> Source:
    """Fetch `url`. Under a guard, it and every URL that it redirects to must be allowed."""
    # Names reach logs and reports, and passwords and signatures must not.
    name = redact(url)
    name = name if len(name) <= 300 else name[:297] + "..."
    guard = in_force.get()
    if guard is None:
        return Source(name, data=fetch_once(url, partial(_fetch, url, name)))
    data = _fetch(url, name)
    guard.downloaded += len(data)
    return Source(name, data=data)


@dataclass
class _Setback:
    """A failure that may pass: a busy server, or a connection that broke."""

    error: RowError
    most_retries: int
    asked_pause: float = 0


def _fetch(url: str, name: str) -> bytes:
    """Try again after each setback, for as long as `SWIFT_TIMEOUT` allows."""
    timeout = Settings.current().network_timeout
    deadline = time.monotonic() + (timeout or math.inf)
    retries, wait = 0, timeout
    while isinstance(outcome := _try(url, name, wait, timeout), _Setback):
        pause = max(outcome.asked_pause, _FIRST_PAUSE * 2**retries)
        left = deadline - time.monotonic() - pause
        if retries >= outcome.most_retries or left <= 0 or pause > _LONGEST_PAUSE:
            raise outcome.error
        time.sleep(pause)
        retries, wait = retries + 1, timeout and left
    return outcome


def _try(url: str, name: str, wait: float | None, timeout: float | None) -> bytes | _Setback:
    try:
        with _session() as session, session.get(url, timeout=wait, stream=True) as response:
            return _body(response, name, timeout) if response.ok else _refusal(response, name)
    except RowError:
        raise
    except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError) as error:
        unreached = any(isinstance(each, MaxRetryError) for each in error.args)
        failure = _failed(name, str(error).replace(url, name))
        return _Setback(failure, _MOST_RETRIES_UNREACHED if unreached else _MOST_RETRIES)
    except (requests.RequestException, ValueError) as error:
        raise _failed(name, str(error).replace(url, name)) from None


def _refusal(response: requests.Response, name: str) -> _Setback:
    status = response.status_code
    error = RowError("download_failed", f"The server of {name} answered with status {status}.", _REMEDY)
    setback = _Setback(error, _MOST_RETRIES if status in (408, 429) or status >= 500 else 0)
    with suppress(InvalidHeader):
        setback.asked_pause = Retry().get_retry_after(response.raw) or 0
    return setback


def _session() -> requests.Session:
    session = requests.Session()
    for scheme in "http://", "https://":
        session.mount(scheme, _Adapter())
    return session


def _body(response: requests.Response, name: str, timeout: float | None) -> bytes:
    declared = response.headers.get("Content-Length", "")
    _check_size(name, int(declared) if declared.isdecimal() else 0)
    start = time.monotonic()
    body = io.BytesIO()
    for block in response.iter_content(1 << 14):
        body.write(block)
        _check_size(name, body.tell())
        if timeout and time.monotonic() - start > timeout * _TIMEOUTS_PER_BODY:
            raise _failed(name, f"it took over {timeout * _TIMEOUTS_PER_BODY:g} seconds")
    return body.getvalue()


def _check_size(name: str, size: int) -> None:
    if guard := in_force.get():
        guard.check_download(name, size)
    if size > limits.MAX_DOWNLOAD_BYTES:
        raise RowError(
            "too_large",
            f"The download of {name} is over the limit of {limits.MAX_DOWNLOAD_BYTES:,} bytes.",
            "Save the file to disk and give its path.",
        )


def _failed(name: str, reason: str) -> RowError:
    return with_evidence("download_failed", f"The download of {name} failed", reason, _REMEDY)
