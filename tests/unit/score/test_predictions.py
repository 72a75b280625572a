"""Scoring stored replies, which needs no model."""

import json
from pathlib import Path

import pytest
from PIL import Image

from swift_ext.metrics import registry
from tests.scoring import write_replies
from tests.support import ROOT, chat
from tests.training import write_rows

CASES = ROOT / "tests" / "cases" / "scores"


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
    assert (run["scores"]["exact"]["low"], run["scores"]["exact"]["high"]) == (None, None)
    assert {name: (each["rows"], each["scores"]["exact"]["value"]) for name, each in run["by"]["kind"].items()} == {
        "3": (1, 1),
        "city": (2, 0.5),
    }
    assert "exact, anls, chosen from the rows" in found.out and "66.7% (too few draws for an interval)" in found.out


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
    assert found.runs["p"]["scores"]["exact"] == {"value": 0.5, "low": None, "high": None, "amount": 4, "total": 8}
    assert "8 rows, in 2 groups" in found.out


def test_repeated_rows_are_one_draw_and_a_small_slice_has_no_interval(score):
    rows = [chat(f"{number}?", "a", kind=number < 2) for number in range(10)]
    once = score(rows, predictions=write_replies("p", "aaaaabbbbb"), metric="exact").runs["p"]["scores"]["exact"]
    found = score(rows * 9, predictions=write_replies("p", "aaaaabbbbb" * 9), metric="exact", by="kind")
    again = found.runs["p"]["scores"]["exact"]
    assert (again["low"], again["high"]) == pytest.approx((once["low"], once["high"])) and once["low"] < 0.2
    assert "100.0% (too few draws for an interval)" in found.out and "37.5% (8.5 to 75.5)" in found.out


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


def test_objects_of_the_wrong_form_fail_their_row_alone(score):
    box = {"bbox": [[0, 0, 9, 9]]}
    rows = [chat("?", "<bbox>", objects={**box, **fault}) for fault in ({"ref": 7}, {"image_id": ["a"]})]
    found = score([*rows, chat("?", "[1, 2, 3, 4]")], predictions=write_replies("p", "abc"))
    assert [each["cause"] for each in found.runs["p"]["failed"]] == ["bad_objects"] * 2


def test_runs_are_ranked_and_compared_with_noise_told_from_a_lead(score):
    files = {
        name: write_replies(name, "a" * right + "b" * (40 - right))
        for name, right in zip("wxyz", (5, 20, 36, 35), strict=True)
    }
    found = score(
        [chat(f"{number}?", "a") for number in range(40)], predictions=list("xyz"), against=files["w"], metric="cer"
    )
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
        ({"metric": "call"}, "end in a tool call"),
        ({"box_scale": "1"}, 'needs rows with "objects"'),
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


@pytest.mark.parametrize(
    ("dataset", "predictions", "metric", "value"),
    [
        ("answers.csv", "answers_right.jsonl", None, 1),
        ("chart.jsonl", "chart_wrong.jsonl", None, 0),
        ("val.jsonl", "val_right_reordered.jsonl", "exact", 1),
        ("marked-answer/rows.jsonl", "marked-answer/replies.jsonl", "exact", 1),
        ("stored/sheet.csv", "stored/wrong.jsonl", "exact", 0),
        ("stored/sheet.csv", "stored/sheet.csv", "exact", 0),
        ("stored/infer_out.jsonl", "stored/infer_out.jsonl", "exact", 0.125),
        ("stored/numbers.jsonl", "stored/numbers_right.jsonl", "exact", 1),
        ("stored/rows.csv", "stored/empty_reply.csv", "exact", 0.75),
        ("stored/rows.csv", "stored/capital.csv", "exact", 1),
    ],
)
def test_files_as_people_save_them(score, dataset, predictions, metric, value):
    found = score(CASES / dataset, predictions=CASES / predictions, metric=metric)
    (run,) = found.runs.values()
    assert run["scores"][found.metrics[0]]["value"] == value and not run["failed"] and "iou" not in found.metrics


def test_two_wins_are_within_the_noise(score):
    found = score(CASES / "two.jsonl", predictions=CASES / "two_right.jsonl", against=CASES / "two_wrong.jsonl")
    assert "two_right.jsonl is within the noise of two_wrong.jsonl" in found.out


def test_replies_that_name_their_rows_must_fit_them(score):
    rows = [chat(f"{number}?", str(number), id=number) for number in range(3)]
    lines = [{**row, "response": row["id"], "file": "old/rows.jsonl", "line": row["id"] + 1} for row in rows]

    def scored(lines):
        found = score(rows, predictions=write_rows(Path("p"), lines), metric="exact")
        return found.err if found.code else found.runs["p"]["scores"]["exact"]["value"]

    assert scored(lines[::-1]) == scored([{**line, "file": "renamed.jsonl"} for line in lines[::-1]]) == 1
    assert scored([{"ID": number, "response": number} for number in (2, 0, 1)]) == 1
    assert "no reply to 1 of the 3 rows" in scored(lines[1:])
    assert "as if from two runs" in scored([*lines, {**lines[0], "response": "other"}])
    assert "another question" in scored([{**line, "line": 4 - line["line"]} for line in lines])
    sheet = write_rows(Path("sheet.jsonl"), [{"question": "?", "response": "a"}])
    assert "compared with themselves" in score(sheet, predictions=sheet).err


def test_stored_boxes_are_read_on_their_models_scale_or_stop_the_command(score):
    Image.new("RGB", (1200, 900)).save("a.png")
    boxes = [[100 * number, 300, 100 * number + 250, 640] for number in range(1, 5)]
    rows = [chat("<image>?", "<bbox>", images=["a.png"], objects={"bbox": [box]}) for box in boxes]
    resized = [
        str([round(x * scale) for x, scale in zip(box, [728 / 1200, 532 / 900] * 2, strict=True)]) for box in boxes
    ]
    labelled = write_rows(Path("p"), [{"response": reply, "labels": reply} for reply in resized])
    run = score(rows, predictions=labelled).runs["p"]
    assert run["scores"]["iou"]["value"] == 1 and run["replies"][0]["boxes"][0]["bbox"] == pytest.approx(
        boxes[0], abs=2
    )
    shares = [str([x / side for x, side in zip(box, [1200, 900] * 2, strict=True)]) for box in boxes]
    for replies, scale in ((resized, None), (list(map(str, boxes)), "pixels"), (shares, "1")):
        found = score(rows, predictions=write_replies("p", replies))
        assert found.code == 2 and "may not run from 0 to 1000" in found.err
        if scale:
            assert score(rows, predictions="p", box_scale=scale).runs["p"]["scores"]["iou"]["value"] == pytest.approx(1)
    assert score(rows, predictions=write_replies("p", ["[0, 0, 50, 990]"] * 4)).code == 0


def test_a_row_that_fails_the_self_test_or_is_too_long_is_named_and_not_scored(score):
    answers = ["[1, 2, 3, 4]", "from 1 and 2 to 3 and 4", "[1, 2, 1, 4]", "a" * 100_001, "[1, 2, 3, 4]"]
    replies = ["[1, 2, 3, 4]", "", "", "", "-" * 100_001]
    found = score([chat("?", each) for each in answers], predictions=write_replies("p", replies), metric="iou")
    run = found.runs["p"]
    assert (run["scores"]["iou"]["amount"], run["scores"]["iou"]["total"]) == (1, 2)
    causes = ["unscorable_reference", "unscorable_reference", "reference_too_long", "reply_too_long"]
    assert [each["cause"] for each in run["failed"]] == causes and "3 of 5 rows have an answer that" in found.out


def test_a_row_that_ends_in_a_tool_call_is_scored_by_it(score):
    Image.new("RGB", (200, 100)).save("a.png")
    call = {"id": "1", "type": "function", "function": {"name": "click", "arguments": '{"at": "<bbox>"}'}}
    row = chat("<image>Send it.", images=["a.png"], objects={"bbox": [[20, 10, 120, 60]]})
    row["messages"].append({"role": "assistant", "content": "I press Send.", "tool_calls": [call]})
    reply = "<tool_call>\n<function=click>\n<parameter=at>\n[{}, 590]\n</parameter>\n</function>\n</tool_call>"
    found = score([row] * 2, predictions=write_replies("p", [reply.format(590), reply.format(610)]), report="r.html")
    scores = found.runs["p"]["scores"]
    assert figures(scores) == {"call": 0.5} and figures(scores["call"]["parts"])["name"] == 1


def test_a_recipes_training_flags_are_passed_over(score):
    flags = {"check_model": "false", "strict": "true", "lora_rank": 4, "report_to": ["none", "wandb"]}
    assert score([chat("?", "a")], predictions=write_replies("p", "a"), **flags).code == 0
