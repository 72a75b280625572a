"""`swift-ext convert coco`."""

import json
from pathlib import Path

import pytest
from PIL import Image

from swift_ext import SetupError
from swift_ext.data.convert import main
from tests.support import template_for
from tests.unit.data.test_sources import load

BOXES = [(1, [40, 30, 20, 10]), (2, [100, 50, 150, 25]), (1, [0, 0, 100.5, 50]), (1, [5, 5, 0, 9])]
COCO = {
    "images": [{"id": 7, "file_name": "a.png", "width": 200, "height": 100}, {"id": 8, "file_name": "b.png"}],
    "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "café"}],
    "annotations": [
        *({"image_id": 7, "category_id": category, "bbox": box} for category, box in BOXES),
        {"image_id": 7, "category_id": 1, "bbox": [0, 0, 200, 100], "iscrowd": 1},
    ],
}


@pytest.fixture
def annotations(tmp_path):
    for name in ("annotations", "val2017"):
        (tmp_path / name).mkdir()
    Image.new("RGB", (200, 100)).save(tmp_path / "val2017" / "a.png")
    path = tmp_path / "annotations" / "instances_val2017.json"
    path.write_text(json.dumps(COCO))
    return path


def taught(path):
    template = template_for("keye_vl")
    encoded = [template.encode(row) for row in load(path)[0]]
    assert not any(each.get("notes") for each in encoded)
    return [template.tokenizer.decode([label for label in each["labels"][:-1] if label >= 0]) for each in encoded]


def test_the_rows_train_on_the_right_boxes(annotations, tmp_path, capsys):
    first, second, third = "[(200,300),(300,400)]", "[(500,500),(1000,750)]", "[(0,0),(502,500)]"
    assert main(["coco", str(annotations)]) == 0
    assert taught(annotations.with_suffix(".jsonl")) == [first + third, second]
    remarks = capsys.readouterr().err
    assert all(words in remarks for words in ("crowd", "no area", "cut to", "without a usable box", "not found"))

    output = tmp_path / "new" / "rows.jsonl"
    main(["coco", str(annotations), "--per", "image", "--output", str(output)])
    assert taught(output) == [f"cat{first}\ncafé{second}\ncat{third}"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"categories": None}, 'no list "categories"'),
        ({"images": [{"id": 7}]}, "item 1 of images"),
        ({"images": COCO["images"] * 2}, "two images have the id 7"),
        ({"annotations": [{"image_id": 9, "category_id": 1}]}, "image_id 9"),
        ({"annotations": [{"image_id": 7, "category_id": 1, "bbox": [1, 2]}]}, r"annotation 1 has the bbox \[1, 2\]"),
        ({"annotations": []}, "no usable box"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(annotations, change, words):
    annotations.write_text(json.dumps({**COCO, **change}))
    with pytest.raises(SetupError, match=words):
        main(["coco", str(annotations)])
    assert not annotations.with_suffix(".jsonl").exists()


def test_no_file_is_overwritten_unasked(annotations):
    Path(annotations.with_suffix(".jsonl")).write_text("mine")
    for words in ([], ["--output", str(annotations)]):
        with pytest.raises(SetupError, match="overwritten"):
            main(["coco", str(annotations), *words])
