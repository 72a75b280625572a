"""Reads a COCO annotation file, as COCO, LVIS, CVAT, FiftyOne, Label Studio and Roboflow write it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from swift_ext.convert import files
from swift_ext.convert.labels import Corners, Labelled, Remarks, Shape, bounds, numbers, rotated, size_of
from swift_ext.data.records import Record, describe
from swift_ext.errors import SetupError

SECTIONS = ("images", "categories", "annotations")
SLACK = 1.01
"""How far rounding takes a box that runs from 0 to 1."""


def read(source: Path, images_folder: Path | None, remarks: Remarks) -> list[Labelled]:
    """Each image that the file lists and that is found, with its boxes."""
    coco = _sections(source)
    categories = _category_names(source, coco["categories"])
    listed = _by_id(source, "images", coco["images"])
    images = _find(source, listed, images_folder, remarks)
    for key, image in images.items():
        for category in _as_list(listed[key].get("not_exhaustive_category_ids")):
            image.incomplete.add(categories.get(_key(category)))
    for where, annotation in _annotations(coco["annotations"]):
        key = _key(annotation.get("image_id"))
        if key not in listed:
            remarks.add("annotations of an image that the file does not list, left out", f"{where}: image_id {key}")
        elif key in images:
            _add(images[key], annotation, categories.get(_key(annotation.get("category_id"))), where, remarks)
    distinct = list({id(image): image for image in images.values()}.values())
    _notice_fractions(source, distinct, remarks)
    return distinct


def _sections(source: Path) -> dict[str, list[Record]]:
    coco = files.parse(source, json.loads, "JSON")
    sections = {}
    for section in SECTIONS:
        items = coco.get(section) if isinstance(coco, dict) else None
        if not isinstance(items, list):
            raise SetupError(f'{source} is no COCO file of boxes: it has no list "{section}".')
        for number, item in enumerate(items, 1):
            if not isinstance(item, dict):
                raise SetupError(f"{source}: item {number} of {section} is {describe(item)}. It must be an object.")
        sections[section] = items
    return sections


def _key(value: object) -> str:
    """An id, whether it is written as 1, 1.0 or "1"."""
    return str(value).strip().removesuffix(".0")


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _by_id(source: Path, section: str, items: list[Record]) -> dict[str, Record]:
    found: dict[str, Record] = {}
    for number, item in enumerate(items, 1):
        if item.get("id") is None:
            raise SetupError(f"{source}: item {number} of {section} is {describe(item)}. It needs an id.")
        if found.setdefault(_key(item["id"]), item) != item:
            raise SetupError(f"{source}: two {section} have the id {item['id']!r}. Give each its own.")
    return found


def _category_names(source: Path, items: list[Record]) -> dict[str, str]:
    names = {}
    for key, category in _by_id(source, "categories", items).items():
        name = category.get("name")
        if not isinstance(name, str | int | float) or not str(name).strip():
            raise SetupError(f"{source}: the category with the id {key} needs a name.")
        names[key] = str(name).strip()
    return names


def _find(source: Path, listed: dict[str, Record], folder: Path | None, remarks: Remarks) -> dict[str, Labelled]:
    """The images by id. Ids that name one file share one `Labelled`, so that its rows list all its objects."""
    names = {}
    for key, item in listed.items():
        name = item.get("file_name", item.get("coco_url"))
        if name is None:
            remarks.add("images with no file_name, left out", f"id {key}")
        else:
            names[key] = str(name)
    # COCO keeps the images of annotations/instances_train2017.json in train2017.
    folders = [folder] if folder else files.folders_near(source, source.stem.rpartition("_")[2])
    paths = files.find_images(names.values(), folders, remarks)
    images, by_file = {}, dict[object, Labelled]()
    for key, name in names.items():
        if name not in paths:
            continue
        size = size_of(listed[key].get("width"), listed[key].get("height"))
        if (paths[name], size) in by_file:
            remarks.add("images listed again, whose boxes are put together", name)
        images[key] = by_file.setdefault((paths[name], size), Labelled(paths[name], listed_size=size))
    return images


def _annotations(items: list[Record]) -> Iterator[tuple[str, Record]]:
    """Each object, with words for its place. A panoptic file lists an image's objects within one annotation."""
    for number, item in enumerate(items, 1):
        segments = [each for each in _as_list(item.get("segments_info")) if isinstance(each, dict)]
        for segment in segments or [item]:
            yield f"annotation {number}", {"image_id": item.get("image_id"), **segment}


def _add(image: Labelled, annotation: Record, category: str | None, where: str, remarks: Remarks) -> None:
    where = f"{image.file}, {where}"
    attributes = annotation.get("attributes")
    attributes = attributes if isinstance(attributes, dict) else {}
    # CVAT gives every shape the attribute "occluded", and marks each mask as a crowd only because it is a mask.
    is_cvat_mask = "occluded" in attributes and isinstance(annotation.get("segmentation"), dict)
    is_crowd = attributes.get("is_crowd") if is_cvat_mask else annotation.get("iscrowd")
    if category is None:
        remarks.add("boxes of a category that the file does not list, left out", where)
    elif _is_set(is_crowd) or _is_set(annotation.get("ignore")):
        remarks.add("crowd boxes, left out", where)
    else:
        try:
            image.shapes.append(Shape(category, _corners(annotation, attributes)))
            return
        except ValueError as error:
            remarks.add("annotations with no box that can be read, left out", f"{where}: {error}")
    image.incomplete.add(category)


def _is_set(flag: object) -> bool:
    return _key(flag).lower() not in ("0", "false", "no", "none", "")


def _corners(annotation: Record, attributes: Record) -> Corners:
    box, outline = numbers(annotation.get("bbox") or []), annotation.get("segmentation")
    if not any(box) and outline and isinstance(outline, list):
        polygons = outline if isinstance(outline[0], list) else [outline]
        return bounds(list(chain.from_iterable(map(numbers, polygons))))
    if len(box) != 4:
        raise ValueError(f"the bbox {annotation.get('bbox')!r:.60} is not [x, y, width, height]")
    x, y, width, height = box
    corners = bounds([x, y, x + width, y + height])
    if outline:
        return corners  # It is the outline's own box, whatever turned the outline.
    (degrees,) = numbers([attributes.get("rotation") or 0])
    return rotated(corners, degrees, (x + width / 2, y + height / 2))


def _notice_fractions(source: Path, images: list[Labelled], remarks: Remarks) -> None:
    """Some scripts write boxes from 0 to 1. As pixels, all of them would lie in the image's first corner."""
    furthest = max((max(shape.corners) for image in images for shape in image.shapes), default=0)
    if 0 < furthest <= SLACK:
        remarks.add("files whose boxes run from 0 to 1, scaled to their images", source)
        for image in images:
            image.in_fractions = True
    elif SLACK < furthest < 2:
        raise SetupError(
            f"{source}: the boxes are not in pixels, and as [x, y, width, height] from 0 to 1 they leave their images. "
            "They may be centres or corners. Write them as [x, y, width, height] in pixels."
        )
