"""Jobs name every row that they leave out."""

import json
import re
import shutil

import pytest
from datasets import load_from_disk

from swift_ext.errors import ORIGIN_KEY, Origin
from tests import jobs
from tests.recording import recorded, skipped
from tests.support import CLIP, FRAMES, ROOT, SMALL_VIDEO, WIDE, chat, checkpoint
from tests.training import train, write_rows
from tests.unit.data.test_sources import replies

CASES = ROOT / "tests" / "cases"


def faulty_file(tmp_path, *more):
    good = [chat("<video>A?", "a", videos=[FRAMES]), chat("<image>B?", "b", images=[WIDE]), *[chat("C?", "c")] * 4]
    path = write_rows(tmp_path / "rows.jsonl", [*good, {"messages": [{"role": "robot", "content": "x"}]}, *more])
    path.write_text(path.read_text() + '{"messages": \n')
    return path


def test_two_ranks_name_each_dropped_row_once_and_save_no_origin(tmp_path):
    options = {"strict": False, "load_from_cache_file": True, "split_dataset_ratio": 0.34, "max_steps": 1}
    run = train(tmp_path, "keye_vl", faulty_file(tmp_path), ranks=2, **options)
    assert skipped(run) == [(7, "malformed_row"), (8, "bad_json")]
    saved = [json.loads(line) for line in (run.output / "val_dataset.jsonl").read_text().splitlines()]
    assert replies(saved) == ["c", "c"] and ORIGIN_KEY not in saved[0]


def test_strict_stops_at_a_broken_line(tmp_path):
    run = train(tmp_path, "keye_vl", faulty_file(tmp_path), check=False)
    assert not run.result.ok and "rows.jsonl:8: [bad_json]" in run.log


@pytest.mark.parametrize("packing", [False, True])
def test_a_stream_names_each_row_once_over_several_epochs(tmp_path, packing):
    path = faulty_file(tmp_path, chat("<image>", "Gone.", images=["gone.png"]), chat("Long " * 400, "Yes."))
    options = {"streaming": True, "packing": packing, "max_length": 300, "max_steps": 4, "save_strategy": "no"}
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    run = train(tmp_path, "keye_vl", path, strict=False, **batches, **options)
    assert skipped(run) == [(7, "malformed_row"), (8, "missing_file"), (9, "too_long"), (10, "bad_json")]


def test_a_strict_stream_drops_a_long_row_and_stops_at_a_broken_one(tmp_path):
    rows = [chat("Long " * 400, "Yes."), chat("A?", "a"), chat("<image>", "Gone.", images=["gone.png"])]
    rows += [chat("B?", "b")] * 17
    run = train(tmp_path, "keye_vl", rows, streaming=True, max_length=300, max_steps=3, check=False)
    assert skipped(run) == [(1, "too_long")]
    assert not run.result.ok and "rows.jsonl:3: [missing_file]" in run.log


def test_a_cached_dataset_keeps_mixed_rows_and_their_origins(tmp_path):
    rows = [chat("<video>", "a", videos=[CLIP]), chat("<video>", "b", videos=[FRAMES]), chat("<image>", "c")]
    options = {"dataset": write_rows(tmp_path / "rows.jsonl", rows), "output_dir": tmp_path / "cached", "strict": False}
    jobs.job("export", folder=tmp_path, env=SMALL_VIDEO, model=checkpoint("keye_vl"), to_cached_dataset=True, **options)
    stored = list(load_from_disk(tmp_path / "cached" / "train"))
    assert {Origin.of(row).line: row["videos"] for row in stored} == {1: [CLIP], 2: [FRAMES]}
    assert "more_tags_than_media" in (tmp_path / "cached" / "skipped_rows.jsonl").read_text()


def test_kto_pairs_replies_across_mixed_rows(tmp_path):
    clips = [[CLIP], [FRAMES], [], []]
    rows = [chat("Good?", str(n), videos=clip, label=("yes", 0, True, "false")[n]) for n, clip in enumerate(clips)]
    options = {"command": "rlhf", "rlhf_type": "kto", "per_device_train_batch_size": 2, "use_logits_to_keep": False}
    _, batches = recorded(tmp_path, rows, **options)
    assert sorted(reply for batch in batches for reply in batch["completion_targets"]) == list("0123")
    for batch in batches:
        assert batch["KL_completion_targets"] == batch["completion_targets"][::-1]
        assert batch["label"] == [int(reply) % 2 == 0 for reply in batch["completion_targets"]]


def test_training_sums_up_rows_that_share_a_cause(tmp_path):
    rows = [chat("<image>?", "Wide.", images=["wide.png"])] * 3
    (tmp_path / "pictures").mkdir()
    shutil.copy(WIDE, tmp_path / "pictures")
    run = train(tmp_path, "keye_vl", rows, strict=False, check=False)
    assert not run.result.ok and "3 rows have the cause missing_file" in run.log
    assert f"ROOT_IMAGE_DIR={tmp_path}/pictures" in run.log


def test_a_non_finite_step_names_its_rows(tmp_path):
    case = CASES / "non-finite-row"
    options = {"is_binary_loss_scale": False, "gradient_accumulation_steps": 2, "cwd": case}
    run = train(tmp_path, "keye_vl", case / "rows.jsonl", **options)
    rows = re.search(r"Step 1 is skipped.* The loss is non-finite for (.*)\. Its other rows: (.*)\.", run.log)
    assert rows.groups() == (f"{case}/rows.jsonl:2", f"{case}/rows.jsonl:1")
    assert skipped(run) == [(1, "non_finite_step"), (2, "non_finite_step")] and "Step 2 is" not in run.log


@pytest.mark.parametrize("streaming", [False, True])
def test_generation_in_validation_leaves_out_a_long_row(tmp_path, streaming):
    case = CASES / "generate-long-row"
    box = chat("<image>Where?", "<bbox>", images=[WIDE], objects={"bbox": [[0, 0, 0.5, 1]], "bbox_type": "norm1"})
    validation = [case / "val.jsonl", write_rows(tmp_path / "box.jsonl", [box])]
    options = {"max_length": 128, "predict_with_generate": True, "max_new_tokens": 2, "eval_metric": "nlg"}
    options["strict"] = False
    options.update(val_dataset=validation, streaming=streaming, max_steps=1, norm_bbox="norm1000", cwd=case)
    run = train(tmp_path, "keye_vl", case / "rows.jsonl", **options)
    assert skipped(run) == [(2, "too_long")]
    labels = [json.loads(line)["labels"] for line in (run.last / "predict.jsonl").read_text().splitlines()]
    assert labels[0] == "Red." and re.findall(r"\d+", labels[1]) == ["0", "0", "500", "1000"] and len(labels) == 2
