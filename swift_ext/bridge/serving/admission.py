"""Decides which media a server's client may have opened, by ms-swift's rules and our limits."""

from __future__ import annotations

import ipaddress

from swift.utils import SafeMediaPath, SafeUrlFetcher

from swift_ext.errors import RowError
from swift_ext.media.guard import Guard
from swift_ext.settings import Settings


class ServerGuard(Guard):
    """`SWIFT_MEDIA_ALLOWED_DIRS` and the guard on URLs, as ms-swift applies them. No folders allow no file."""

    @classmethod
    def of(cls, settings: Settings) -> ServerGuard:
        """A guard for one conversation."""
        return cls(settings.max_image_pixels, settings.max_request_pixels, max(SafeUrlFetcher._max_download_size(), 0))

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
