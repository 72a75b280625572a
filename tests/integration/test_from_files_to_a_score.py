"""From the files that teams have to a score, by our commands alone."""

import json
from pathlib import Path

import pytest
from PIL import Image

from swift_ext import cli
from tests.checking import check  # noqa: F401
from tests.documents import pdf, written
from tests.pictures import form
from tests.scoring import score  # noqa: F401
from tests.training import train


def pdfs_and_a_table():
    Path("bills").mkdir()
    lines = ["pdf,page,question,answer"]
    for number in range(4):
        Path(f"bills/{number}.pdf").write_bytes(pdf(written(f"Bill {number}"), written(f"Total {number}7")))
        lines += [f"bills/{number}.pdf,1,Which bill?,{number}", f"bills/{number}.pdf,2,Total?,{number}7"]
    Path("data.csv").write_text("\n".join(lines))
    return "data.csv", "exact"


def class_folders():
    for number in range(8):
        folder = Path("data", ("even", "odd")[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        form(number).resize((210, 280), Image.Resampling.BICUBIC).save(folder / f"{number}.png")
    assert cli.main(["convert", "folders", "data"]) == 0
    return "data.jsonl", "exact"


def yolo():
    for name in ("images", "labels"):
        Path("data", name).mkdir(parents=True)
    Path("data/data.yaml").write_text("train: images\nnames: [name, total]")
    for number in range(4):
        form(number).save(f"data/images/{number}.jpg")
        Path(f"data/labels/{number}.txt").write_text("0 0.6 0.19 0.3 0.04\n1 0.55 0.83 0.15 0.04\n")
    assert cli.main(["convert", "yolo", "data"]) == 0
    return "data.jsonl", "iou"


@pytest.mark.parametrize("make", [pdfs_and_a_table, class_folders, yolo], ids=lambda each: each.__name__)
def test_with_no_script(make, check, score, tmp_path):  # noqa: F811
    rows, metric = make()
    assert cli.main(["split", rows, "--val", "0.25"]) == 0
    training, validation = tmp_path / "data.train.jsonl", tmp_path / "data.val.jsonl"
    found = check(training, "--decode", val_dataset=validation)
    assert (found.code, found.usable_rows, found.named) == (0, 8, [])
    run = train(tmp_path / "job", "keye_vl", training, val_dataset=validation, per_device_train_batch_size=3)
    assert len(run.logged("loss")) == 2 and "shared_with_training" not in run.log
    scored = score(validation, adapters=run.last, metric=metric, max_new_tokens=4)
    assert scored.code == 0, scored.err
    (result,) = scored.runs.values()
    assert len(result["replies"]) == 2 and not any(row.get("error") for row in result["replies"]), json.dumps(result)


def test_training_warns_of_a_leak_into_the_users_validation_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = tmp_path / pdfs_and_a_table()[0]
    run = train(tmp_path / "job", "keye_vl", rows, val_dataset=rows, max_steps=1)
    assert "8 validation rows" in run.log and "swift-ext split" in run.log
