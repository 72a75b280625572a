"""Reads Label Studio's JSON and JSON-MIN exports.

A task holds an image, and annotations of it. An annotation is a list of results. Those that share an id describe one
region, in percent of the image, and the others answer for the image as a whole.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from swift_ext.convert import files
from swift_ext.convert.brush import painted_box
from swift_ext.convert.labels import (
    Answer,
    Corners,
    Labelled,
    Remarks,
    Shape,
    bounds,
    numbers,
    rotated,
    scaled,
    size_of,
)
from swift_ext.data import file_tree, readers
from swift_ext.data.records import FileError, Record, own_columns
from swift_ext.errors import RowError, SetupError
from swift_ext.geometry.plan import Size

GEOMETRY = ("x", "points", "rle", "vertices", "sequence", "imageDataURL")
"""A result whose value has one of these keys describes a region."""
ANSWERS = ("choices", "taxonomy", "text", "number", "rating", "datetime")
MEDIA_KEYS = ("image", "img", "image_url", "ocr", "captioning", "video")
QUESTION_KEYS = ("question", "prompt", "query", "instruction")
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
"""What Label Studio puts before the name of an uploaded file."""


def read(source: Path, images_folder: Path | None, remarks: Remarks) -> list[Labelled]:
    """Each annotated task whose image is found, with its boxes and answers."""
    annotated = []
    for where, task in _tasks(source, remarks):
        try:
            results = _chosen_results(task, where, remarks)
            if results is not None and (name := _media_name(task["data"], where, remarks)):
                annotated.append((where, task["data"], name, results))
        except (AttributeError, LookupError, TypeError) as error:
            remarks.add("tasks that are not in Label Studio's form, left out", f"{where}: {error!r}")
    names = [name for _, _, name, _ in annotated]
    folders = [images_folder] if images_folder else files.folders_near(source)
    paths = files.find_images(filter(_is_local, names), folders, remarks, _spellings)
    paths |= files.find_images([name for name in names if not _is_local(name)], folders, Remarks(), _spellings)
    images = []
    for where, data, name, results in annotated:
        if name in paths or not _is_local(name):
            image = Labelled(paths.get(name, name), in_fractions=True)
            _add_results(image, results, where, remarks)
            image.question = _question(data, name, image, remarks)
            images.append(image)
    return images


def _tasks(source: Path, remarks: Remarks) -> Iterator[tuple[str, Record]]:
    """Each task in the form of the full export, with words for its place."""
    if source.suffix.lower() in (".csv", ".tsv"):
        raise SetupError(f"{source} does not say which columns are labels. Export the project as JSON.")
    brief: dict[str, Record] = {}
    try:
        for number, record in enumerate(readers.read(str(source)), 1):
            if isinstance(record, RowError):
                remarks.add("tasks that cannot be read, left out", record)
            elif isinstance(record.get("data"), dict):
                yield f"task {record.get('id', number)}", record
            elif "id" in record and "annotator" in record:
                data, annotation = _expanded(own_columns(record))
                task = brief.setdefault(f"task {record['id']}", {"data": data, "annotations": []})
                task["annotations"].append(annotation)
            else:
                remarks.add('records that have no "data", and so are no tasks, left out', f"record {number}")
    except FileError as error:
        raise SetupError(f"{source} is no export of Label Studio: {error.message}") from error
    yield from brief.items()


def _expanded(record: Record) -> tuple[Record, Record]:
    """A task's data and one annotation, from JSON-MIN, which writes the data, "id", the labels and then "annotator"."""
    keys = list(record)
    labels = keys[keys.index("id") + 1 : keys.index("annotator")]
    # Data that has an "id" of its own goes on after it.
    labels = [key for key in labels if key not in (*MEDIA_KEYS, *QUESTION_KEYS) and not _names_media(record[key])]
    data = {key: record[key] for key in keys[: keys.index("annotator")] if key not in (*labels, "id")}
    results = []
    for key in labels:
        for value in record[key] if isinstance(record[key], list) else [record[key]]:
            if isinstance(value, dict):
                sizes = {name: value.get(name) for name in ("original_width", "original_height")}
                results.append({"from_name": key, "value": value, **sizes})
            elif not isinstance(record[key], list):
                results.append({"from_name": key, "value": {"choices": [value]}})
            else:
                results.append({"from_name": key, "value": {"text of a region": value}})
    return data, {"result": results, "updated_at": record.get("updated_at")}


def _chosen_results(task: Record, where: str, remarks: Remarks) -> list[Record] | None:
    """The results of the task's ground truth, or else of its latest annotation."""
    done = [each for each in task.get("annotations") or task.get("completions") or [] if not each.get("was_cancelled")]
    if not done:
        remarks.add("tasks that were skipped or have no annotation (predictions are not used), left out", where)
        return None
    done = [each for each in done if each.get("ground_truth")] or done
    latest = max(reversed(done), key=lambda each: str(each.get("updated_at") or each.get("created_at") or ""))
    values = [[result.get("value", {}).items() for result in each["result"]] for each in (latest, *done)]
    if any(each != values[0] for each in values):
        remarks.add(
            "tasks whose annotations differ and have no single ground truth, of which the latest is used", where
        )
    return list(latest["result"])


def _names_media(value: object) -> bool:
    return isinstance(value, str) and file_tree.kind_of(_spellings(value)[0]) in ("image", "video")


def _media_name(data: Record, where: str, remarks: Remarks) -> str | None:
    names = [data[key] for key in MEDIA_KEYS if isinstance(data.get(key), str)]
    names = names or list(filter(_names_media, data.values()))
    if len(set(names)) == 1:
        return str(names[0])
    remarks.add("tasks that have not just one image or video, left out", where)
    return None


def _is_local(name: str) -> bool:
    """Whether only a local copy will do. Label Studio's own server, and a bucket, ask for a login."""
    return not re.match("https?://", name) or bool(re.search(r"/data/(upload|local-files)/", name))


def _spellings(name: str) -> list[str]:
    """The local paths for one of Label Studio's: /data/upload/3/1a2b3c4d-a.jpg, /data/local-files/?d=a.jpg, a URL."""
    paths = [name, unquote(name)]
    if re.match(r"/data/|\w+://[^\[\]]*$", name):
        parts = urlsplit(name)
        paths = parse_qs(parts.query.replace("+", "%2B")).get("d") or [unquote(parts.path), parts.path]
    found = [tail for path in dict.fromkeys(paths) for tail in files.tails(path)]
    return [*found, UPLOAD_PREFIX.sub("", files.tails(paths[0])[-1]) if "upload/" in name else found[-1]]


def _add_results(image: Labelled, results: list[Record], where: str, remarks: Remarks) -> None:
    regions: dict[str, list[Record]] = defaultdict(list)
    for number, result in enumerate(results):
        value = result.get("value", {})
        if not set(value).isdisjoint(GEOMETRY):
            regions[str(result.get("id") or number)].append(value)
            image.listed_size = image.listed_size or size_of(
                result.get("original_width"), result.get("original_height")
            )
        elif answer := _answer(value):
            image.answers[str(result.get("from_name"))] = answer
        else:
            remarks.add("results that are neither regions nor answers, not used", result.get("type") or where)
    for values in regions.values():
        _add_region(image, values, where, remarks)


def _answer(value: Record) -> Answer:
    given: object = next((value[key] for key in ANSWERS if key in value), [])
    # A choice in a taxonomy is the path to it.
    items = given if isinstance(given, list) else [given]
    texts = [" > ".join(map(str, item)) if isinstance(item, list) else str(item) for item in items]
    return texts[0] if len(texts) == 1 else texts


def _add_region(image: Labelled, values: list[Record], where: str, remarks: Remarks) -> None:
    labels = [value[key] for value in values for key in value if key.endswith("labels")]
    categories = [str(name).strip() for names in labels if isinstance(names, list) for name in names]
    if any(key in value for value in values for key in ANSWERS):
        remarks.add("regions with a text or a choice of their own, which is not used", where)
    try:
        if not categories:
            raise ValueError("it has no label")
        corners = _corners(values[0], image.listed_size)
    except (LookupError, TypeError, ValueError) as error:
        remarks.add("regions that cannot be read, left out", f"{where}: {error}")
        image.incomplete.update(categories or [None])
    else:
        image.shapes += [Shape(category, corners) for category in categories]


def _corners(value: Record, size: Size | None) -> Corners:
    """A region's box, or its point, from 0 to 1."""
    (degrees,) = numbers([value.get("rotation") or 0])
    if size is None and (degrees or "rle" in value):
        raise ValueError("it is turned or painted, and has no original_width and original_height")
    # An angle holds in pixels, and not in percent of two different sides.
    width, height = size or (1, 1)

    def pixels(*keys: str) -> Corners:
        return scaled(tuple(numbers([value.get(key) for key in keys])), width / 100, height / 100)

    if "rle" in value:
        box = painted_box(bytes(list(value["rle"])), (int(width), int(height)))
    elif "points" in value:
        box = scaled(bounds([each for point in value["points"] for each in numbers(point)]), width / 100, height / 100)
    elif "radiusX" in value:
        x, y, across, down = pixels("x", "y", "radiusX", "radiusY")
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        across, down = math.hypot(across * cos, down * sin), math.hypot(across * sin, down * cos)
        box = x - across, y - down, x + across, y + down
    elif "height" in value:
        x, y, across, down = pixels("x", "y", "width", "height")
        box = rotated(bounds([x, y, x + across, y + down]), degrees, (x, y))
    elif "x" in value:
        box = pixels("x", "y")
    else:
        raise ValueError("it is no rectangle, ellipse, polygon, point or brush mask")
    return scaled(box, 1 / width, 1 / height)


def _question(data: Record, name: str, image: Labelled, remarks: Remarks) -> str:
    """The task's own question, if it has one. Other data may be what the answers depend on, so it is named."""
    asked = next((key for key in data if key.lower() in QUESTION_KEYS and isinstance(data[key], str)), None)
    for key, value in data.items():
        if image.answers and key != asked and value != name:
            remarks.add("values in the data of answered tasks, not used", key)
    return str(data[asked]) if asked else ""
