"""Scoring stored replies, which needs no model."""

import json
from pathlib import Path

import pytest
from PIL import Image

from swift_ext.metrics import registry
from tests.scoring import write_replies
from tests.support import chat
from tests.training import write_rows


def figures(scores):
    return {name: each["value"] for name, each in scores.items()}


def test_the_json_has_each_score_with_its_interval_and_the_splits(score):
    rows = [
        chat("?", "Paris", kind="city"),
        chat("?", "red", answers=["crimson"], kind=3),
        chat("?", "Rome", kind="city"),
    ]
    found = score(rows, predictions=write_replies("p.jsonl", [" Paris\n", "crimson", "rome"]), by="kind")
    run = found.runs["p.jsonl"]
    assert (found.code, found.rows, figures(run["scores"])) == (0, 3, {"exact": pytest.approx(2 / 3), "anls": 1})
    assert (run["scores"]["exact"]["low"], run["scores"]["exact"]["high"]) == (0, 1)
    assert {name: (each["rows"], each["scores"]["exact"]["value"]) for name, each in run["by"]["kind"].items()} == {
        "3": (1, 1),
        "city": (2, 0.5),
    }
    assert "exact, anls, chosen from the rows" in found.out and "66.7% (0.0 to 100.0)" in found.out


@pytest.mark.parametrize(
    ("answers", "chosen"),
    [
        (['{"a": 1}', '{"a": 2}', "7"], ["json", "exact", "anls"]),
        (["word " * 20], ["cer", "wer"]),
        (['[{"bbox_2d": [1, 2, 3, 4], "label": "cat"}]'], ["iou"]),
        (['{"shop": "Tea", "total": 7, "stamp": [1, 2, 3, 4]}'], ["json", "iou"]),
    ],
)
def test_metrics_are_chosen_from_the_rows(score, answers, chosen):
    found = score([chat("?", each) for each in answers], predictions=write_replies("p.jsonl", answers))
    assert found.metrics == chosen and ("json applies to 2 of the 3 rows" in found.out) == ("exact" in chosen)


def test_docvqas_own_columns_keep_every_answer(score):
    rows = [{"question": "Who?", "answers": ["Dr. Lee", "Lee"]}]
    assert figures(score(rows, predictions=write_replies("p", ["Lee"]), metric="exact").runs["p"]["scores"]) == {
        "exact": 1
    }


def test_rows_about_one_image_are_one_draw_whatever_its_name(score):
    for number in range(8):
        Image.new("L", (8, 8), number // 4).save(f"{number}.png")
    rows = [chat("<image>?", "a", images=[f"{number}.png"]) for number in range(8)]
    found = score(rows, predictions=write_replies("p", "aaaabbbb"), metric="exact")
    assert found.runs["p"]["scores"]["exact"] == {"value": 0.5, "low": 0, "high": 1, "amount": 4, "total": 8}
    assert "8 rows, in 2 groups" in found.out


def test_boxes_run_to_1000_and_are_given_in_pixels(score):
    Image.new("RGB", (200, 100)).save("a.png")
    objects = {"ref": ["cat"], "bbox": [[20, 10, 120, 60]]}
    rows = [chat("<image>?", "<ref-object><bbox>", images=[name], objects=objects) for name in ("a.png", "absent.png")]
    run = score(rows, predictions=write_replies("p", ["cat[(100,100),(600,400)]"] * 2)).runs["p"]
    assert run["scores"]["iou"]["value"] == pytest.approx(0.6 / 2)
    assert figures(run["scores"]["iou"]["parts"]) == {"precision": 1, "recall": 0.5}
    assert run["replies"][0]["boxes"] == [
        {"name": "cat", "image": 0, "bbox": [20, 10, 120, 40], "iou": pytest.approx(0.6)}
    ]
    assert [each["cause"] for each in run["failed"]] == ["missing_file"]


def test_a_broken_row_keeps_its_place_and_counts_as_wrong(score):
    lines = [json.dumps(chat("?", "a")), "{oops", json.dumps(chat("?")), *[json.dumps(chat("?", "b"))] * 2]
    Path("rows.jsonl").write_text("\ufeff" + "\r\n".join(lines) + "\r\n\r\n")
    found = score("rows.jsonl", predictions=write_replies("p", ["a", "a", "a", "b", None]), metric=["exact", "cer"])
    assert found.rows == 5 and figures(found.runs["p"]["scores"]) == {"exact": 0.4, "cer": 0.6}
    failed = [(Path(each["row"]).name, each["cause"]) for each in found.runs["p"]["failed"]]
    assert failed == [("rows.jsonl:2", "bad_json"), ("rows.jsonl:3", "no_reference"), ("p:5", "no_response")]
    assert "rows.jsonl:2: [bad_json]" in found.out and "3 of 5 rows failed" in found.out


def test_runs_are_ranked_and_compared_with_noise_told_from_a_lead(score):
    files = {
        name: write_replies(name, "a" * right + "b" * (40 - right))
        for name, right in zip("wxyz", (5, 20, 36, 35), strict=True)
    }
    found = score([chat("?", "a")] * 40, predictions=list("xyz"), against=files["w"], metric="cer")
    assert found.ranking == ["y", "z", "x"] and found.best_within_noise is True
    assert "y is within the noise of the next, z" in found.out and "x is better than w: -37.5 points" in found.out
    difference = found.runs["x"]["difference"]["cer"]
    assert difference["low"] < difference["value"] == pytest.approx(-15 / 40) and difference["high"] < 0
    assert score("rows.jsonl", predictions=list("xy")).best_within_noise is False


def test_a_plugin_registers_a_metric(score, monkeypatch):
    monkeypatch.setattr(registry, "_METRICS", dict(registry._METRICS))
    Path("near_metric.py").write_text(
        "from swift_ext import metrics\n\n\n@metrics.register('near')\ndef near(reply, reference):\n"
        "    return reply.isdigit() and abs(int(reply) - int(reference.text)) <= reference.row['slack']\n"
    )
    rows = [chat("?", "10", slack=slack) for slack in (1, 3)]
    found = score(rows, predictions=write_replies("p", ["12"] * 2), metric="near", external_plugins="near_metric.py")
    assert figures(found.runs["p"]["scores"]) == {"near": 0.5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"predictions": "long"}, "long has 2 replies, and the dataset has 1 rows"),
        ({"predictions": "rows.jsonl"}, 'has a "response"'),
        ({"predictions": "absent"}, "There is no file"),
        ({"dataset": "absent.jsonl"}, "There is no dataset"),
        ({"metric": "bleu"}, "Choose from exact"),
        ({"metric": "iou"}, "needs boxes"),
        ({"metric": "json"}, "needs answers that are JSON"),
        ({"metric": "retrieval"}, "needs an embedding model"),
        ({"by": "shop"}, "No row has the column 'shop'"),
        ({"against": "base"}, "runs no model"),
        ({"max_new_tokens": 3}, "does not take --max_new_tokens"),
        ({"vllm_max_model_len": 3}, "--predictions"),
        ({"report": "p"}, "would be overwritten"),
        ({"predictions": None, "adapters": "."}, "holds no checkpoint"),
        ({"predictions": None, "adapters": "absent"}, "There is no checkpoint folder"),
    ],
)
def test_wrong_usage_is_named(score, options, message):
    write_replies("long", "ab")
    rows = write_rows(Path("rows.jsonl"), [chat("?", "a")])
    found = score(rows, **{"predictions": write_replies("p", "a"), **options})
    assert found.code == 2 and message in found.err
