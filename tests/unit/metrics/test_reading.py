"""References and replies are read as a person would read them."""

import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_ext import RowError, metrics
from swift_ext.metrics import Reference, registry, reward, score
from swift_ext.metrics.choice import metrics_for
from swift_ext.metrics.objects import Notation
from swift_ext.metrics.selftest import check_row

B, C, J = [100, 200, 300, 400], [500, 500, 600, 600], '{"total": "1,200.50"}'
VOTES = {"answers": ["maroon", *["red"] * 9]}
CLICK = '{"name": "computer", "arguments": {"action": "click", "coordinate": %s}}'


def row(reply, ask="?", role="assistant", **columns):
    return {"messages": [{"role": "user", "content": ask}, {"role": role, "content": reply}], **columns}


def tagged(reply, boxes, names=(), role="assistant"):
    """On an image of 2000 x 1000 pixels."""
    pixels = [[value * (2 - index % 2) for index, value in enumerate(box)] for box in boxes]
    return Reference.of(row(reply, role=role, objects={"bbox": pixels, "ref": names}), Notation([(2000, 1000)]))


def decomposed(text):
    return unicodedata.normalize("NFD", text)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "reply", "reference", "value"),
    [
        ("iou", f"{B}", {"solution": B}, 1),
        ("iou", "no idea", {"solution": B}, 0),
        ("iou", f"{C}", {"solution": [B, C]}, 0.5),
        ("iou", f"{B}", "100, 200, 300, 400", 1),
        ("iou", f"The dog is located at {B}.", f"The dog is at {B}.", 1),
        ("iou", f"{B}", f"Answer: {B}", 1),
        ("iou", f"1. cat {C}\n2. dog {B}", f"1. dog {B}\n2. cat {C}", 1),
        ("iou", f'[{{"category": "cat", "bbox": {B}}}]', f'[{{"category": "dog", "bbox": {B}}}]', 0),
        ("iou", f'[{{"bbox_2d": {B}, "label": "cat"}}]', tagged('[{"bbox_2d": <bbox>, "label": "dog"}]', [B]), 0),
        ("iou", f'[{{"bbox_2d": {B}, "label": "Dog"}}]', tagged('[{"bbox_2d": <bbox>, "label": "dog"}]', [B]), 1),
        ("iou", "red car[(5,5),(9,9)] and cat[(1,2),(3,4)]", "cat[(1,2),(3,4)] a red car[(5,5),(9,9)]", 1),
        ("iou", "cat[(5,5),(9,9)] and red car[(1,2),(3,4)]", "cat[(1,2),(3,4)] a red car[(5,5),(9,9)]", 0),
        ("iou", f"{C}", [f"{B}", f"{C}"], 1),
        ("iou", f"{C}", {"answers": [B, C]}, 1),
        ("iou", f"Not {C}, but \\boxed{{{B}}}", B, 1),
        ("iou", "[11, 10, 13, 12]", tagged("<bbox>", [[10.6, 10.4, 12.6, 12.4]]), 1),
        ("iou", "None.", "There is no dog.", 1),
        ("iou", f"{B}", {"solution": []}, 0),
        ("iou", "nonsense", "top left", None),
        ("json", f"From [image 1]: {J}", J, 1),
        ("json", f"See [1].\n```json\n{J}\n```", J, 1),
        ("json", f"{J} See [1] and {{this}}.", J, 1),
        ("json", f"It is \\boxed{{{J}}}", J, 1),
        ("json", '{"f": "x + \\\\boxed{1}"}', '{"f": "y + \\\\boxed{1}"}', 0),
        ("json", '{"a": 2}', {"answers": [{"a": 1}, {"a": 2}]}, 1),
        ("json", json.dumps({decomposed("é"): decomposed("é")}), '{"é": "é"}', 1),
        ("exact", decomposed("Café 한국어"), "Café 한국어", 1),
        ("cer", "Café 한국어", decomposed("Café 한국어"), 1),
        ("exact", "<think>Count them.</think> It has \\boxed{4}.", "4", 1),
        ("exact", "I count its faces. <answer>6</answer> Done.", "6", 1),
        ("exact", "<reason>B rolls.</reason>\n<answer>B</answer>", "<reason>No.</reason>\n<answer>B</answer>", 1),
        ("exact", "<answer>So $\\boxed{\\frac{1}{2}}$</answer>", "\\frac{1}{2}", 1),
        ("exact", "\\boxed{\\text{B}}", "B", 1),
        ("exact", "<answer>4</answer> or <answer>5</answer>", "4", 0),
        ("exact", "<think>\\boxed{4}</think>5", "4", 0),
        ("exact", "100", {"solution": B}, 0),
        ("exact", "4", [3, 4], 1),
        ("exact", "", {"answers": ["", "cat"]}, 0),
        ("wer", "y = \\boxed{3}", "x = \\boxed{3}", 2 / 3),
        ("cer", "It is \\boxed{3}", "3", 1),
        ("anls", "12", "13", 0.5),
        ("anls", "123", "145", 0),
        ("vqa", "maroon", VOTES, 0.3),
        ("vqa", "Red.", VOTES, 1),
        ("vqa", "Two dogs", {"answers": [{"answer": each} for each in ["the 2 dogs"] * 3 + ["cats"] * 7]}, 0.9),
        ("vqa", "dont know", {"answers": ["don't know"] * 2 + ["no"] * 8}, 0.6),
        ("vqa", "", {"answers": ["a"] * 10}, 0),
        ("relaxed", "25.0", "25", 1),
        ("relaxed", "105", "100", 1),
        ("relaxed", "105.1", "100", 0),
        ("relaxed", "25%", "0.25", 1),
        ("relaxed", "0.0", "0", 1),
        ("relaxed", "0.01", "0", 0),
        ("relaxed", "yes", "Yes", 1),
        ("point", "(150, 390)", B, 1),
        ("point", "(150, 410)", B, 0),
        ("point", "(530, 540)", {"solution": [500, 500]}, 1),
        ("point", "(530, 541)", {"solution": [500, 500]}, 0),
        ("point", "[0.9, 0.9]", "[0.5, 0.5]", 0),
        ("point", "[550, 550], [150, 250]", {"solution": [B, C]}, 1),
        ("point", "[150, 250] [900, 900]", B, 0.5),
        ("call", CLICK % [110, 390], tagged(CLICK % '"<bbox>"', [B], role="tool_call"), 1),
        ("call", CLICK % [90, 390], tagged(CLICK % "<bbox>", [B], role="tool_call"), 0),
        ("call", CLICK % [110, 390], tagged(CLICK % "<bbox>", [[200, 300], B], role="tool_call"), 1),
        ("call", CLICK % [110, 390], tagged(CLICK % "<bbox>", [[200, 300]], role="tool_call"), 0),
        ("call", CLICK % [510, 490], row(CLICK % [500, 500], role="tool_call"), 1),
        ("call", call("click", x=510, y=490), call("click", x=500, y=500), 1),
        ("call", call("add", x=1, y=3), call("add", x=1, y=2), 0),
        ("call", call("pages", span=[1, 6]), row(call("pages", span=[1, 5]), images=["a.png"]), 0),
        ("call", call("b") + call("a"), call("a") + call("b"), 1),
        ("call", call("a") + call("a"), call("a"), 0),
        ("call", call("a", n="7"), call("a", n=7), 0),
        ("call", call("a", n=7, spare=1), call("a", n=7), 0),
        ("call", "Hello", "Hello", None),
        ("exact", "<function=a><parameter=n>\n7\n</parameter></function>", call("a", n=7), 1),
    ],
)
def test_rewards(name, reply, reference, value):
    assert reward(name, reply, reference) == pytest.approx(value)


def test_precision_and_recall_match_as_pycocotools_does():
    """The first box takes the first true one at 0.54. The pairs with the most overlap in all are both below a half."""
    found = score("iou", ["[130,0,230,100] [58,0,158,100]"], ["[100,0,200,100] [168,0,268,100]"])
    assert (found.parts["recall"].value, found.parts["precision"].value) == (0.5, 0.5)
    assert found.value == pytest.approx((62 / 138 + 58 / 142) / 2)


def test_a_calls_name_and_each_argument_have_a_score():
    replies = [call("type", text="a", enter=False), call("key", text="a", enter=True), "Hm.", call("wait")]
    found = score("call", replies, [call("type", text="a", enter=True)] * 3 + [call("wait")])
    assert found.value == 1 / 4
    assert {name: part.value for name, part in found.parts.items()} == pytest.approx(
        {"name": 2 / 4, "arguments": 3 / 6, "unparsable": 1 / 4, "argument text": 2 / 3, "argument enter": 1 / 3}
    )


def test_a_document_is_wholly_right_only_with_no_field_wrong_or_invented():
    replies = ['{"a": 1, "b": 2}', '{"a": 1, "b": 3}', '{"a": 1, "b": 2, "c": 3}']
    assert score("json", replies, replies[:1] * 3).parts["whole"].value == 1 / 3


def test_a_models_reply_is_never_its_reference():
    assert Reference.of(row("Rome", response="Rome", labels="Paris")).answers == ("Paris",)
    assert Reference.of(row("Rome", swift_ext_source={"Response": "Rome", "Answer": "Paris"})).answers == ("Paris",)
    with pytest.raises(RowError, match="no answer"):
        Reference.of(row("Rome", response="Rome", file="rows.jsonl", line=1))


def test_texts_past_the_limit_are_not_compared():
    with pytest.raises(RowError, match="100,000"):
        Reference.of("a" * 100_001)
    with pytest.raises(RowError, match="2,000"):
        Reference.of("[1,2,3,4]" * 2001)
    assert reward("iou", f"{'-' * 100_000}{B}", B) == reward("iou", "-" * 100_001, "[]") == 0
    assert reward("iou", f"<think>{'-' * 100_000}</think>{'<ref>' * 19_000}{B}", B) == 1


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("iou", "left 100 top 200 right 300 bottom 400"),
        ("iou", [100, 200, 100, 400]),
        ("iou", {"answers": B}),
        ("iou", "(100, 200)"),
        ("point", "the red button"),
        ("json", "{'total': 7}"),
        ("call", row('{"name": "click", "arguments": {', role="tool_call")),
        ("exact", "<think>The answer is 4."),
        ("cer", "<answer></answer>"),
    ],
)
def test_a_row_that_a_metric_misreads_is_an_error(name, reference):
    with pytest.raises(RowError, match=f"unscorable_reference.*metric {name} "):
        check_row([name], Reference.of(reference))


def test_rows_with_nothing_to_find_or_no_agreement_pass_and_users_metrics_are_only_doubted(monkeypatch):
    for name, reference in (("iou", "[]"), ("point", "No dog."), ("cer", ""), ("vqa", {"answers": list("bcdefghijk")})):
        assert check_row([name], Reference.of(reference), must_apply=True) == []
    assert check_row(["iou", "exact"], Reference.of("Paris")) == check_row(["json"], Reference.of("Paris")) == []
    monkeypatch.setattr(registry, "_METRICS", dict(registry._METRICS))
    metrics.register("short")(lambda reply, reference: len(reply) < 9)
    assert [each.cause for each in check_row(["short"], Reference.of("Paris"))] == ["doubtful_reward"]


@pytest.mark.parametrize(
    ("rows", "chosen"),
    [
        ([row('{"title": "Sales", "values": [120, 135, 150, 170]}')], ["json"]),
        ([row("[120, 135, 150, 170]", "List the chart's values.")], ["json"]),
        ([row("[120, 135, 150, 170]", "What was sold in each quarter?")], ["json", "iou"]),
        ([row("[4, 3, 2, 1]")], ["json"]),
        ([row(f"{B}"), row("There is no dog.")], ["iou"]),
        ([row(f'{{"bbox": {B}, "total": 7}}')], ["json", "iou"]),
        ([row('[{"point_2d": [5, 6], "label": "cat"}]')], ["point"]),
        ([row("(5, 6)", "Click the button.")], ["point"]),
        ([row("(5, 6)", "Solve it.")], ["exact", "anls"]),
        ([row(CLICK % [1, 2], role="tool_call")] * 2 + [row("Done.")], ["call", "exact", "anls"]),
        ([VOTES], ["vqa"]),
        ([{"answers": ["Dr. Lee", "Lee"]}], ["exact", "anls"]),
        ([row("25.5"), row("13"), row("Yes")], ["relaxed", "exact", "anls"]),
        ([row("7", "Which digit?")], ["exact", "relaxed", "anls"]),
    ],
)
def test_metrics_are_chosen_from_what_the_rows_mean(rows, chosen):
    assert metrics_for(list(map(Reference.of, rows))) == chosen


def each_of(form, between=" "):
    return lambda things: between.join(form.format(*place, name=name) for name, place in things)


def as_json(write, around="{}"):
    return lambda things: around.format(json.dumps([write(name, place) for name, place in things]))


MARKED_BOXES = [
    each_of("<|object_ref_start|>{name}<|object_ref_end|><|box_start|>({0},{1}),({2},{3})<|box_end|>", ""),
    each_of("<ref>{name}</ref><box>[[{0}, {1}, {2}, {3}]]</box>"),
    each_of("<box>{0} {1} {2} {3}</box> is <ref>{name}</ref>", ", "),
    as_json(lambda name, box: {"bbox_2d": box, "label": name}, "```json\n{}\n```"),
    as_json(lambda name, box: {"Category": name, "box": box}, "<think>[1, 2, 3, 4]?</think><answer>{}</answer>"),
    as_json(lambda name, box: {"class": name, "box": dict(zip(("x1", "y1", "x2", "y2"), box, strict=True))}),
    as_json(lambda name, box: {name: box}),
    lambda things: json.dumps({"boxes": [box for _, box in things], "labels": [name for name, _ in things]}),
    lambda things: str([{"name": name, "bbox": tuple(box)} for name, box in things]),
]
PROSE_BOXES = [each_of("{name}[({0},{1}),({2},{3})]"), each_of("I see a {name} at [{0}, {1}, {2}, {3}].", "\n")]
POINTS = [
    as_json(lambda name, point: {"point_2d": point, "label": name}),
    as_json(lambda name, point: {"x": point[0], "y": point[1], "name": name}),
    each_of("<|object_ref_start|>{name}<|object_ref_end|><|point_start|>[[{0}, {1}]]<|point_end|>"),
    each_of('<points x1="{0}" y1="{1}" alt="{name}">{name}</points>'),
    each_of("<ref>{name}</ref> ({0}, {1})"),
]
NAMES = st.lists(st.sampled_from(["cat", "red car", "猫", "café", "door 2"]), min_size=1, max_size=3, unique=True)


def assert_best_and_lower_after_changes(name, true, changed, references, replies):
    for write_reference in references:
        reference = Reference.of(write_reference(true))
        assert check_row([name], reference, must_apply=True) == []
        for write in replies:
            assert reward(name, write(true), reference) == 1, (write(true), reference.text)
            assert reward(name, write(changed), reference) < 1, (write(changed), reference.text)


@pytest.mark.parametrize("metric", ["iou", "point"])
@settings(max_examples=15)
@given(NAMES, st.data())
def test_places_in_every_notation(metric, names, data):
    corner = st.integers(0, 400)
    things = []
    for name in names:
        x, y = data.draw(corner), data.draw(corner)
        things.append((name, [x, y, x + 1 + data.draw(corner), y + 200] if metric == "iou" else [x, y]))
    (name, place), *rest = things
    moved = [*place[:-1], place[-1] + (1 if metric == "iou" else 51)]
    changed = data.draw(st.sampled_from([[(name, moved), *rest], [("owl", place), *rest], rest, things + things[:1]]))
    forms = (MARKED_BOXES, MARKED_BOXES + PROSE_BOXES) if metric == "iou" else (POINTS, POINTS)
    assert_best_and_lower_after_changes(metric, things, changed, *forms)


SCALARS = st.one_of(st.integers(-9, 99), st.booleans(), st.none(), st.sampled_from(["tea", "a}[", 'é "b"', "007", 0.5]))
VALUES = st.one_of(SCALARS, st.lists(SCALARS, max_size=2), st.dictionaries(st.sampled_from("pq"), SCALARS))
FIELDS = st.dictionaries(st.sampled_from(["a", "text", "größe"]), VALUES, min_size=1)
DOCUMENTS = [
    json.dumps,
    lambda value: f"```json\n{json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False)}\n```",
    lambda value: f"From [image 1] (see [2]): {decomposed(json.dumps(value, ensure_ascii=False))}. {{Done}}",
    lambda value: f'<think>{{"a": 1}}</think>Here. <answer>{json.dumps(value)}</answer>',
]


def xml(form, arguments, spell):
    return "".join(form.format(key, each if isinstance(each, str) else spell(each)) for key, each in arguments.items())


CALLS = [
    lambda name, arguments: "Action: I look.\n" + call(name, **arguments),
    lambda name, arguments: json.dumps({"name": name, "parameters": arguments}),
    lambda name, arguments: json.dumps([{"function": {"name": name, "arguments": json.dumps(arguments)}}]),
    lambda name, arguments: f"Action: {name}\nAction Input: {arguments}\nObservation:",
    lambda name, arguments: "<tool_call>\n<function={}>\n{}</function>\n</tool_call>".format(
        name, xml("<parameter={}>\n{}\n</parameter>\n", arguments, json.dumps)
    ),
    lambda name, arguments: "<tool_call>{}\n{}</tool_call>".format(
        name, xml("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", arguments, str)
    ),
]


@settings(max_examples=25)
@given(FIELDS, st.data())
def test_fields_and_calls_in_every_notation(fields, data):
    key = data.draw(st.sampled_from(list(fields)))
    without = {name: value for name, value in fields.items() if name != key}
    changed = data.draw(st.sampled_from([{**fields, key: "other"}, without, {**without, "other": fields[key]}]))
    assert_best_and_lower_after_changes("json", fields, changed, DOCUMENTS, DOCUMENTS)
    forms = [lambda given, write=write: write(*given) for write in CALLS]
    other = data.draw(st.sampled_from([("look", changed), ("other", fields), ("look", {**fields, "spare": 1})]))
    assert_best_and_lower_after_changes("call", ("look", fields), other, forms, forms)
