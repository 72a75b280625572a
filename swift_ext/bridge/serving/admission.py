"""Decides which media a server's client may have opened, by ms-swift's rules and our limits."""

from __future__ import annotations

import asyncio
import ipaddress
import threading
import weakref

from swift.infer_engine import InferRequest
from swift.utils import SafeMediaPath, SafeUrlFetcher

from swift_ext.bridge.templates.encoded import Encoded
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.errors import RowError
from swift_ext.media.guard import Guard
from swift_ext.settings import Settings


class ServerGuard(Guard):
    """`SWIFT_MEDIA_ALLOWED_DIRS` and the guard on URLs, as ms-swift applies them. No folders allow no file."""

    def allows_path(self, path: str) -> bool:
        if not Settings.read().text("SWIFT_MEDIA_ALLOWED_DIRS"):
            return False
        try:
            SafeMediaPath.check(path)
        except ValueError:
            return False
        return True

    def check_url(self, url: str, address: str | None = None) -> None:
        try:
            if address is None:
                SafeUrlFetcher.check_url(url)
            else:
                hosts_are_listed = SafeUrlFetcher._get_allowed_hosts() is not None
                SafeUrlFetcher._check_ip(url, ipaddress.ip_address(address), allow_internal=hosts_are_listed)
        except ValueError as error:
            raise RowError("forbidden_url", str(error), "The media can be sent as a data: URI instead.") from None


class Admission:
    """Makes a template plan each request under a guard. Every backend encodes with it, and planning finds all media."""

    def __init__(self, template: MediaTemplate, settings: Settings) -> None:
        self._limits = settings.max_image_pixels, settings.max_request_pixels
        self._max_download_bytes = max(SafeUrlFetcher._max_download_size(), 0)
        self._planned: dict[int, Encoded] = {}
        self._tokenizing = threading.RLock()
        self._unguarded_plan, self._unlocked_tokenize = template.plan, template._tokenize
        template.plan, template._tokenize = self._plan, self._tokenize  # type: ignore[method-assign]

    async def plan_ahead(self, request: InferRequest) -> None:
        """Plan in a thread of its own, for an engine that would plan in the one that generates for everybody.

        A refusal then waits for no other request, and no other request waits for a download.
        """
        self._planned[id(request)] = await asyncio.to_thread(self._plan, request, return_template_inputs=True)
        weakref.finalize(request, self._planned.pop, id(request), None)

    def _plan(self, row: object, **options: bool) -> Encoded:
        if (planned := self._planned.pop(id(row), None)) is not None:
            return planned
        with ServerGuard(*self._limits, self._max_download_bytes).enforced():
            return self._unguarded_plan(row, **options)

    def _tokenize(self, context: str, **options: object) -> list[int]:
        """One text at a time, so that requests that are each within the limit cannot add up to far more memory."""
        with self._tokenizing:
            return self._unlocked_tokenize(context, **options)
