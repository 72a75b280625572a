"""The errors that more than one reader raises, worded once."""

from __future__ import annotations

from swift_ext.errors import RowError

_MEND = "Copy or download the file again, or remove the row."


def empty(name: str) -> RowError:
    return RowError("empty_file", f"The file {name} is empty.", _MEND)


def truncated(name: str) -> RowError:
    return RowError("truncated_file", f"The file {name} is truncated: it ends before its content does.", _MEND)


def damaged(name: str, reason: object) -> RowError:
    return RowError("damaged_file", f"The file {name} cannot be decoded: {str(reason).rstrip('. ')}.", _MEND)


def unreadable(name: str, error: OSError) -> RowError:
    if isinstance(error, FileNotFoundError):
        return RowError("missing_file", f"The file {name} does not exist.", "Restore the file, or remove the row.")
    return RowError(
        "unreadable_file",
        f"The file {name} cannot be read: {error.strerror or error}.",
        "Check its permissions and the disk that holds it.",
    )


def not_media(name: str, head: bytes, wanted: str) -> RowError:
    """`head` is the start of the file, and `wanted` is "an image" or "a video"."""
    text = head.lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return RowError("not_media", f"The file {name} is a Git LFS pointer, not {wanted}.", "Run `git lfs pull`.")
    if text.startswith((b"<!doctype html", b"<html")):
        return RowError("not_media", f"The file {name} is a web page, not {wanted}.", _MEND)
    return RowError(
        "not_media",
        f"The file {name} is not {wanted} in a supported format: it starts with {head[:16]!r}.",
        "Convert it to a common format such as JPEG, PNG or MP4, or remove the row.",
    )


def too_many_pixels(name: str, size: tuple[int, int] | None, limit: int) -> RowError:
    found = f"is {size[0]} x {size[1]} pixels," if size else "is"
    return RowError(
        "too_large", f"The picture in {name} {found} over the limit of {limit:,} pixels.", "Save it at a smaller size."
    )


def bad_time_span(name: str, fault: str) -> RowError:
    return RowError(
        "bad_time_span",
        f"The time span of the video {name} {fault}.",
        "Give a start and a later end within the video, as numbers of seconds from its first frame.",
    )
