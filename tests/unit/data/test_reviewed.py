"""A table that `label` wrote, and a person has corrected, is read as the rows that they meant."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_ext import RowError
from swift_ext.data.cells import as_cell, from_cell
from swift_ext.data.layouts import convert
from swift_ext.errors import ORIGIN_KEY

ANSWER = '{"total": 12.5, "shop": {"name": "A"}, "page": true}'
LINE = {
    **{"file": "a.pdf", "question": "Read it.", "answer": ANSWER, "confidence": "0,5", "review": "yes", "page": "2"},
    **{"total": "'12.5", "shop.name": "A", "answer.page": "TRUE", "tax": "", "error": "", "model_answer": ANSWER},
    **{f"{name}_confidence": "0.9" for name in ("total", "shop.name", "answer.page", "tax")},
    ORIGIN_KEY: "labels.csv:1",
}


@given(st.text("'=+-@\t\r 01.,/eaMr") | st.text())
def test_no_cell_can_run_and_each_reads_back_as_its_text(text):
    cell = as_cell(text)
    assert from_cell(cell) == text and not cell.lstrip(" ").startswith(("=", "+", "-", "@"))


@pytest.mark.parametrize("text", ["007", "12.50", "1/2", "3 Mar", "1e5", "true", "5%", "123456789012", "10:30 pm"])
def test_what_a_spreadsheet_would_rewrite_is_guarded(text):
    assert as_cell(text) == f"'{text}"


@pytest.mark.parametrize("text", ["3", "red", "'tis", "Mary", "2 cats", "scans/01.jpg", ""])
def test_other_text_stays_as_it_is(text):
    assert as_cell(text) == text == from_cell(text)


def reply(**cells):
    return convert({**LINE, **cells}, {})["messages"][-1]["content"]


def test_an_untouched_line_teaches_the_models_own_text():
    row = convert({**LINE, "note": "mine"}, {})
    assert row.pop("messages") == [{"role": "user", "content": "Read it."}, {"role": "assistant", "content": ANSWER}]
    assert row == {"images": [{"path": "a.pdf", "page": "2"}], "note": "mine", ORIGIN_KEY: "labels.csv:1"}


def test_a_correction_counts_in_either_place():
    corrected = ANSWER.replace("12.5", "13")
    assert reply(total="13") == reply(answer=corrected) == reply(total="13", answer=corrected) == corrected
    assert reply(**{"shop.name": "'007"}, answer=corrected) == corrected.replace('"A"', '"007"')
    assert json.loads(reply(tax="2", total="")) == {"total": None, "shop": {"name": "A"}, "page": True, "tax": 2}
    assert reply(answer="Not a receipt.") == "Not a receipt."
    indented = "```json\n" + json.dumps(json.loads(ANSWER), indent=2) + "\n```"
    assert reply(answer=indented, model_answer=indented, total="13") == indented.replace("12.5", "13")


def test_a_correction_counts_under_a_tidied_header_and_without_the_confidences():
    line = {**LINE, "total": "13"}
    tidied = {name if name == ORIGIN_KEY else name.replace("_", " ").title(): cell for name, cell in line.items()}
    fewer = {name: cell for name, cell in line.items() if not name.endswith("_confidence") and name != "tax"}
    assert convert(tidied, {}) == convert(fewer, {}) == convert(line, {}) != convert(LINE, {})


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"total": "13", "answer": ANSWER.replace("12.5", "14")}, "conflicting_correction"),
        ({"total": "13", "model_answer": ""}, "conflicting_correction"),
        ({"total": "12,5"}, "bad_json"),
        ({"question": ""}, "no_question"),
        ({"prompt": '{"messages": ['}, "bad_json"),
        ({"answer": "", "model_answer": "", "error": "[corrupt_media]"}, "filtered"),
    ],
)
def test_a_line_whose_meaning_is_in_doubt_is_an_error(cells, cause):
    with pytest.raises(RowError, match=cause):
        reply(**cells)
