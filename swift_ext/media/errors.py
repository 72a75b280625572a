"""The errors that more than one reader raises, worded once."""

from __future__ import annotations

from swift_ext.errors import Facts, RowError

_MEND = "Copy or download the file again, or remove the row."

_REMEDIES_FOR_CLIENTS = {
    "not_media": "Send an image or video in a common format such as JPEG, PNG or MP4.",
    "damaged_file": "Send a sound copy of the file.",
    "download_failed": "Check the URL, or send the media as a data: URI.",
}


def with_evidence(cause: str, fault: str, evidence: object, remedy: str) -> RowError:
    """An error whose `evidence` comes from a file or a server, or from a library that may quote them."""
    return RowError(cause, f"{fault}: {str(evidence).rstrip('. ')}.", remedy, facts=Facts(public_detail=f"{fault}."))


def empty(name: str) -> RowError:
    return RowError("empty_file", f"The file {name} is empty.", _MEND)


def truncated(name: str) -> RowError:
    return RowError("truncated_file", f"The file {name} is truncated: it ends before its content does.", _MEND)


def damaged(name: str, reason: object) -> RowError:
    return with_evidence("damaged_file", f"The file {name} cannot be decoded", reason, _MEND)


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
    text, fault = head.lstrip().lower(), f"The file {name} is not {wanted} in a supported format"
    if text.startswith(b"version https://git-lfs"):
        return with_evidence("not_media", fault, "it is a Git LFS pointer", "Run `git lfs pull`.")
    if text.startswith((b"<!doctype html", b"<html")):
        return with_evidence("not_media", fault, "it is a web page", _MEND)
    return RowError(
        "not_media", f"{fault}.", "Convert it to a common format such as JPEG, PNG or MP4, or remove the row."
    )


def too_many_pixels(name: str, size: tuple[int, int] | None, limit: int) -> RowError:
    found = f"is {size[0]} x {size[1]} pixels," if size else "is"
    return RowError(
        "too_large", f"The picture in {name} {found} over the limit of {limit:,} pixels.", "Save it at a smaller size."
    )


def too_many_pages(name: str, limit: int) -> RowError:
    return RowError("too_large", f"The file {name} has over the limit of {limit:,} pages.", "Split it.")


def bad_page(detail: str, remedy: str) -> RowError:
    return RowError("bad_page", detail, remedy)


def bad_time_span(name: str, fault: str) -> RowError:
    return RowError(
        "bad_time_span",
        f"The time span of the video {name} {fault}.",
        "Give a start and a later end within the video, as numbers of seconds from its first frame.",
    )


def without_content(error: RowError) -> RowError:
    """The error as a server's client may see it, with nothing that was read from a file."""
    remedy = _REMEDIES_FOR_CLIENTS.get(error.cause, error.remedy)
    return RowError(error.cause, error.facts.public_detail or error.detail, remedy)
