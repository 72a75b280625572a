"""Class folders, YOLO and Label Studio."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from swift_ext.convert.brush import painted_box
from tests.documents import pdf


def write(files):
    """None stands for an image of 200 x 100."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (200, 100)).save(name)
        else:
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def images_by_file(done):
    return {name: [Path(row["images"][0]).name for row in rows] for name, rows in done.files.items()}


def test_a_folders_name_is_the_reply(convert, cases):
    done = convert("folders", cases / "classes")
    question = "<image>Which class is this? Answer with one of: cat, dog."
    assert done.turns == [(question, name) for name in ("cat", "cat", "dog", "dog")] and not done.err
    assert convert("folders", cases / "classes", "--prompt", "Pet?").turns[0] == ("<image>Pet?", "cat")
    assert convert("folders", cases / "classes", "--per", "category").code == 2
    assert "only the class 'images'" in convert("folders", cases / "yolo").err


def test_class_folders_in_splits_with_documents_and_strays(convert):
    write({"d/train/007/deep/a.png": None, "d/valid/007/b.JPG": None, "d/train/cafe\u0301/c.pdf": pdf("", "")})
    write({"d/train/007/notes.txt": "x", "d/train/007/bad.png": "x", "d/train/007/._a.png": "x", "d/train/e.png": None})
    done = convert("folders", "d")
    train = [(row["images"][0], row["messages"][1]["content"]) for row in done.files["rows.train.jsonl"]]
    pages = [({"path": "../d/train/cafe\u0301/c.pdf", "page": page}, "caf\u00e9") for page in (1, 2)]
    assert train == [("../d/train/007/deep/a.png", "007"), *pages] and len(done.files["rows.val.jsonl"]) == 1
    assert all(name in done.err for name in ("notes.txt", "bad.png", "e.png")) and "._a" not in done.err


def test_the_yolo_case(convert, cases):
    width, height = Image.open(cases / "yolo/images/train/0.jpg").size
    done = convert("yolo", cases / "yolo")
    assert len(done.rows) == 6 and not done.err
    assert done.boxes[0] == ("total", pytest.approx([0.4 * width, 0.45 * height, 0.6 * width, 0.55 * height]))


LINE, BOX = "1 0.5 0.5 0.2 0.4\n", [80, 30, 120, 70]
LAYOUTS = {
    "ultralytics": (
        {"d/coco8.yaml": "path: ../datasets/coco8\ntrain: images/train\nval: [images/val]\ntest:\nnames: {1: no}"},
        "d/images/train/a.jpg d/labels/train/a.txt d/images/val/b.jpg d/labels/val/b.txt",
    ),
    "roboflow": (
        {"d/data.yaml": "train: ../train/images\nval: ../valid/images\nnc: 2\nnames: [x, no]"},
        "d/train/images/a.jpg d/train/labels/a.txt d/valid/images/b.jpg d/valid/labels/b.txt",
    ),
    "another machine": (
        {"d/data.yaml": "train: C:\\sets\\images\\train\nval: /home/ann/images/val/\nnames: [x, no]"},
        "d/images/train/a.jpg d/labels/train/a.txt d/images/val/b.jpg d/labels/val/b.txt",
    ),
    "darknet": (
        {"d/obj.names": "x\r\nno\r\n", "d/train.txt": "data/obj/a.jpg\n", "d/valid.txt": "data/obj/b.jpg\n"},
        "d/obj/a.jpg d/obj/a.txt d/obj/b.jpg d/obj/b.txt",
    ),
    "no configuration": (
        {"d/classes.txt": "\ufeffx\nno"},
        "d/images/train/a.jpg d/labels/train/a.txt d/images/val/b.jpg d/labels/val/b.txt",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_yolo_layouts_keep_their_splits(convert, layout):
    settings, names = LAYOUTS[layout]
    write({**settings, **{name: LINE if name.endswith(".txt") else None for name in names.split()}})
    done = convert("yolo", "d")
    assert images_by_file(done) == {"rows.train.jsonl": ["a.jpg"], "rows.val.jsonl": ["b.jpg"]} and not done.err
    assert done.files["rows.val.jsonl"][0]["objects"] == {"ref": ["no"], "bbox": [BOX]}


@pytest.mark.parametrize(
    ("line", "config"),
    [
        ("1.0\t0.5 0.5 2e-1 .4 0.93", ""),
        ("1 0.4 0.3 0.6 0.5 0.5 0.7", ""),
        ("1 0.5 0.3 0.6 0.5 0.5 0.7 0.4 0.5", ""),
        ("1 0.5 0.5 0.2 0.4 0.1 0.1 0.9 0.9", "kpt_shape: [2, 2]"),
        (LINE * 2, ""),
    ],
    ids=["confidence", "polygon", "turned box", "pose", "repeated"],
)
def test_yolo_lines(convert, line, config):
    write({"d/data.yaml": f"names: [x, y]\n{config}", "photos/a.jpg": None, "d/labels/a.txt": line})
    assert convert("yolo", "d", "--images", "photos").boxes == [("y", BOX)]


@pytest.mark.parametrize("bad", ["1 100 50 40 40", "1 0,5 0,5 0,2 0,4", "1 0.5 0.5 0.2", "7 0.5 0.5 0.2 0.4"])
def test_yolo_names_all_that_it_does_not_use(convert, bad):
    write({"d/data.yaml": "train: images\nval: images\ntest: gone\nnames: [x, y]", "d/labels/orphan.txt": LINE})
    write({f"d/images/{name}.jpg": None for name in ("good", "bad", "bare")})
    write({"d/labels/good.txt": LINE, "d/labels/bad.txt": LINE + bad})
    done = convert("yolo", "d", "--per", "image", "--empty", "None.")
    assert images_by_file(done) == {"rows.jsonl": ["bare.jpg", "good.jpg"]} and done.turns[0][1] == "None."
    assert all(words in done.err for words in ("bad.txt:2", "bare.jpg", "orphan.txt", "gone", "listed again"))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "Nothing in d names the classes"),
        ({"d/classes.txt": "x"}, "off by one"),
        ({"d/classes.txt": "x\n\ny"}, "Line 2"),
        ({"d/data.yaml": "names: [x"}, "cannot be read as YAML"),
        ({"d/data.yaml": "names: x y"}, "names: [cat, dog]"),
    ],
)
def test_yolo_needs_sound_names(convert, files, words):
    write({"d/a.jpg": None, "d/a.txt": LINE, **files})
    done = convert("yolo", "d")
    assert done.code == 2 and words in done.err


def result(kind, name="label", region=None, **value):
    size = {"original_width": 200, "original_height": 100}
    return {"id": region, "type": kind, "from_name": name, "value": value, **size}


def task(*results, image="/data/upload/3/1a2b3c4d-a%20b.png", **data):
    return {"id": 1, "data": {"image": image, **data}, "annotations": [{"result": list(results)}]}


def export(*tasks):
    write({"images/a b.png": None, "export.json": json.dumps(tasks, indent=1)})
    return "label-studio", "export.json"


def brush(width, height, box):
    """One run for each stretch of a row, with 8 bits for a value and 16 for a length."""
    bits = f"{width * height * 4:032b}{7:05b}" + "1111" * 4
    for y in range(height):
        runs = [(box[0], 0), (box[2] - box[0], 255), (width - box[2], 0)] if box[1] <= y < box[3] else [(width, 0)]
        bits += "".join(f"100{pixels * 4 - 1:016b}{value:08b}" for pixels, value in runs if pixels)
    return [int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8)]


@given(st.data())
def test_the_box_of_a_brush_mask(data):
    size = data.draw(st.tuples(st.integers(1, 9), st.integers(1, 9)))
    xs, ys = (sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size)
    box = xs[0], ys[0], xs[1], ys[1]
    assert painted_box(bytes(brush(*size, box)), size) == box


RECTANGLE = {"x": 40, "y": 30, "width": 20, "height": 40}
CAT = result("rectanglelabels", **RECTANGLE, rotation=0, rectanglelabels=["cat"])


@pytest.mark.parametrize(
    "results",
    [
        [CAT],
        [result("rectanglelabels", **{**RECTANGLE, "x": 60}, rotation=90, rectanglelabels=["cat"])],
        [result("polygonlabels", points=[[40, 30], [60, 50], [50, 70]], polygonlabels=["cat"])],
        [result("ellipselabels", x=50, y=50, radiusX=10, radiusY=20, rotation=30, ellipselabels=["cat"])],
        [result("brushlabels", format="rle", rle=brush(200, 100, BOX), brushlabels=["cat"])],
        [result("rectangle", region="r", **RECTANGLE), result("labels", region="r", **RECTANGLE, labels=["cat"])],
    ],
    ids=["box", "turned about its corner", "polygon", "circle", "brush", "label apart"],
)
def test_label_studio_regions(convert, results):
    done = convert(*export(task(*results)))
    assert done.boxes == [("cat", BOX)] and done.rows[0]["images"] == ["../images/a b.png"] and not done.err


@pytest.mark.parametrize(
    "image", ["/data/local-files/?d=sets/images/a%20b.png", "s3://b/a b.png", "https://x.test/a%20b.png"]
)
def test_label_studio_paths_lead_to_local_copies(convert, image):
    assert convert(*export(task(CAT, image=image))).rows[0]["images"] == ["../images/a b.png"]


def test_an_image_on_the_web_keeps_its_url(convert):
    (row,) = convert(*export(task(CAT, image="https://x.test/c.png"))).rows
    assert row["objects"] == {"ref": ["cat"], "bbox": [[0.4, 0.3, 0.6, 0.7]], "bbox_type": "norm1"}


def test_label_studio_answers(convert):
    kind, total = result("choices", "kind", choices=["bill"]), result("textarea", "total", text=["1.50"])
    assert convert(*export(task(total, question="How much?"))).turns == [("<image>How much?", "1.50")]
    replies = [reply for _, reply in convert(*export(task(kind, total), task(kind))).turns]
    assert replies == ['{"kind": "bill", "total": "1.50"}', '{"kind": "bill", "total": null}']


def test_label_studio_takes_the_ground_truth_or_else_the_latest(convert):
    def said(choice, **keys):
        return {"result": [result("choices", choices=[choice])], **keys}

    annotations = [
        [said("true", ground_truth=True), said("later")],
        [said("new", updated_at="2024-02"), said("old", updated_at="2024-01"), said("x", was_cancelled=True)],
        [said("skipped", was_cancelled=True)],
        [],
        [{"result": [7]}],
    ]
    tasks = [
        {**task(), "id": n, "annotations": each, "predictions": [said("guess")]} for n, each in enumerate(annotations)
    ]
    done = convert(*export(*tasks))
    assert [reply for _, reply in done.turns] == ["true", "new"]
    assert all(f"task {number}" in done.err for number in (1, 2, 3, 4))


def test_label_studios_brief_export(convert):
    brief = {"image": "a b.png", "id": 1, "label": [CAT["value"]], "kind": "pet", "annotator": 1, "lead_time": 2.5}
    done = convert(*export(brief))
    assert done.boxes == [("cat", BOX)] and done.turns[0][1] == "pet"
