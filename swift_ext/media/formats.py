"""Tell a file's format from its first bytes. Extensions play no part."""

from __future__ import annotations

import re

HEAD_BYTES = 256

IMAGE_FORMATS = frozenset({"JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF", "HEIC", "PPM", "JPEG2000", "PDF"})

# Each with FFmpeg's name for its demuxer. None of these is a playlist.
VIDEO_FORMATS = {
    "MP4": "mov",
    "MKV": "matroska",
    "GIF": "gif",
    "AVI": "avi",
    "FLV": "flv",
    "WMV": "asf",
    "OGG": "ogg",
    "MPEG-PS": "mpeg",
    "MPEG-TS": "mpegts",
}

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00\x00\x00",
    "PPM": rb"P[1-6]\s+[#\d]",
    "JPEG2000": rb"\xff\x4f\xff\x51|\x00\x00\x00\x0cjP  ",
    "MP4": rb"....(ftyp|moov|mdat)|\x00...(wide|free|skip)",
    "MKV": rb"\x1a\x45\xdf\xa3",
    "AVI": rb"RIFF....AVI ",
    "FLV": rb"FLV\x01",
    "WMV": rb"\x30\x26\xb2\x75",
    "OGG": rb"OggS",
    "MPEG-PS": rb"\x00\x00\x01\xba",
    "MPEG-TS": rb"G[\x00\x40\x60].{186}G|....G[\x00\x40\x60].{190}G",
    # Mail and web servers leave a few bytes before it, which viewers pass over.
    "PDF": rb".{0,200}?%PDF-\d",
}
_PATTERNS = {name: re.compile(signature, re.DOTALL) for name, signature in _SIGNATURES.items()}


def sniff(head: bytes) -> str | None:
    """The format of a file whose first `HEAD_BYTES` are `head`. MP4 covers MOV, and MKV covers WebM."""
    if head[4:8] == b"ftyp":
        # AVIF and HEIC share MP4's container, and differ in the brands that they list.
        brands = {head[at : at + 4] for at in range(8, min(int.from_bytes(head[:4], "big"), len(head)), 4)}
        if brands & {b"avif", b"avis"}:
            return "AVIF"
        if brands & {b"heic", b"heix", b"mif1", b"msf1"}:
            return "HEIC"
    return next((name for name, pattern in _PATTERNS.items() if pattern.match(head)), None)
