"""`swift-ext convert coco`, and what all formats share: sizes, EXIF turns and complete lists."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from swift_ext import cli, media

BOLT, DOG = ("bolt", [2, 2, 12, 12]), ("dog", [10, 20, 40, 64])
LIGHT = ("traffic light", [1.5, 2, 31.5, 42])


@pytest.mark.parametrize(
    ("file", "boxes", "remark"),
    [
        ("coco_other_size.json", [("dog", [640, 480, 1280, 960])], "scaled"),
        ("coco/cvat-masks/annotations/instances_default.json", [(*BOLT, [30, 20, 40, 30], [60, 40, 70, 50])], ""),
        ("coco/cvat-rotated/annotations/instances_default.json", [("bolt", [44, 7, 52, 57])], ""),
        ("coco/phone-photo/result.json", [("bolt", [30, 200, 150, 380], [200, 320, 260, 380])], "EXIF"),
        ("coco/fiftyone/labels.json", [BOLT], ""),
        ("coco/windows/result.json", [BOLT], ""),
        ("coco/text-numbers/_annotations.coco.json", [("bolt", [2, 2, 12.5, 12])], ""),
        ("coco/odd/normalised.json", [(name, [6.4, 12.8, 25.6, 38.4]) for name in (LIGHT[0], "dog")], "0 to 1"),
        ("coco/odd/iscrowd_text.json", [LIGHT, DOG], "cut"),
        ("coco/odd/float_id.json", [LIGHT, DOG], "cut"),
        ("coco/odd/polygon_only.json", [(LIGHT[0], [1, 2, 30, 40]), DOG], "cut"),
        ("coco/odd/number_name.json", [DOG], "left out: 1\n  7\n"),
    ],
)
def test_files_as_tools_write_them(convert, cases, file, boxes, remark):
    done = convert("coco", cases / file)
    assert done.boxes == boxes
    assert remark in done.err and bool(remark) == bool(done.err)
    assert all(Path("out", row["images"][0]).is_file() for row in done.rows)


def coco(images, *annotations):
    """`images` are (name, width, height), and `annotations` (image's number, category, bbox, other keys)."""
    content = {
        "images": [{"id": n, "file_name": name, "width": w, "height": h} for n, (name, w, h) in enumerate(images)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "café"}],
        "annotations": [
            {"image_id": image, "category_id": category, "bbox": box, **dict(*rest)}
            for image, category, box, *rest in annotations
        ],
    }
    Path("coco.json").write_text(json.dumps(content))
    return "coco.json"


def photo(name, size=(200, 100), orientation=1, painted=(0, 0, 0, 0)):
    picture, exif = Image.new("L", size), Image.Exif()
    picture.paste(255, painted)
    exif[ExifTags.Base.Orientation] = orientation
    picture.save(name, exif=exif)
    return name, *size


@pytest.mark.parametrize(
    ("category", "box", "other", "left"),
    [
        (1, [0, 0, 200, 100], {"iscrowd": 1, "segmentation": {"counts": [0, 20000], "size": [100, 200]}}, ["café"]),
        (1, [5, 5, 0, 9], {}, ["café"]),
        (1, [300, 5, 9, 9], {}, ["café"]),
        (1, [0.1, 0.1, 0.2, 0.2], {}, ["café"]),
        (1, [1, 2], {}, ["café"]),
        (1, [1, 2, None, "nan"], {}, ["café"]),
        (9, [1, 2, 3, 4], {}, []),
    ],
)
def test_no_row_claims_to_list_all_objects_when_one_is_left_out(convert, category, box, other, left):
    sound = [(image, each, [40, 30, 20, 10]) for image in (0, 1) for each in (1, 2)]
    source = coco([photo("a.png"), photo("b.png")], *sound, (0, category, box, other))
    done = convert("coco", source)
    assert [name for name, _ in done.boxes] == [*left, "cat", "café"]
    assert "would not list all" in done.err and "a.png" in done.err
    (whole,) = convert("coco", source, "--per", "image").rows
    assert whole["images"] == ["../b.png"]


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_box_on_the_stored_picture_follows_its_object(convert, orientation):
    source = coco([photo("a.png", orientation=orientation, painted=(10, 20, 40, 30))], (0, 1, [10, 20, 30, 10]))
    undecided = convert("coco", source)
    assert undecided.code == 2 and "--boxes" in undecided.err
    rows, columns = np.nonzero(np.asarray(media.read_image(media.resolve("a.png")))[..., 0])
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert convert("coco", source, "--boxes", "stored").boxes == [("cat", expected)]
    assert convert("coco", source, "--boxes", "upright").boxes == [("cat", [10, 20, 40, 30])]


@pytest.mark.parametrize(
    ("telling", "placed"), [([150, 0, 9, 9], [70, 10, 80, 40]), ([0, 150, 9, 9], [10, 20, 40, 30])]
)
def test_one_photo_shows_how_the_others_were_labelled(convert, telling, placed):
    images = [photo(name, orientation=6) for name in ("a.jpg", "b.jpg")]
    assert convert("coco", coco(images, (0, 1, [10, 20, 30, 10]), (1, 1, telling))).boxes[0] == ("cat", placed)


def test_a_box_just_past_the_upright_edge_is_cut_and_not_turned(convert):
    photo("a.jpg", orientation=6)
    assert convert("coco", coco([("a.jpg", 100, 200)], (0, 1, [80, 10, 23, 10]))).boxes == [("cat", [80, 10, 100, 20])]


def test_images_that_do_not_match_their_labels_are_left_out_by_name(convert):
    Path("broken.png").write_bytes(b"<html>")
    photo("cropped.png"), photo("twin.png")
    images = [photo("a.png"), ("cropped.png", 200, 200), ("gone.png", 9, 9), ("broken.png", 9, 9)]
    images += [(f"day{day}/twin.png", 200, 100) for day in (1, 2)]
    done = convert("coco", coco(images, *((number, 1, [1, 1, 5, 5]) for number in range(7))))
    assert [row["images"] for row in done.rows] == [["../a.png"]]
    assert all(name in done.err for name, _, _ in images[1:]) and "image_id 6" in done.err


def test_an_image_with_no_object_gets_the_reply_that_the_user_gives(convert):
    source = coco([photo("a.png"), photo("b.png")], (0, 1, [1, 1, 5, 5]))
    assert "--empty" in convert("coco", source).err
    assert convert("coco", source, "--empty", "None.").turns[1] == ("<image>Find every cat.", "None.")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"images": [], "annotations": []}', 'no list "categories"'),
        ('{"images": [3], "annotations": [], "categories": []}', "item 1 of images"),
        ('{"images": [{"id": 7}, {"id": "7"}], "annotations": [], "categories": []}', "two images have the id '7'"),
        ('{"images": [], "annotations": [], "categories": []}', "no usable box"),
        ('{"images": [', "cannot be read as JSON"),
        ("[" * 5000 + "]" * 5000, "100 levels"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_with_the_cause(convert, text, words):
    Path("coco.json").write_text(text)
    done = convert("coco", "coco.json")
    assert done.code == 2 and words in done.err and not done.files


def test_no_file_is_overwritten_unasked_and_no_input_ever(convert, capsys):
    words = ["convert", "coco", coco([photo("a.png")], (0, 1, [1, 1, 5, 5]))]
    Path("coco.jsonl").write_text("mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for flags in ([], ["-o", "coco.json", "--overwrite"], ["-o", "a.png", "--overwrite"]):
        assert cli.main([*words, *flags]) == 2
    assert before == {path: path.read_bytes() for path in Path().iterdir()}
    assert cli.main([*words, "--overwrite"]) == 0 and "cat" in Path("coco.jsonl").read_text()
