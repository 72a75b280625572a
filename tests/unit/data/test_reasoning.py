"""Reasoning, calls and boxes as people write them, in training, inference and the checker."""

import json
import re
from itertools import pairwise
from os.path import commonprefix

import pytest
from datasets import Dataset

from swift_ext import RowError
from swift_ext.data import turns
from tests.checking import check  # noqa: F401
from tests.qwen import NO_THINKING, QWEN2_5, QWEN3, QWEN3_5
from tests.support import ROOT, SMOL, TALL, WIDE, chat, opt_in, pieces_of, template_for
from tests.training import write_rows
from tests.unit.data.test_sources import load

CASES = ROOT / "tests" / "cases" / "reports"
LARGE = str(CASES / "written-boxes" / "wide.png")
ZOOM = {"name": "zoom", "arguments": {"times": 2}}
THOUGHT = "<think>\nHm.\n</think>\n\n"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def after_question(*messages, **columns):
    return {"messages": [turn("user", "Which?"), *messages], **columns}


def texts(template, row, key="input_ids"):
    return [template.tokenizer.decode([t for t in piece[key] if t >= 0]) for piece in pieces_of(template.plan(row))]


def cause(template, row):
    try:
        template.plan(row)
    except RowError as error:
        return error.cause


def case(name):
    rows, _, errors = load(CASES / name / "rows.jsonl")
    assert not errors
    return rows


@pytest.mark.parametrize("family", [QWEN3_5, QWEN3])
def test_reasoning_under_a_key_or_without_its_opening_tag_is_the_inline_one(check, family):  # noqa: F811
    template, rows = template_for(family), case("reasoning-key")
    first, *others = (texts(template, row) for row in rows)
    assert first[0].endswith("assistant\n<think>\nOne hue fills it.\n</think>\n\nRed.<|im_end|>")
    assert others == [first] * 2
    template.set_mode("transformers")
    first, *others = (texts(template, {**row, "messages": [*row["messages"], turn("user", "Why?")]}) for row in rows)
    assert ("One hue" in first[0], others) == (family == QWEN3, [first] * 2)
    found = check(CASES / "reasoning-key" / "rows.jsonl", family=family, **opt_in(family))
    assert (found.code, [each for each in found.named if each[1] == "error"]) == (0, [])


def test_calls_are_read_after_reasoning_and_as_a_list(check):  # noqa: F811
    template = template_for(QWEN3)
    two, four = (f'<tool_call>\n{{"name": "zoom", "arguments": {{"times": {n}}}}}\n</tool_call>' for n in (2, 4))
    taught = [
        texts(template, row, "labels")[0].removesuffix("<|im_end|>Red.<|im_end|>") for row in case("thought-in-call")
    ]
    assert taught == [two, f"<think>\nIt is small.\n</think>\n\n{two}", f"{two}\n{four}"]
    assert check(CASES / "thought-in-call" / "rows.jsonl", family=QWEN3, **opt_in(QWEN3)).code == 0


def test_every_way_to_write_a_reasoned_call_gives_the_same_tokens(tmp_path):
    openai = [{"id": "1", "type": "function", "function": {"name": "zoom", "arguments": '{"times": 2}'}}]
    anthropic = [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "tool_use", "id": "1", "name": "zoom", "input": {"times": 2}},
    ]
    replies = [
        turn("assistant", THOUGHT, tool_calls=openai),
        *(turn("assistant", None, tool_calls=openai, **{key: "Hm."}) for key in ("reasoning_content", "thinking")),
        turn("assistant", "", tool_calls=openai, reasoning="Hm.", reasoning_content="Hm.", refusal=None, id="m1"),
        turn("assistant", None, function_call=openai[0]["function"], reasoning="Hm."),
        turn("tool_call", json.dumps(ZOOM), reasoning_content="Hm."),
        turn("tool_call", f"Hm.\n</think>\n{[ZOOM]}"),
        turn("tool_call", f"{THOUGHT}<tool_call>\n{json.dumps(ZOOM)}\n</tool_call>"),
        turn("tool_call", openai, reasoning="Hm."),
    ]
    template = template_for(QWEN3_5)
    expected = texts(template, after_question(turn("assistant", THOUGHT), turn("tool_call", ZOOM)))
    assert expected[0].count("Hm.") == expected[0].count("<function=zoom>") == 1
    rows = list(map(after_question, replies))
    loaded, _, errors = load(write_rows(tmp_path / "rows.jsonl", [*rows, after_question(turn("assistant", anthropic))]))
    assert not errors
    assert [texts(template, row) for row in (*rows, *loaded)] == [expected] * (2 * len(rows) + 1)


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        (turn("assistant", "A", thought="Hm."), "unread_text"),
        (turn("assistant", "A", steps=[{"type": "text", "text": "Hm."}]), "unread_text"),
        (turn("assistant", None, tool_calls=[ZOOM], analysis="Hm."), "unread_text"),
        (turn("assistant", "A", reason="Hm.", finish_reason="stop"), "unread_text"),
        (turn("assistant", "A", image_caption="A red square."), "unread_text"),
        (turn("user", "A", reasoning="Hm."), "unread_text"),
        (turn("assistant", "A", id="a", messageId="b", name="c", created_at="d", metadata={"by": "e"}, n=1), None),
        (turn("assistant", "A", reasoning="Hm.", reasoning_content="No."), "bad_reasoning"),
        (turn("assistant", "<think>No.</think>A", reasoning="Hm."), "bad_reasoning"),
        (turn("assistant", "<think>Cut of"), "bad_reasoning"),
        (turn("assistant", "First <think>Hm.</think>A"), "bad_reasoning"),
        (turn("assistant", "", reasoning="Hm."), "empty_reply"),
        (turn("tool_call", "zoom(2)"), "bad_tool_call"),
        (turn("tool_call", {"name": "zoom", "args": {"times": 2}}), "bad_tool_call"),
        (turn("tool_call", {"name": "zoom", "arguments": "times=2"}), "bad_tool_call"),
    ],
)
def test_text_that_would_be_lost_is_named(tmp_path, reply, named):
    template, row = template_for(QWEN3_5), after_question(reply)
    assert cause(template, row) == named
    loaded, _, errors = load(write_rows(tmp_path / "rows.jsonl", [chat("A", "B"), row]))
    assert (errors[0][1] if errors else cause(template, loaded[1])) == named


REASONED = chat("<image>A?", f"{THOUGHT}One.", "<image>B?", "Two.", "C?", f"{THOUGHT}Three.", images=[WIDE, TALL])


def test_each_turn_is_taught_once_after_the_prompt_that_a_server_gives_it():
    template, server = template_for(QWEN3_5), template_for(QWEN3_5, mode="transformers", enable_thinking=True)
    taught = [f"{THOUGHT}One.<|im_end|>", f"{NO_THINKING}Two.<|im_end|>", f"{THOUGHT}Three.<|im_end|>"]
    assert texts(template, REASONED, "labels") == taught
    assert [len(piece["spans"]) for piece in template.plan(REASONED)] == [1, 2, 2]
    for number, text in enumerate(texts(template, REASONED)):
        asked = {"messages": REASONED["messages"][: 2 * number + 1], "images": REASONED["images"][: number + 1]}
        assert text == texts(server, asked)[0] + taught[number].removeprefix("<think>\n")
    assert template.splits_turns(Dataset.from_list([chat("A", "B"), chat("A", "B", "C", "D")]))
    assert not template.splits_turns(Dataset.from_list([chat("A", "B")]))


def test_the_checker_counts_a_rows_turns_as_training_does(check):  # noqa: F811
    pieces = template_for(QWEN3_5).plan(REASONED)
    common = sum(len(commonprefix([a["input_ids"], b["input_ids"]])) for a, b in pairwise(pieces))
    found = check([REASONED] * 2, family=QWEN3_5, gradient_accumulation_steps=1, num_train_epochs=1, **opt_in(QWEN3_5))
    assert (found.code, found.sharing["saved"], found.plan["steps"]) == (0, 2 * common, 2)


def test_flags_and_marks_decide_which_turns_get_a_sequence():
    def taught(row=REASONED, **options):
        return [
            re.findall("One|Two|Three|[ABC]\\?", text)
            for text in texts(template_for(QWEN3_5, **options), row, "labels")
        ]

    assert taught(preserve_thinking=True) == [["One", "Two", "Three"]]
    assert taught(loss_scale="last_round") == [["Three"]]
    assert taught(loss_scale="all") == [["A?", "One"], ["B?", "Two"], ["C?", "Three"]]
    marked = [
        {**message, "loss": False} if place == 3 else message for place, message in enumerate(REASONED["messages"])
    ]
    assert taught({**REASONED, "messages": marked}) == [["One"], ["Three"]]
    second = len(template_for(QWEN3_5).plan(REASONED)[1]["input_ids"])
    assert taught(max_length=second, truncation_strategy="right") == [["One"], ["Two"]]
    assert cause(template_for(QWEN3_5, max_length=second), REASONED) == "too_long"
    assert cause(template_for(QWEN3_5), chat(*["A", "B"] * (turns.MOST_SEQUENCES + 1))) == "too_large"


def test_a_preference_pair_stays_two_sequences_and_its_rejected_reply_may_have_any_fault():
    template = template_for(QWEN3_5, mode="rlhf", loss_scale="last_round")
    planned = template.plan({**REASONED, "rejected_response": '<think>{"bbox_2d": [1, 2, 3000, 4000]}'})
    chosen, rejected = (template.tokenizer.decode(planned[f"{side}_input_ids"]) for side in ("chosen", "rejected"))
    assert (chosen.count("Hm."), rejected.count("Hm.")) == (1, 0)


def test_dropped_reasoning_takes_its_boxes_along():
    row = chat("<image>A?", "<think><bbox></think>One.", "B?", "<bbox>", images=[LARGE])
    row["objects"] = {"bbox": [[120, 90], [600, 450]]}
    first, second = texts(template_for(QWEN3_5), row, "labels")
    assert "(100,100)" in first and "(500,500)" in second


@pytest.mark.parametrize(
    "call",
    [
        turn("tool_call", {"name": "click", "arguments": {"at": "<bbox>", "on": "<ref-object>"}}),
        turn("tool_call", '{"name": "click", "arguments": {"at": <bbox>, "on": "<ref-object>"}}'),
        turn("assistant", None, tool_calls=[{"name": "click", "arguments": '{"at": <bbox>, "on": "<ref-object>"}'}]),
    ],
)
def test_a_point_in_a_call_becomes_numbers_on_the_models_scale(call):
    row = after_question(call, images=[LARGE], objects={"bbox": [[600, 225]], "ref": ['"OK"']})
    for family, point in ((QWEN3, [500, 250]), (QWEN2_5, [364, 133])):
        (text,) = texts(template_for(family, max_pixels=401408), row, "labels")
        assert json.loads(text.split("\n")[1])["arguments"] == {"at": point, "on": '"OK"'}
    assert '<parameter=at>\n[500, 250]\n</parameter>\n<parameter=on>\n"OK"\n' in texts(template_for(QWEN3_5), row)[0]


@pytest.mark.parametrize(
    ("question", "reply", "named"),
    [
        ("Go.", "<|box_start|>(900,500),(1180,780)<|box_end|>", True),
        ("Go.", '{"point_2d": [1180, 5]}', True),
        ("Go.", '{"bbox_2d": [[1, 2, 3, 4], [5, 6, 7, 5000]]}', True),
        ("Go.", '{"bbox_2d": [0.1, 0.2, 0.5, 0.6]}', True),
        ("Go.", '<points x1="1180" y1="5">it</points>', True),
        ("Go.", '<tool_call>{"name": "click", "arguments": {"coordinate": [1180, 5]}}</tool_call>', True),
        ("Find the square.", "[900, 500, 1180, 780]", True),
        ("Go.", '{"bbox_2d": [0, 0, 1000, 1000]}', False),
        ("Which years?", "[1066, 800, 1100, 814]", False),
        ("Where is the peak?", "At (-3, 2), from (1990, 2020).", False),
    ],
)
def test_written_coordinates_must_be_on_the_models_scale(question, reply, named):
    row = chat(f"<image>{question}", reply, images=[LARGE])
    assert cause(template_for(QWEN3), row) == ("box_off_scale" if named else None)


@pytest.mark.parametrize(("family", "scale"), [(QWEN2_5, "728 x 532"), (QWEN3, "1000 x 1000")])
def test_the_checker_names_a_box_in_the_stored_images_pixels(check, family, scale):  # noqa: F811
    found = check(CASES / "written-boxes" / "rows.jsonl", family=family, max_pixels=401408, **opt_in(family))
    assert found.named == [(1, "error", "box_off_scale")]
    assert scale in str(found.problems) and "objects" in str(found.problems)


@pytest.mark.parametrize("family", [QWEN3, SMOL])
def test_enable_thinking_opens_the_reply_of_any_model(family):
    (prompt,) = texts(template_for(family, mode="transformers", enable_thinking=True), chat("A"))
    assert texts(template_for(family), chat("A", f"{THOUGHT}B"))[0].startswith(prompt)
    assert prompt.endswith("<think>\n")


def test_rows_decide_whether_it_reasons_unless_a_flag_or_the_resumed_run_has(tmp_path):
    def reasons(replies, resumes=False, **options):
        rows = Dataset.from_list([chat("A", reply) for reply in replies])
        template = template_for(QWEN3_5, **options)
        return template.for_checkpoint(tmp_path).for_rows(rows, resumes).enable_thinking

    assert reasons([f"{THOUGHT}B", "B"]) is True
    assert reasons([f"{THOUGHT}B", "B", f"{NO_THINKING}B"]) is False
    assert reasons([f"{THOUGHT}B"], enable_thinking=False) is False
    (tmp_path / "args.json").write_text('{"enable_thinking": true}')
    assert template_for(QWEN3_5).for_checkpoint(tmp_path).enable_thinking is True
    assert (reasons(["B"], resumes=True), reasons(["B"])) == (True, False)
