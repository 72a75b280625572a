"""Images and video as people save them: where they are, how large they are, and their pixels.

Nothing here knows a model. Every fault in a file is a `RowError` that names it.
"""

from swift_ext.media.files import change_stamp, digest
from swift_ext.media.image.read import ImageHeader, image_header, page_count, read_image
from swift_ext.media.kept import keeping_downloads
from swift_ext.media.limits import MAX_LISTED_FRAMES, MAX_MEDIA_PER_ROW
from swift_ext.media.locate import ambiguity, resolve
from swift_ext.media.source import Source
from swift_ext.media.video.read import VideoHeader, collect_warnings, read_frames, video_header
from swift_ext.media.video.span import first_time

__all__ = [
    "MAX_LISTED_FRAMES",
    "MAX_MEDIA_PER_ROW",
    "ImageHeader",
    "Source",
    "VideoHeader",
    "ambiguity",
    "change_stamp",
    "collect_warnings",
    "digest",
    "first_time",
    "image_header",
    "page_count",
    "keeping_downloads",
    "read_frames",
    "read_image",
    "resolve",
    "video_header",
]
