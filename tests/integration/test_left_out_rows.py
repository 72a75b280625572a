"""Jobs name every row that they leave out."""

import json

import pytest
from datasets import load_from_disk

from swift_ext.errors import ORIGIN_KEY, Origin
from tests import jobs
from tests.support import CLIP, FRAMES, SMALL_VIDEO, WIDE, chat, checkpoint
from tests.training import train, write_rows
from tests.unit.data.test_sources import replies


def skipped(run):
    entries = map(json.loads, (run.output / "skipped_rows.jsonl").read_text().splitlines())
    return sorted((entry["line"], entry["cause"]) for entry in entries)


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
    run = train(tmp_path, "keye_vl", rows, streaming=True, max_length=300, max_steps=3, check=False)
    assert skipped(run) == [(1, "too_long")]
    assert not run.result.ok and "rows.jsonl:3: [missing_file]" in run.log


def test_infer_names_a_dropped_row_and_writes_no_origin(tmp_path):
    options = {"val_dataset": faulty_file(tmp_path), "result_path": tmp_path / "out.jsonl", "max_new_tokens": 1}
    result = jobs.job("infer", folder=tmp_path, env=SMALL_VIDEO, model=checkpoint("keye_vl"), **options)
    results = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [each["labels"] for each in results] == list("abcccc") and ORIGIN_KEY not in results[0]
    assert "rows.jsonl:8: [bad_json]" in result.log


def test_a_cached_dataset_keeps_mixed_rows_and_their_origins(tmp_path):
    rows = [chat("<video>", "a", videos=[CLIP]), chat("<video>", "b", videos=[FRAMES]), chat("<image>", "c")]
    options = {"dataset": write_rows(tmp_path / "rows.jsonl", rows), "output_dir": tmp_path / "cached"}
    jobs.job("export", folder=tmp_path, env=SMALL_VIDEO, model=checkpoint("keye_vl"), to_cached_dataset=True, **options)
    stored = list(load_from_disk(tmp_path / "cached" / "train"))
    assert {Origin.of(row).line: row["videos"] for row in stored} == {1: [CLIP], 2: [FRAMES]}
    assert "more_tags_than_media" in (tmp_path / "cached" / "skipped_rows.jsonl").read_text()


def test_kto_pairs_replies_across_mixed_rows(tmp_path):
    clips = [[CLIP], [FRAMES], [], []]
    rows = [chat("Good?", str(n), videos=clip, label=n % 2 == 0) for n, clip in enumerate(clips)]
    run = train(tmp_path, "keye_vl", rows, command="rlhf", rlhf_type="kto", per_device_train_batch_size=2)
    assert run.logged("loss")[0] == pytest.approx(0.5)
