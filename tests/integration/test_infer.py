"""`swift infer` on a dataset writes one result for each row, whatever becomes of it."""

import json
import re

import pytest

from tests import jobs
from tests.support import SMALL_VIDEO, WIDE, chat, checkpoint
from tests.training import write_rows

BOXES = {"ref": ["cat", "dog"], "bbox": [[0, 0, 0.5, 1], [0.25, 0.5, 1, 1]], "bbox_type": "norm1"}
ROWS = [
    chat("<image>A?", "a", images=[WIDE], id=1, file="mine.txt"),
    chat("Long " * 400, "b", id=2),
    chat("<image>C?", "c", images=["gone.png"], id=3),
    chat("<image>Beside <ref-object><bbox>?", "<ref-object> at <bbox>", images=[WIDE], objects=BOXES, id=4),
    chat("No reply?", id=5),
]


def infer(folder, dataset, **options):
    options = {"model": checkpoint("keye_vl"), "max_length": 300, "max_new_tokens": 2, "temperature": 0, **options}
    path = folder / "results.jsonl"
    job = jobs.job("infer", folder=folder, env=SMALL_VIDEO, val_dataset=dataset, result_path=path, **options)
    path = path if job.ok else folder / "results.jsonl.partial"
    return job, [json.loads(line) for line in path.read_text().splitlines()]


def causes(results):
    return [each["error"].split("]")[0][1:] if "error" in each else None for each in results]


@pytest.mark.parametrize("options", [{"ranks": 2, "max_batch_size": 2}, {"stream": True}], ids=["ranks", "stream"])
def test_each_row_gets_a_result_with_its_place_and_columns(tmp_path, options):
    path = write_rows(tmp_path / "rows.jsonl", ROWS)
    path.write_text(path.read_text().replace("\n", '\n{"messages": \n', 1))
    job, results = infer(tmp_path, path, norm_bbox="norm1000", metric="acc", **options)
    assert [(each["file"], each["line"]) for each in results] == [(str(path), line) for line in range(1, 7)]
    assert causes(results) == [None, "bad_json", "too_long", "missing_file", None, None]
    assert [each.get("id") for each in results] == [1, None, 2, 3, 4, 5] and results[0]["row_file"] == "mine.txt"
    assert [each["response"] is None for each in results] == ["error" in each for each in results]
    assert results[0]["messages"][1:] == [{"role": "assistant", "content": results[0]["response"]}]
    first, _, long, gone, boxes, bare = (each["labels"] for each in results)
    assert (first, long, gone, bare) == ("a", "b", "c", None)
    assert "dog" in boxes and re.findall(r"\d+", boxes) == ["250", "500", "1000", "1000"]
    assert not any(name.startswith("swift_ext") for each in results for name in each)
    assert "Rows not answered: 3 of 6" in job.log and "rows.jsonl:4: [missing_file]" in job.log
    assert "{'acc': 0.0}" in job.log


def test_strict_stops_at_a_broken_row_and_keeps_the_results_so_far(tmp_path):
    job, results = infer(tmp_path, write_rows(tmp_path / "rows.jsonl", ROWS), strict=True, check=False)
    assert not job.ok and "rows.jsonl:3: [missing_file]" in job.log
    assert causes(results) == [None, "too_long", "missing_file"]
    assert "results.jsonl.partial" in job.log and not (tmp_path / "results.jsonl").exists()
