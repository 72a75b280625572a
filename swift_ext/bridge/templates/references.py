"""A row's right answers as one model would write them, since each family has its own notation for boxes."""

from __future__ import annotations

import copy

from swift_ext import media
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data import rules
from swift_ext.data.entries import MediaEntry, as_list
from swift_ext.data.form import check_form
from swift_ext.data.planning import MediaPlanner
from swift_ext.data.records import Record, folder_of
from swift_ext.metrics.objects import Notation
from swift_ext.metrics.reference import Reference
from swift_ext.settings import Settings


def find_media(template: MediaTemplate | None, row: Record, value: object) -> media.Source:
    """The file that `value`, one of the row's images, videos or frames, names. It is found as in training."""
    root = template.root_image_dir if template else Settings.current().media_root
    return media.resolve(MediaEntry.of(value).file, root, beside=folder_of(row))


def notation_of(template: MediaTemplate | None, row: Record) -> Notation:
    """How `template` writes the boxes of `row`, from its images' headers. With None, boxes run from 0 to 1000."""
    images = as_list(row.get("images"))
    if template is None:
        headers = (media.image_header(find_media(None, row, value)) for value in images)
        return Notation([(header.width, header.height) for header in headers])
    options = row.get("chat_template_kwargs") or {}
    plans = MediaPlanner(template.preparer, template.root_image_dir, folder_of(row), options).plan(images, ())["image"]
    return Notation(
        [plan.original for plan in plans],
        [plan.sizes[0] for plan in plans] if template.norm_bbox == "none" else (),
        lambda corners: "".join(template.replace_bbox(corners, 0, None)),
        lambda name: "".join(template.replace_ref(name, 0, None)),
    )


def reference_of(template: MediaTemplate | None, row: Record, *, reply_first: bool = False) -> Reference:
    """What the row says is right. Its images are opened only if their sizes bear on that."""
    with MediaTemplate.adding_origin(row):
        check_form(row)
        if row.get("objects"):
            notation, objects = notation_of(template, row), copy.deepcopy(row["objects"])
            rules.check_objects(objects, row.get("messages") or [], notation.sizes)
            return Reference.of({**row, "objects": objects}, notation, reply_first=reply_first)
        reference = Reference.of(row, reply_first=reply_first)
        if reference.points and template and template.norm_bbox == "none":
            # How near a point must be depends on the size of the resized image.
            return Reference.of(row, notation_of(template, row), reply_first=reply_first)
        return reference


def scored_reference(template: MediaTemplate | None, row: Record) -> Reference:
    """Like `reference_of`, but the last reply comes before a `solution`, which may be a whole derivation."""
    return reference_of(template, row, reply_first=True)
