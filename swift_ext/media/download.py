"""Fetch a URL into memory, within limits of size and time."""

from __future__ import annotations

import io
import re
import time

import requests
from requests.adapters import HTTPAdapter, Retry

from swift_ext.errors import RowError
from swift_ext.media import limits
from swift_ext.media.source import Source
from swift_ext.settings import Settings

# The same retries as ms-swift.
_RETRY = Retry(total=3, backoff_factor=1, allowed_methods=["GET"])

# A server that keeps trickling never trips the timeout, so the whole body gets this many of them.
_TIMEOUTS_PER_BODY = 30


def download(url: str) -> Source:
    # Names reach logs and reports, and passwords must not.
    name = re.sub(r"//[^/?#]*@", "//", url, count=1)
    name = name if len(name) <= 300 else name[:297] + "..."
    timeout = Settings.read().network_timeout
    try:
        with requests.Session() as session:
            for scheme in "http://", "https://":
                session.mount(scheme, HTTPAdapter(max_retries=_RETRY))
            with session.get(url, timeout=timeout, stream=True) as response:
                if not response.ok:
                    raise _failed(name, f"the server answered {response.status_code} {response.reason}")
                return Source(name, data=_body(response, name, timeout))
    except RowError:
        raise
    except (requests.RequestException, ValueError) as error:
        raise _failed(name, str(error).replace(url, name)) from None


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
    if size > limits.MAX_DOWNLOAD_BYTES:
        raise RowError(
            "too_large",
            f"The download of {name} is over the limit of {limits.MAX_DOWNLOAD_BYTES:,} bytes.",
            "Save the file to disk and give its path.",
        )


def _failed(name: str, reason: str) -> RowError:
    return RowError(
        "download_failed",
        f"The download of {name} failed: {reason.rstrip('. ')}.",
        "Check the URL, raise SWIFT_TIMEOUT for a slow server, or save the file to disk and give its path.",
    )
