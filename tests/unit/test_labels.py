"""What `check` finds in the labels, without a model."""

import json
from pathlib import Path

import pytest

from swift_ext.check.labels import Label, LabelledRow, label_warnings
from swift_ext.errors import Origin

CARDS = Path(__file__).parents[3] / "shared" / "data" / "set-cards"


def row(question, reply, image=None, **columns):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return {"messages": messages, "images": [] if image is None else [str(image)], **columns}


def labelled(rows, split="training", teaches=True):
    labels = (Label.of(each, each["images"], teaches) for each in rows)
    return [LabelledRow(split, Origin(split, line), label) for line, label in enumerate(labels, 1)]


def named(rows):
    return [(each.origin.line, each.cause) for each in label_warnings(rows)]


def test_repeats_and_conflicts():
    rows = labelled([row("Q", "a", 1), row("Q", "a", 2), row("Q", "a ", 1), row("R", "b", 1), row("R", "c", 1)])
    assert named(rows * 2) == [(3, "repeated_row"), (4, "conflicting_replies"), (5, "conflicting_replies")]
    assert "'c', and training:4 answers the same prompt 'b'" in list(label_warnings(rows))[-1].detail
    texts = [row("Q", "a")]
    assert named(labelled(texts) + labelled(texts, "validation")) == [(1, "shared_with_training")]


def test_a_category_is_part_of_the_prompt_and_a_box_of_the_reply():
    found = [("cat", [1, 1, 2, 2]), ("dog", [3, 3, 4, 4]), ("dog", [5, 5, 6, 6])]
    rows = [row("Find <ref-object>.", "<bbox>", 1, objects={"ref": [name], "bbox": [box]}) for name, box in found]
    assert named(labelled(rows)) == [(2, "conflicting_replies"), (3, "conflicting_replies")]


def test_preference_rows_may_answer_one_prompt_in_many_ways():
    rows = [row("Q", chosen, rejected_response=rejected) for chosen, rejected in ("ab", "ac", "db", "ab")]
    assert named(labelled(rows, teaches=False)) == [(4, "repeated_row")]


BILL = '{"total": 1.5, "date": null, "items": [{"name": "a", "price": 2}]}'


@pytest.mark.parametrize("one_question", [True, False])
@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (BILL[:-1], "not valid JSON"),
        (BILL.replace('"', "'"), "not valid JSON"),
        ("[" * 9999, "not valid JSON"),
        ('{"total": 1, "items": []}', "lacks the field date"),
        ('{"total": 1, "date": "x", "items": [{"name": "a", "price": 2}, {"name": "b"}]}', "field items[].price"),
        ('{"total": "1", "date": "x", "items": []}', "total is text"),
        (f"```json\n{BILL}\n```", "code block"),
        ("I cannot read it.", "are a JSON object"),
        ('<think>Hm.</think>\n{"date": "x", "total": null, "items": [], "note": 1}', None),
    ],
    ids=range(9),
)
def test_a_reply_that_breaks_the_form_of_json(reply, words, one_question):
    rows = [row("Read." if one_question else f"Read {n}.", each, n) for n, each in enumerate([*[BILL] * 11, reply])]
    warnings = list(label_warnings(labelled(rows)))
    assert [(each.origin.line, words in each.detail) for each in warnings] == ([(12, True)] if words else [])


@pytest.mark.parametrize(
    ("usual", "reply", "is_odd"),
    [
        ("3", "three", True),
        ("cat", "Cat.", True),
        ("cat", "I think that this one shows a cat.", True),
        ("cat", "guinea pig", False),
        ("<bbox>", "None.", False),
        ("[laughs] Yes.", "[sighs] No.", False),
    ],
)
def test_replies_to_one_question(usual, reply, is_odd):
    rows = [row("Q", each, number) for number, each in enumerate([*[usual] * 11, reply])]
    assert named(labelled(rows)) == [(12, "odd_reply")] * is_odd


def test_each_question_has_a_form_of_its_own():
    rows = [row("Read.", BILL, n) for n in range(90)] + [row("How many?", "3", n) for n in range(5)]
    assert not named(labelled(rows))


@pytest.mark.skipif(not CARDS.is_dir(), reason="needs the SET cards")
def test_the_cards_raise_no_alarm():
    sides = [list(map(json.loads, (CARDS / name).read_text().splitlines())) for name in ("train.jsonl", "test.jsonl")]
    assert not named(labelled(sides[0]) + labelled(sides[1], "validation"))
