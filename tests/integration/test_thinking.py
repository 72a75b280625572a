"""Rows that reason, from training through inference, scoring and merging."""

import html
import json

import pytest

from swift_ext import cli
from tests import jobs
from tests.qwen import NO_THINKING, QWEN3, QWEN3_5
from tests.support import SMALL_VIDEO, WIDE, chat, checkpoint, environment
from tests.training import FULL, assert_same_weights, train, write_rows
from tests.unit.data.test_reasoning import CASES, THOUGHT


def replies(folder, dataset, **options):
    result = folder / f"replies-{len(list(folder.glob('replies-*')))}.jsonl"
    jobs.job("infer", folder=folder, val_dataset=dataset, max_new_tokens=1, result_path=result, **options)
    return [json.loads(line)["response"] for line in result.read_text().splitlines()]


def scored(folder, *words):
    """The text of the page that `swift-ext score` writes."""
    with environment(SMALL_VIDEO):
        cli.main(["score", *map(str, words), "--metric", "exact", "--report", str(folder / "score.html")])
    return html.unescape((folder / "score.html").read_text())


def test_a_checkpoint_reasons_as_its_rows_did(tmp_path):
    rows = CASES / "thinking-mode" / "rows.jsonl"
    run = train(tmp_path, QWEN3_5, rows)
    assert "Thinking is on, since 2 of 2 rows" in run.log
    merged = tmp_path / "merged"
    jobs.job("export", folder=tmp_path, adapters=run.last, merge_lora=True, output_dir=merged)
    for opened in ({"adapters": run.last}, {"model": merged}):
        assert all(
            each.startswith("<think>\n") and "</think>" not in each for each in replies(tmp_path, rows, **opened)
        )
    assert replies(tmp_path, rows, adapters=run.last, enable_thinking=False)[0].startswith(NO_THINKING)
    report = scored(tmp_path, "--adapters", run.last, "--dataset", rows, "--max_new_tokens", 1)
    assert "<think>" in report and NO_THINKING not in report


def test_a_checkpoint_remembers_its_box_format(tmp_path):
    rows = CASES / "box-format" / "rows.jsonl"
    run = train(tmp_path, QWEN3, rows, env={"QWENVL_BBOX_FORMAT": "new"})
    report = scored(tmp_path, "--adapters", run.last, "--dataset", rows, "--max_new_tokens", 1)
    assert "bbox_2d" in report and "box_start" not in report


TURNS = [
    chat(f"<image>{number}?", f"{THOUGHT}One.", "And?", "Two.", "So?", f"{THOUGHT}Three.", images=[WIDE])
    for number in range(2)
]


def one_row_a_turn(row):
    """The rows that teach each of its turns alone."""
    for end in (2, 4, 6):
        history = [{**each, "loss": False} if each["role"] == "assistant" else each for each in row["messages"][:end]]
        yield {**row, "messages": [*history[:-1], row["messages"][end - 1]]}


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    rows = [each for row in TURNS for each in one_row_a_turn(row)]
    return train(tmp_path_factory.mktemp("apart"), QWEN3_5, rows, per_device_train_batch_size=6, **FULL)


@pytest.mark.parametrize(
    "options",
    [
        {"per_device_train_batch_size": 2, "lazy_tokenize": True},
        {"packing": True},
        {"per_device_train_batch_size": 6, "streaming": True, "max_steps": 1},
    ],
    ids=["lazy", "packed", "streamed"],
)
def test_a_rows_turns_share_their_prefix_and_train_as_rows_of_their_own(tmp_path, apart, options):
    run = train(tmp_path, QWEN3_5, TURNS, **FULL, **options)
    assert_same_weights(run, apart, QWEN3_5)
    assert ("sequences, whose shared prefixes save" in run.log) == ("streaming" not in options)


def test_such_rows_train_and_validate_alike_on_two_ranks(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [*TURNS, TURNS[0]])
    two = train(tmp_path / "two", QWEN3_5, rows, val_dataset=rows, ranks=2, **FULL)
    one = train(tmp_path / "one", QWEN3_5, rows, val_dataset=rows, per_device_train_batch_size=2, **FULL)
    assert_same_weights(two, one, QWEN3_5)
    assert two.logged("eval_loss") == pytest.approx(one.logged("eval_loss"), abs=1e-4)


def test_validation_generates_as_the_rows_reason(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", TURNS)
    run = train(tmp_path, QWEN3_5, rows, val_dataset=rows, eval_metric="exact", max_new_tokens=1)
    written = [json.loads(line)["response"] for line in (run.last / "predict.jsonl").read_text().splitlines()]
    assert written and all(each.startswith("<think>\n") and "</think>" not in each for each in written)


def test_such_rows_can_be_cached(tmp_path, apart):
    options = {"model": checkpoint(QWEN3_5), "model_type": QWEN3_5, "output_dir": tmp_path / "cached"}
    dataset = write_rows(tmp_path / "rows.jsonl", TURNS)
    jobs.job("export", folder=tmp_path, to_cached_dataset=True, dataset=dataset, dataset_shuffle=False, **options)
    cached = {"dataset": None, "cached_dataset": tmp_path / "cached" / "train", "per_device_train_batch_size": 2}
    assert_same_weights(train(tmp_path, QWEN3_5, dataset, **FULL, **cached), apart, QWEN3_5)
