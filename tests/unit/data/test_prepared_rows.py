"""Converted rows and pages through ms-swift's loader and our templates, and `--split_dataset_ratio`."""

import json
import shutil
from pathlib import Path

import pypdfium2
import pytest
import torch
from PIL import Image

from swift_ext import RowError, SetupError, cli
from swift_ext.families.frames import read
from tests.documents import filled, pdf, written
from tests.support import ANSWERING, QWEN, ROOT, chat, template_for
from tests.training import write_rows
from tests.unit.data.test_sources import load

CASES = ROOT / "tests" / "cases" / "data"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_converted_rows_train_on_the_right_boxes():
    assert cli.main(["convert", "coco", str(CASES / "coco/phone-photo/result.json"), "-o", "new/rows.jsonl"]) == 0
    template = template_for("keye_vl")
    (encoded,) = map(template.encode, load("new/rows.jsonl")[0])
    taught = template.tokenizer.decode([label for label in encoded["labels"][:-1] if label >= 0])
    assert taught == "[(100,500),(500,950)][(667,800),(867,950)]" and not encoded.get("notes")


def plan_of(template, row):
    (span,) = template.plan(row)["spans"]
    return span.media


@pytest.mark.parametrize("family", [*ANSWERING, QWEN[1]])
def test_a_page_is_planned_as_a_scan_of_it_and_drawn_at_the_planned_size(family):
    template, data = template_for(family), pdf(filled(0, 0, 1), written("Total 7"), box=(0, 0, 224, 112))
    scan = pypdfium2.PdfDocument(data)[1].render(scale=2).to_pil()
    page, scanned = (plan_of(template, chat("Q", "A", images=[each])) for each in ({"bytes": data, "page": 2}, scan))
    assert (page.sizes, page.grids, page.original) == (scanned.sizes, scanned.grids, (224, 112))
    assert next(read(page)).size == (page.first_size or page.sizes[0])
    ours, theirs = (template.preparer.pixels(each).float() for each in (page, scanned))
    assert (ours - theirs).abs().mean() < 3 and torch.any(ours < 100)


def test_a_table_names_its_pages():
    shutil.copy(CASES / "fax.tiff", ".")
    Path("rows.csv").write_text("path,page,question,answer\nfax.tiff,3,Total?,7\nfax.tiff,,Total?,7\n")
    template, (third, unsaid) = template_for("keye_vl"), load("rows.csv")[0]
    with Image.open("fax.tiff") as fax:
        fax.seek(2)
        assert next(read(plan_of(template, third))).tobytes() == fax.convert("RGB").tobytes()
    for row in (unsaid, *load(CASES / "tiff.jsonl")[0]):
        with pytest.raises(RowError, match=r'\[bad_page\].*has 3 pages.*"page": 2'):
            template.plan(row)


def about(numbers, questions):
    for number in numbers:
        Image.new("L", (8, 8), number).save(f"{number}.png")
    return [chat(f"<image>{question}", str(n), images=[f"{n}.png"]) for question in range(questions) for n in numbers]


def sides(*paths, **options):
    parts = load(*paths, split_dataset_ratio=0.25, **options)[:2]
    return [[row["messages"][-1]["content"] for row in part] for part in parts]


@pytest.mark.parametrize("options", [{"shuffle": True}, {"shuffle": False}, {"streaming": True}], ids=json.dumps)
def test_the_ratio_splits_by_media_across_datasets(options):
    files = write_rows(Path("a.jsonl"), about(range(8), 3)), write_rows(Path("b.jsonl"), about(range(8)[::-1], 2))
    training, validation = sides(f"{files[0]}#24", f"{files[1]}#16", **options)
    assert (len(training), len(validation)) == (30, 10) and not set(training) & set(validation)


def test_a_sample_is_drawn_from_the_training_side():
    training, validation = sides(f"{write_rows(Path('a.jsonl'), about(range(8), 2))}#8", shuffle=True)
    assert (len(training), len(validation)) == (6, 2) and not set(training) & set(validation)


def test_rows_about_one_image_cannot_be_split():
    with pytest.raises(SetupError, match="no rows to hold out"):
        sides(write_rows(Path("a.jsonl"), about([1], 8)))
