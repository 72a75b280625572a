"""Reads a YOLO dataset, as Ultralytics, Darknet, Roboflow, CVAT and Label Studio lay it out.

Each image has a text file with a line for each object: its class's number, and then numbers from 0 to 1.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from swift_ext.convert import files
from swift_ext.convert.labels import Corners, Labelled, Remarks, Shape, bounds, numbers
from swift_ext.data import file_tree
from swift_ext.data.records import Record
from swift_ext.errors import SetupError

NAME_FILES = ("classes.txt", "*.names", "*.labels")
"""Files that list the classes, one on each line."""
IMAGE_FOLDERS = ("images", "JPEGImages")
"""An image's labels are where its path leads with "labels" in place of one of these."""
MARGIN = 0.5
"""How far outside its image a value may lie. Beyond that, it is in pixels or percent."""


@dataclass(frozen=True)
class _Layout:
    """Where a dataset is, and what its configuration says."""

    root: Path
    images_folder: Path | None
    config: Record


def read(source: Path, images_folder: Path | None, remarks: Remarks) -> list[Labelled]:
    """Each image of each split, with its boxes. `source` is the dataset's folder or its YAML file."""
    if source.is_file():
        layout = _Layout(source.parent, images_folder, _yaml(source))
    else:
        layout = _Layout(source, images_folder, _config_in(source))
    names, keypoints = _class_names(layout), _keypoint_values(layout)
    images: dict[str, Labelled] = {}
    label_files, classes = set[Path](), set[str]()
    for split, path in _images(layout, remarks):
        if (place := os.path.abspath(path)) in images:
            remarks.add("images that are listed again, kept only in their first split", path)
            continue
        image = images[place] = Labelled(path, split, in_fractions=True)
        if label_file := _label_file(layout, Path(place)):
            label_files.add(label_file)
            classes |= _read_labels(image, label_file, names, keypoints, remarks)
        else:
            remarks.add("images with no label file, which YOLO takes to hold no object", path)
    _name_unread(layout, label_files, remarks)
    if not label_files:
        raise SetupError(
            f"{source} has no image with a label file, such as images/train/a.jpg with labels/train/a.txt. "
            "If the images are elsewhere, name their folder with --images."
        )
    if str(len(names)) in classes - set(names) and "0" not in classes:
        raise SetupError(
            f"The labels in {layout.root} use the class {len(names)} and never 0, but YOLO counts its {len(names)} "
            "classes from 0, so every name may be off by one. Give the names their numbers in data.yaml: "
            "names: {1: cat, 2: dog}."
        )
    return list(images.values())


def _yaml(path: Path) -> Record:
    def load(text: str) -> object:
        try:
            # Every value stays text, so that classes named no or 007 keep their names.
            return yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(error) from error

    config = files.parse(path, load, "YAML")
    return config if isinstance(config, dict) else {}


def _config_in(folder: Path) -> Record:
    paths = [path for path in file_tree.children(folder) if path.suffix.lower() in (".yaml", ".yml")]
    paths = [path for path in paths if path.stem in ("data", "dataset")] or paths
    configs = {path: config for path in paths if "names" in (config := _yaml(path))}
    if len(configs) > 1:
        raise SetupError(f"{' and '.join(map(str, configs))} each describe a dataset. Name one in place of the folder.")
    return next(iter(configs.values()), {})


def _class_names(layout: _Layout) -> dict[str, str]:
    """Each class's name, by its number as text."""
    given = layout.config.get("names") or _names_in_a_file(layout.root)
    if isinstance(given, list):
        given = {str(number): name for number, name in enumerate(given)}
    if not isinstance(given, dict) or not all(isinstance(name, str) and name.strip() for name in given.values()):
        raise SetupError(f"The names of the classes in {layout.root} are {given!r:.80}. Write: names: [cat, dog].")
    return {number.strip(): name.strip() for number, name in given.items()}


def _names_in_a_file(root: Path) -> list[str]:
    for depth in ("", "*/", "*/*/"):
        for path in (path for pattern in NAME_FILES for path in sorted(root.glob(depth + pattern))):
            if file_tree.is_hidden(path.name):
                continue
            names = _lines(path) or [""]
            if "" in names:
                raise SetupError(f"Line {names.index('') + 1} of {path} is blank. Give each class one line, in order.")
            return names
    raise SetupError(
        f"Nothing in {root} names the classes. Add a data.yaml with names: [cat, dog], or a classes.txt with one name "
        "on each line."
    )


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in str(files.parse(path, str, "text")).rstrip().splitlines()]


def _keypoint_values(layout: _Layout) -> int:
    """How many numbers follow each box in a dataset of poses."""
    try:
        points, axes = numbers(layout.config.get("kpt_shape") or [0, 0])
    except ValueError as error:
        raise SetupError(f"kpt_shape in {layout.root} is not two numbers, such as [17, 3].") from error
    return int(points * axes)


def _images(layout: _Layout, remarks: Remarks) -> Iterator[tuple[str, Path]]:
    """Each image with its split: as the configuration or Darknet's lists say, or else as its folder is named."""
    places = [(split, place) for key, split in files.SPLITS.items() for place in _places(layout, key)]
    if not places:
        top = layout.images_folder or layout.root
        for path in _images_below(top):
            named = (files.SPLITS.get(part.lower()) for part in path.relative_to(top).parts[:-1])
            yield next(filter(None, named), ""), path
    for split, place in places:
        found = _locate(layout, place)
        if found is None:
            remarks.add("splits that are not found, left out", place)
        elif found.is_dir():
            yield from ((split, path) for path in _images_below(found))
        else:
            folders = [layout.images_folder] if layout.images_folder else [found.parent, layout.root]
            paths = files.find_images(filter(None, _lines(found)), folders, remarks)
            yield from ((split, path) for path in paths.values())


def _places(layout: _Layout, key: str) -> list[str]:
    """The folders of images, or the files that list them, for one split."""
    if not layout.config:
        return [f"{key}.txt"] if (layout.root / f"{key}.txt").is_file() else []
    given = layout.config.get(key, [])
    return [str(each) for each in (given if isinstance(given, list) else [given]) if each not in ("", "null", "~")]


def _locate(layout: _Layout, place: str) -> Path | None:
    """A configuration's paths are often another machine's, so the dataset's own folder is tried first."""
    stated_root = layout.root / os.path.expanduser(str(layout.config.get("path", "")))
    # Roboflow writes ../train/images for a folder that is beside the configuration.
    inside = [tail for tail in files.tails(place.rstrip("/\\")) if tail and not tail.startswith(("/", ".."))]
    bases = list(filter(None, [layout.images_folder, layout.root, stated_root]))
    candidates = [base / tail for tail in inside for base in bases]
    if layout.images_folder and inside[-1:] == ["images"]:
        candidates.append(layout.images_folder)
    return next(filter(os.path.exists, [*candidates, stated_root / place]), None)


def _images_below(folder: Path) -> Iterator[Path]:
    return (
        path for path in file_tree.walk(folder) if file_tree.kind_of(path) == "image" and path.suffix.lower() != ".pdf"
    )


def _label_file(layout: _Layout, image: Path) -> Path | None:
    beside = image.with_suffix(".txt")
    candidates = [beside]
    for number, part in enumerate(beside.parts[:-1]):
        if part in IMAGE_FOLDERS:
            candidates.insert(0, Path(*beside.parts[:number], "labels", *beside.parts[number + 1 :]))
    if layout.images_folder and beside.is_relative_to(top := os.path.abspath(layout.images_folder)):
        root = Path(os.path.abspath(layout.root))
        candidates[:0] = [root / "labels" / beside.relative_to(top), root / beside.relative_to(top)]
    return next(filter(os.path.isfile, candidates), None)


def _read_labels(image: Labelled, path: Path, names: dict[str, str], keypoints: int, remarks: Remarks) -> set[str]:
    """Add the file's objects to `image`, and return the classes that it uses."""
    try:
        lines = files.read_text(path).splitlines()
    except (OSError, UnicodeError) as error:
        remarks.add("label files that cannot be read, left out", f"{path}: {error}")
        image.incomplete.add(None)
        return set()
    classes = set()
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        first, *values = line.split()
        classes.add(key := first.removesuffix(".0"))
        try:
            if key not in names:
                raise ValueError(f"the class {first!r:.40} has no name")
            image.shapes.append(Shape(names[key], _corners(numbers(values), keypoints)))
        except ValueError as error:
            remarks.add("lines that cannot be read, left out", f"{path}:{number}: {error}")
            image.incomplete.add(names.get(key))
    return classes


def _corners(values: list[float], keypoints: int) -> Corners:
    """The box for a line's numbers: a centre and a size, or the points of a polygon or of a turned box."""
    # A fifth number is a detector's confidence, or the number of a track.
    is_box = len(values) in (4, 5, 4 + keypoints)
    if not is_box and (keypoints or len(values) < 6 or len(values) % 2):
        raise ValueError(f"{len(values)} numbers are neither a box nor a polygon (for poses, give kpt_shape)")
    used = values[:4] if is_box else values
    if not all(-MARGIN <= value <= 1 + MARGIN for value in used):
        raise ValueError("the numbers do not run from 0 to 1")
    if not is_box:
        return bounds(used)
    x, y, width, height = used
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _name_unread(layout: _Layout, read_files: set[Path], remarks: Remarks) -> None:
    folders = {path.parent for path in read_files}
    root = Path(os.path.abspath(layout.root))
    for path in file_tree.walk(root):
        among_labels = path.parent in folders or "labels" in path.relative_to(root).parts
        is_list = path.name in NAME_FILES or path.stem in files.SPLITS
        if path.suffix == ".txt" and among_labels and not is_list and path not in read_files:
            remarks.add("label files with no image in any split, left out", path)
