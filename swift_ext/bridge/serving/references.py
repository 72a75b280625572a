"""A row's right answers as one model would write them, since each family has its own notation for boxes."""

from __future__ import annotations

import copy
from dataclasses import replace

from swift.utils import get_env_args

from swift_ext import media
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data import rules
from swift_ext.data.entries import Entry, as_list
from swift_ext.data.planning import MediaPlanner
from swift_ext.data.records import Record, folder_of
from swift_ext.metrics.reference import Notation, Reference


def find_media(template: MediaTemplate | None, row: Record, value: object) -> media.Source:
    """The file that `value`, one of the row's images, videos or frames, names. It is found as in training."""
    root = template.root_image_dir if template else get_env_args("ROOT_IMAGE_DIR", str, None)
    return media.resolve(Entry.of(value).file, root, beside=folder_of(row))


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


def reference_of(template: MediaTemplate | None, row: Record) -> Reference:
    """What the row says is right. Its images are opened only if it has `objects`."""
    with MediaTemplate.naming(row):
        if not row.get("objects"):
            return Reference.of(row)
        notation, objects = notation_of(template, row), copy.deepcopy(row["objects"])
        rules.check_objects(objects, row.get("messages") or [], notation.sizes)
        return Reference.of({**row, "objects": objects}, notation)


def scored_reference(template: MediaTemplate | None, row: Record) -> Reference:
    """Like `reference_of`, but the last reply comes before a `solution`, which may be a whole derivation."""
    messages = row.get("messages")
    replied = messages and messages[-1].get("role") == "assistant"
    reference = reference_of(template, {**row, "solution": None} if replied else row)
    return replace(reference, row=row)
