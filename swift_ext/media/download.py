"""Fetch a URL into memory, within limits of size and time."""

from __future__ import annotations

import io
import socket
import time
from contextlib import ExitStack
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection

from swift_ext.errors import RowError
from swift_ext.media import limits
from swift_ext.media.guard import in_force
from swift_ext.media.source import Source
from swift_ext.redaction import redact
from swift_ext.settings import Settings

# The same retries as ms-swift.
_RETRY = Retry(total=3, backoff_factor=1, allowed_methods=["GET"])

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
        super().__init__(max_retries=_RETRY)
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
    timeout = Settings.read().network_timeout
    try:
        with _session() as session, session.get(url, timeout=timeout, stream=True) as response:
            if not response.ok:
                raise RowError(
                    "download_failed", f"The server of {name} answered with status {response.status_code}.", _REMEDY
                )
            data = _body(response, name, timeout)
    except RowError:
        raise
    except (requests.RequestException, ValueError) as error:
        raise _failed(name, str(error).replace(url, name)) from None
    if guard := in_force.get():
        guard.downloaded += len(data)
    return Source(name, data=data)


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
    return RowError("download_failed", f"The download of {name} failed: {reason.rstrip('. ')}.", _REMEDY)
