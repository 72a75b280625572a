"""Rows that once trained as something else are read rightly, or are errors whose advice works."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_ext import media
from swift_ext.data.answers import commonest_first, listed_in_cell
from tests.checking import check  # noqa: F401
from tests.support import ROOT, WIDE, chat, template_for
from tests.training import write_rows
from tests.unit.data.test_sources import as_csv, load, replies

CASES = ROOT / "tests" / "cases"


def errors(found):
    return [(Path(each["file"]).stem, each["cause"]) for each in found.problems if each["severity"] == "error"]


def advised(found):
    """Each `--columns` in the first error, as a shell splits it."""
    message = next(each["message"] for each in found.problems if each["severity"] == "error")
    return [shlex.split(each) for each in re.findall(r"--columns '.*?\}'", message)]


def test_rows_that_passed_with_a_warning_are_errors(check, tmp_path):  # noqa: F811
    shutil.copytree(CASES / "misread", tmp_path, dirs_exist_ok=True)
    found = check(Path(), dataset=sorted(Path("data").glob("*.jsonl")))
    assert found.usable_rows == 0 and errors(found) == [
        ("ambiguous", "ambiguous_path"),
        ("no_image", "unused_media"),
        ("span", "unused_option"),
        ("xywh", "boxes_look_like_xywh"),
    ]


def test_the_advice_for_a_span_in_columns_reads_it_or_sets_it_aside(check):  # noqa: F811
    path = CASES / "misread" / "data" / "span.jsonl"
    read, aside = (json.loads(flag[1]) for flag in advised(check(path)))
    for columns, span in ((read, (0, 0.5)), (aside, (0, None))):
        clip = template_for("keye_vl").plan(load(path, columns=columns)[0][0])["spans"][0].media.sources[0]
        assert (clip.start, clip.end) == span


def test_the_advice_for_an_oddly_named_column_can_be_pasted(check):  # noqa: F811
    rows = [chat("Hi", "A", **{"driver's photo $(echo hi)": WIDE})]
    read, aside = (check(rows, *flag) for flag in advised(check(rows)))
    assert (read.code, aside.code, aside.tokens["image"]) == (0, 0, 0) and read.tokens["image"]


def test_the_commonest_vote_is_trained_on_and_all_are_kept():
    names = ("votes", "vqav2", "cauldron")
    rows, _, failed = load(*(CASES / "votes" / f"{name}.jsonl" for name in names), remove_unused_columns=False)
    assert (replies(rows), failed) == (["red", "red", "Red."], [])
    assert rows[0]["answers"] == rows[1]["answers"] == ["maroon", *["red"] * 9]
    for row in rows:
        assert row["messages"][0] == {"role": "user", "content": "Which colour?"}
        assert len(template_for("keye_vl").plan(row)["spans"]) == 1


def test_the_cauldrons_texts_are_one_conversation(tmp_path):
    row = {"images": [WIDE], "texts": [{"user": "A?", "assistant": "a"}, {"user": "B?", "assistant": "b"}]}
    (tmp_path / "a.csv").write_text(as_csv([row]))
    for loaded in load(write_rows(tmp_path / "a.jsonl", [row]), tmp_path / "a.csv")[0]:
        assert loaded["messages"] == chat("A?", "a", "B?", "b")["messages"]


@pytest.mark.parametrize(
    ("column", "cell", "reply"),
    [
        ("answers", "['a', 'Red', 'red']", "Red"),
        ("answers", "['a' \"it's\"\n \"it's\"]", "it's"),
        ("answers", '["a", 2, 2]', "2"),
        ("answers", "[{'answer': 'a'}, {'answer': 'b'}, {'answer': 'b'}]", "b"),
        ("answers", "[unclear]", "[unclear]"),
        ("answer", "['a', 'b']", "a"),
        ("answer", '["a", "b"]', '["a", "b"]'),
        ("label", "['14']", "14"),
    ],
)
def test_a_cell_may_list_answers(tmp_path, column, cell, reply):
    (tmp_path / "a.csv").write_text(as_csv([{"query": "Which?", column: cell}]))
    assert replies(load(tmp_path / "a.csv")[0]) == [reply]


@given(st.lists(st.text(), min_size=1, max_size=6))
def test_a_list_that_pandas_wrote_comes_back_and_no_vote_is_lost(votes):
    assert listed_in_cell(repr(votes), json_too=True) == votes
    assert sorted(commonest_first(votes)) == sorted(votes)


def test_an_index_needs_its_options_in_the_prompt(check):  # noqa: F811
    options = ["blue", "green", "red"]
    asked = {"question": "Which colour?"}
    rows = [
        {**asked, "options": options, "answer": "2"},
        {**asked, "choices": options, "answer": 0},
        {**asked, "A": "blue", "B": "red", "answer": "B"},
        {**asked, "choices": {"text": options, "label": list("ABC")}, "answer": "(C)"},
        {**asked, "options": options, "answer": "red"},
        {"question": "Which: A. blue B. green C. red?", "options": options, "answer": "C"},
    ]
    assert check(rows).named == [(line, "error", "unused_choices") for line in (1, 2, 3, 4)]


def test_a_trimmed_clip_lasts_as_long_as_in_a_player():
    clip = media.resolve(CASES / "trimmed-clip" / "trimmed.mp4")
    header = media.video_header(clip)
    assert (header.frames, header.fps) == (100, 25)
    plan = template_for("keye_vl", {}).plan(chat("<video>", "A", videos=[clip.path]))["spans"][0].media
    assert len({frame.tobytes() for frame in media.read_frames(clip, plan.frames)}) == len(plan.frames) == 8


def test_a_question_under_an_unknown_name_is_an_error_whose_advice_works(check):  # noqa: F811
    Path("a.csv").write_text(as_csv([{"image": WIDE, "id": "7", "Frage": "Farbe?", "answer": "Rot"}]))
    found = check(Path("a.csv"))
    assert errors(found) == [("a", "no_question")]
    mended = check(Path("a.csv"), *advised(found)[0])
    assert mended.code == 0 and mended.tokens == check([chat("Farbe?", "Rot", images=[WIDE])]).tokens
    assert check([{"image": WIDE, "text": "Shapes.", "source": "my own camera"}]).code == 0


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ({"images/0.png": None, "labels/0.txt": "0 0.5 0.5 0.2 0.2", "labels/1.txt": ""}, "convert yolo 'my set'"),
        ({"images/0.png": None, "images/1.png": None, "labels/0.txt": "3 0.1 0.1 0.5 0.1 1 1"}, "convert yolo"),
        ({"cat/0.png": None, "dog/1.png": None}, "convert folders 'my set'"),
        ({"0.png": None, "0.txt": "Shapes.", "1.txt": "Nothing."}, "without its images"),
    ],
)
def test_a_folder_of_labels_names_its_converter(check, files, advice):  # noqa: F811
    for name, text in files.items():
        path = Path("my set", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(Path(WIDE).read_bytes() if text is None else text.encode())
    found = check(Path("my set"), columns={"label": "response"})
    assert (found.code, found.usable_rows) == (1, 0) and advice in found.out
