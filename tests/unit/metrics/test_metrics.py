"""Every value here is worked out by hand."""

import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_ext import RowError, SetupError, metrics
from swift_ext.metrics import Reference, registry, retrieval, reward, score
from swift_ext.metrics.objects import Notation

RECEIPT = '{"shop": "Tea", "total": 7.5, "items": [{"name": "scone"}, {"name": "jam"}]}'
CALL = '<tool_call>{"name": "look", "arguments": {"at": "tea"}}</tool_call>'


def grounding(reply, names, boxes, ask="Find them.", notation=None, **objects):
    messages = [{"role": "user", "content": ask}, {"role": "assistant", "content": reply}]
    row = {"messages": messages, "objects": {"ref": names, "bbox": boxes, **objects}}
    return Reference.of(row, notation or Notation([(200, 100)]))


PETS = grounding("<ref-object><bbox> and <ref-object><bbox>", ["cat", "dog"], [[0, 0, 100, 50], [100, 50, 200, 100]])


@pytest.mark.parametrize(
    ("name", "replies", "references", "value"),
    [
        ("exact", [" 7\n", "Seven", ""], ["7", "seven", "7"], 1 / 3),
        ("exact", ["b"], [["a", "b"]], 1),
        ("exact", ["<think>8?</think>\n\n7", "<think>7", "<think></think><answer> 7 </answer>"], ["7"] * 3, 2 / 3),
        ("exact", ["7"], ["<think>\n\n</think>\n\n7"], 1),
        ("exact", [None, ""], ["", ""], 1 / 2),
        ("anls", ["Coca  cola", "kitten", "abxy", ""], ["coca Cola", "sitting", "abcd", "a"], (1 + 4 / 7 + 1 / 2) / 4),
        ("anls", ["colour"], [["hue", "color"]], 5 / 6),
        ("cer", ["kitten", "a", ""], ["sitting", "a", "xy"], (3 + 0 + 2) / (7 + 1 + 2)),
        ("cer", ["abcde"], ["a"], 4),
        ("cer", [None, "abc"], ["abcde", "abc"], 5 / 8),
        ("wer", ["the cat sat", "a  b"], ["the black cat sits", "a b"], 2 / 6),
        ("json", ['```json\n{"total": 7.50, "shop": "Tea"}\n```', "no idea"], [RECEIPT, '{"a": 1}'], 2 / 5),
        ("json", ['Here: {"a": 1, "b": "2", "c": null}.'], ['{"a": true, "b": 2, "c": null, "d": null}'], 1 / 4),
        ("json", ['{"a": "```"}'], ['{"a": "```"}'], 1),
        ("iou", ["cat[(0,0),(500,250)] and dog[(500,500),(1000,1000)]", ""], [PETS, PETS], 1.5 / 4),
        ("iou", ["dog[(0,0),(500,500)] and cat[(500,500),(1000,1000)]"], [PETS], 0),
        ("iou", ["[0, 0, 10, 5]"], ["(0,0),(10,10)"], 0.5),
    ],
)
def test_values(name, replies, references, value):
    result = score(name, replies, references)
    assert result.value == pytest.approx(value) and result.low <= result.value <= result.high


@pytest.mark.parametrize("name", metrics.names())
@pytest.mark.parametrize("rows", [1, 3])
def test_all_right_and_all_empty(name, rows):
    reference = Reference.of({"iou": PETS, "point": PETS, "call": CALL}.get(name, RECEIPT))
    best = float(metrics.get(name).higher_is_better)
    for reply, value in ((reference.text, best), ("", 1 - best), (None, 1 - best)):
        result = score(name, [reply] * rows, [reference] * rows)
        assert result.low <= result.value == value <= result.high
    assert (reward(name, reference.text, reference), reward(name, "", reference)) == (1, 0)


def test_json_names_each_field_and_counts_inventions_and_unparsable_replies():
    replies = [
        '{"shop": "Tea", "total": 9, "tip": 1, "items": [{"name": "scone"}]}',
        '{"shop": "Tea", "items": [{}',
        "7",
    ]
    result = score("json", replies, [RECEIPT, RECEIPT, "not JSON"])
    assert (result.value, result.rows) == (2 / 8, 2)
    assert {name: (part.amount, part.total) for name, part in result.parts.items()} == {
        "whole": (0, 2),
        "unparsable": (1, 2),
        "invented": (1, 4),
        "field shop": (1, 2),
        "field total": (0, 2),
        "field items[].name": (1, 4),
    }
    assert reward("json", "7", "not JSON") is None


@pytest.mark.parametrize(
    "reply",
    [
        "I see a Dog at [500, 500, 1000, 1000], and the cat: [(500, 500), (0, 0)].",
        "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(0,0),(500,500)<|box_end|>"
        "<|object_ref_start|>dog<|object_ref_end|><|box_start|>(500,500),(1000,1000)<|box_end|>",
        '```json\n[{"bbox_2d": [0,0,500,500], "label": "cat"}, {"label": "dog", "bbox_2d": [500,500,1000,1000]}]```',
        "<ref>cat</ref><box>[[0, 0, 500, 500]]</box><ref>dog</ref><box>[[500, 500, 1000, 1000]]</box>",
    ],
)
def test_every_box_format_is_read(reply):
    assert reward("iou", reply, PETS) == 1


def test_boxes_are_matched_one_to_one_for_the_most_overlap():
    cats = grounding("<ref-object><bbox><bbox>", ["cat"], [[0, 0, 20, 10], [4, 0, 24, 10]])
    # Taking the best pair first (19/21) would leave 5/12 for the other. Crossed, they give 17/23 and 7/10.
    result = score("iou", ["cat[5,0,105,100][0,0,70,100][0,0,70,100] bobcat[0,0,100,100]"], [cats])
    assert result.value == pytest.approx((85 / 115 + 7 / 10) / 2)
    assert (result.parts["precision"].value, result.parts["recall"].value) == (1 / 4, 1 / 2)
    assert reward("iou", PETS.text * 2, PETS) == 0.5


def test_a_reference_takes_only_the_boxes_of_its_reply_in_the_models_units():
    resized = Notation([(200, 100), (50, 50)], [(400, 200), (100, 100)])
    boxes = [[0, 0, 9, 9], [30, 20, 10, 5]]
    reference = grounding("<bbox>", ["cat"], boxes, "Is <ref-object> at <bbox>?", resized, image_id=[0, 1])
    assert reference.text == "[(20,10),(60,40)]" and reference.boxes == (metrics.Box((20, 10, 60, 40), "", 1),)
    assert resized.pixels(reference.boxes[0].corners, 1) == (10, 5, 30, 20)
    after = grounding(
        "<bbox> is <ref-object>, <bbox> <ref-object>", ["a", "b"], [[0, 0, 1, 1], [0, 0, 0.5, 1]], bbox_type="norm1"
    )
    assert reward("iou", "[0,0,500,1000] b [0,0,1000,1000] is a", after) == 1


def test_a_rows_answer_is_its_solution_or_last_reply_or_boxes():
    asked, replied = {"role": "user", "content": "?"}, {"role": "assistant", "content": "a"}
    assert Reference.of({"messages": [asked, replied], "answers": ["b", "a"]}).answers == ("a", "b")
    assert Reference.of({"messages": [asked, replied], "solution": 7}).answers == ("7",)
    objects = {"ref": ["cat"], "bbox": [[0, 0, 0.5, 1]], "bbox_type": "norm1"}
    assert Reference.of({"messages": [asked], "objects": objects}).text == "cat[(0,0),(500,1000)]"
    with pytest.raises(RowError, match="no answer"):
        Reference.of({"messages": [asked]})


@given(st.text('[](){},.-0123 "`ac:<>', max_size=40))
def test_any_reply_gets_a_reward_from_0_to_1(reply):
    for name in metrics.names():
        assert 0 <= reward(name, reply, {"iou": PETS, "point": PETS, "call": CALL}.get(name, RECEIPT)) <= 1


def test_retrieval():
    passages = dict(zip("abcd", np.array([[0.5], [0.9], [0.5], [0.1]]), strict=True))
    queries = [retrieval.Query(key, np.ones(1), set(own)) for key, own in (("p", "a"), ("q", "ad"), ("q", "b"))]
    found = [(places, "".join(first)) for places, first in retrieval.search(queries, passages)]
    assert found == [([3], "bcad"), ([2, 3], "cad"), ([1], "bc")]
    tally = {name: share.amount for name, share in retrieval.ranking_tally([2, 7], 2).items()}
    ndcg = (1 / math.log2(3) + 1 / 3) / (1 + 1 / math.log2(3))
    assert tally == pytest.approx(
        {"": ndcg, "ndcg@10": ndcg, "recall@1": 0, "recall@5": 0.5, "recall@10": 1, "mrr": 0.5}
    )
    assert {share.amount for share in retrieval.ranking_tally([1], 1).values()} == {1}
    assert {share.amount for share in retrieval.ranking_tally([], 1).values()} == {0}


def test_a_metric_of_ones_own(monkeypatch):
    monkeypatch.setattr(registry, "_METRICS", dict(registry._METRICS))
    metrics.register("longer", higher_is_better=False)(lambda reply, reference: len(reply) > len(reference.text))
    assert score("longer", ["aa", "a", "a", None], ["a"] * 4).value == 0.5 and reward("longer", "a", "a") == 1
    with pytest.raises(SetupError, match="built in"):
        metrics.register("cer")
    with pytest.raises(SetupError, match="exact, anls"):
        metrics.get("bleu")


def test_importing_loads_nothing_heavy():
    code = "import sys, swift_ext.metrics; assert not {'torch', 'numpy', 'scipy', 'swift'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
