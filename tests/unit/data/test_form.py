"""A row of any form is planned or is that row's error, and a bug of ours is never blamed on a row."""

import copy
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_ext.data import layouts, planning, rules
from swift_ext.data.skipped import SkippedRows
from swift_ext.data.summary import likely_fix
from swift_ext.errors import Facts, Origin, RowError
from tests.support import EMBED, FRAMES, WIDE, chat, template_for
from tests.training import write_rows
from tests.unit.data.test_sources import load

TOOL = {"type": "function", "function": {"name": "zoom", "description": "Zoom.", "parameters": {"type": "object"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "zoom", "arguments": '{"times": 2}'}}
AGENT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Look."}, {"type": "image", "image": WIDE}]},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Done.", "tool_call_id": "1"},
    {"role": "assistant", "content": "A box.", "loss": True, "loss_scale": 1},
]
OBJECTS = {"ref": ["a box"], "bbox": [[0, 0, 9, 9]], "bbox_type": "real", "image_id": [0]}
SOUND = [
    ("train", {"messages": AGENT, "tools": [TOOL], "channel": "a", "chat_template_kwargs": {"max_pixels": 9000}}),
    ("train", chat("<image><ref-object>?", "<bbox>", images=[WIDE], objects=OBJECTS)),
    ("train", chat("<video>What?", "This.", videos=[FRAMES])),
    ("transformers", {"messages": AGENT[:-1], "tools": [TOOL]}),
    ("rlhf", chat("<image>What?", "This.", images=[WIDE], rejected_response="That.", margin=1)),
    ("rlhf", chat("What?", "This.", rejected_messages=chat("<image>What?", "No.")["messages"], rejected_images=[WIDE])),
    ("kto", chat("What?", "This.", label=True)),
    ("embedding", chat("What?", positive_messages=[chat("<image>")["messages"]], positive_images=[[WIDE]])),
]
GONE = object()
ODD = [GONE, None, True, 7, 0.5, "", "text", "[1]", "{}", [], [None], [7], ["text"], [[]], [{}], {}, {"a": 1}]
ADDED = ("tools", "objects", "label", "rejected_response", "rejected_images", "negative_messages", "positive_tools")


def places(value, above=()):
    """The path to every part of `value`."""
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, part in parts:
        yield (*above, key)
        yield from places(part, (*above, key))


def with_value(row, place, value):
    holder = row = copy.deepcopy(row)
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    if value is GONE:
        del holder[place[-1]]
    return row


def odd_rows(row):
    return [with_value(row, place, value) for place in (*places(row), *zip(ADDED, strict=True)) for value in ODD]


@pytest.fixture(scope="module")
def templates():
    return {
        mode: template_for(
            EMBED if mode == "embedding" else "qwen3_5_ext", mode=mode if mode != "embedding" else "train"
        )
        for mode, _ in SOUND
    }


@settings(max_examples=400)
@given(case=st.sampled_from([(mode, odd) for mode, row in SOUND for odd in odd_rows(row)]))
def test_a_row_of_any_form_is_planned_or_is_its_own_error(templates, case):
    mode, row = case
    try:
        planned = templates[mode].plan(row)
    except RowError as error:
        assert error.cause and error.remedy
    else:
        assert planned


def test_rows_of_any_form_are_each_loaded_or_named(tmp_path):
    rows = [odd for _, row in SOUND for odd in odd_rows(row)][::5]
    loaded, _, errors = load(write_rows(tmp_path / "rows.jsonl", rows))
    assert loaded and errors and len(loaded) + len(errors) == len(rows)


@pytest.mark.parametrize("kind", [TypeError, AttributeError, KeyError, ValueError, AssertionError])
def test_a_bug_of_ours_is_no_bad_row(templates, tmp_path, monkeypatch, kind):
    def bug(*arguments, **keywords):
        raise kind("a bug")

    monkeypatch.setattr(planning, "insert_spans", bug)
    with pytest.raises(kind, match="a bug") as caught:
        templates["train"].plan(chat("Hi", "There."))
    assert not isinstance(caught.value, RowError)
    for module, name in ((rules, "with_boxes"), (layouts, "convert")):
        monkeypatch.setattr(module, name, bug)
        with pytest.raises(kind, match="a bug") as caught:
            load(write_rows(tmp_path / f"{name}.jsonl", [SOUND[1][1], chat("Hi", "There.")]))
        assert not isinstance(caught.value, RowError)


def test_a_fix_follows_from_an_errors_facts_whatever_its_words(tmp_path):
    skipped = SkippedRows(tmp_path)
    for line, tokens in enumerate((300, 900, 500), 1):
        error = RowError("too_long", "The row has 1 tokens.", facts=Facts(tokens=tokens))
        skipped.skip(pickle.loads(pickle.dumps(error)).at(Origin("rows.jsonl", line)))
    assert likely_fix(SkippedRows(tmp_path).errors()) == "--max_length 900 would keep them all."


def test_rows_are_counted_where_their_record_cannot_be_written(tmp_path):
    (tmp_path / "skipped_rows.jsonl").mkdir()
    SkippedRows(tmp_path).skip(RowError("missing_file", "Gone.", "Mend it.", Origin("rows.jsonl", 1)))
    assert SkippedRows(tmp_path).counts() == {"missing_file": 1}
