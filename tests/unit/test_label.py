"""`swift-ext label`, in this process, on miniatures."""

import csv
import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest

from swift_ext import cli
from swift_ext.bridge.serving.batches import BatchGenerator, Output
from swift_ext.bridge.serving.scored_rows import load_rows, read_scoring_job
from swift_ext.label.confidence import confidence_of, field_confidences
from tests import jobs
from tests.browsing import MARKUP, browser, visit  # noqa: F401
from tests.documents import filled, pdf
from tests.engines import write_picture, write_undecodable
from tests.forms import SCHEMA
from tests.support import CLIP, SMALL_VIDEO, WIDE, chat, checkpoint, environment
from tests.training import write_rows

COLUMNS = ["file", "question", "answer", "confidence", "review"]
COLOURS = ["--choices", "=1", "é", "b"]


@pytest.fixture
def label(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("scans/more").mkdir(parents=True)
    for seed in range(3):
        write_picture(Path(f"scans/{seed}.png"), seed)

    def run(*words, output="labels.csv", **options):
        options = {"model": checkpoint("keye_vl"), "torch_dtype": "float32", "output": output, **options}
        with environment({**SMALL_VIDEO, "MAX_PIXELS": 9408}):
            code = cli.main(["label", *words, *jobs.flags(options), "--overwrite"])
        printed, lines = capsys.readouterr(), []
        if code != 2:
            with open(output, encoding="utf-8-sig", newline="") as file:
                lines = list(csv.DictReader(file) if output.endswith(".csv") else map(json.loads, file))
        return SimpleNamespace(code=code, out=printed.out, err=printed.err, lines=lines)

    return run


def read_back(path):
    """The rows as training's loader gives them."""
    return [row.error or row.record for row in load_rows(read_scoring_job([]), [str(path)])]


def test_a_folder_becomes_a_table_that_is_a_dataset(label, caplog):
    Path("scans/more/=café.pdf").write_bytes(pdf(filled(1, 0, 0), filled(0, 1, 0)))
    Path("scans/more/cut.pdf").write_bytes(b"%PDF-1.7\n")
    Path("scans/notes.txt").write_text("Not an image.")
    shutil.copy(CLIP, "scans/clip.mp4")
    write_undecodable(Path("scans/bad.png"))
    found = label("scans", "--question", "Which?", "--question=-Sure?\n", *COLOURS)
    assert found.code == 0 and Path("labels.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert list(found.lines[0]) == [*COLUMNS, "page", "error"] and len(found.lines) == 16
    failed, sound = found.lines[:4], found.lines[4:]
    assert {line["file"] for line in failed} == {"scans/bad.png", "scans/more/cut.pdf"}
    assert all(line["error"] and not line["answer"] for line in failed) and "scans/bad.png" in found.out
    confidences = [float(line["confidence"]) for line in sound]
    assert confidences == sorted(confidences) and 1 / 3 < confidences[0] < confidences[-1] <= 1
    assert {line["review"] for line in found.lines} == {""} and "notes.txt" in found.err + caplog.text
    assert not any(cell.startswith(("=", "-")) for line in found.lines for cell in line.values())

    # As Excel saves it where the comma is the decimal mark.
    sound[0].update(answer="'=1", confidence="0,4")
    with open("checked.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([found.lines[0], *(line.values() for line in found.lines)])
    rows = read_back("checked.csv")
    assert len(rows) == 12 and rows[0]["messages"][1]["content"] == "=1"
    assert {row["messages"][0]["content"] for row in rows} == {"Which?", "-Sure?\n"}
    assert sum("videos" in row for row in rows) == 2
    pages = [row["images"][0] for row in rows if "café" in str(row.get("images"))]
    assert sorted(int(each["page"]) for each in pages) == [1, 1, 2, 2]


def test_json_replies_get_a_column_and_a_confidence_for_each_field(label):
    Path("form.json").write_text(json.dumps(SCHEMA))
    words = "scans", "--question", "Read it.", "--schema", "form.json"
    lines = label(*words, output="labels.jsonl").lines
    for line in lines:
        document = json.loads(line["answer"])
        jsonschema.validate(document, SCHEMA)
        assert (line["total"], line["shop.name"], line["answer.page"]) == (
            document["total"],
            document["shop"]["name"],
            document["page"],
        )
        assert 0 < line["confidence"] < line["total_confidence"] * line["shop.name_confidence"] < 1
    again = label(*words)
    assert "3 of 3 answers are kept" in again.err
    for path in ("labels.csv", "labels.jsonl"):
        assert [row["messages"][1]["content"] for row in read_back(path)] == [line["answer"] for line in lines]
    cut = label(*words, max_new_tokens=3)
    assert cut.code == 1 and all("[reply_cut]" in line["error"] and not line["answer"] for line in cut.lines)


def test_a_fields_confidence_is_that_of_its_own_tokens():
    pieces = ["Hm", "</think>", '\n\n{"', "a", '":', " 1", "2", ",", ' "b":', ' {"c":', ' "', "x", '"}', "}", "<end>"]
    output = Output("", tokens=[(piece, -(2.0**number) / 2**14) for number, piece in enumerate(pieces)])

    def of(first, last):
        return pytest.approx(math.exp(sum(value for _, value in output.tokens[first : last + 1])), rel=1e-5)

    assert confidence_of(output) == of(2, 14)
    assert field_confidences(output) == {("a",): of(5, 7), ("b", "c"): of(10, 12)}


def test_rows_keep_all_of_their_prompt(label):
    system = {"role": "system", "content": "Be brief."}
    rows = [
        chat("<image>Which?", images=["0.png"]),
        {"messages": [system, *chat("<image> or <image>?")["messages"]], "images": ["1.png", WIDE]},
        chat("Just text?"),
    ]
    write_rows(Path("scans/rows.jsonl"), rows)
    with open("scans/rows.jsonl", "a") as file:
        file.write("{broken\n")
    lines = {line["source"][-1]: line for line in label("scans/rows.jsonl", *COLOURS).lines}
    assert (lines["1"]["file"], lines["1"]["question"], lines["1"]["prompt"]) == ("scans/0.png", "Which?", "")
    assert "[bad_json]" in lines["4"]["error"]
    (whole,) = (row for row in read_back("labels.csv") if len(row["messages"]) == 3)
    assert whole["messages"][:2] == rows[1]["messages"] and all(
        Path(each["path"]).is_file() for each in whole["images"]
    )


def test_a_stopped_run_goes_on_and_gives_the_same_table(label, monkeypatch):
    words, decode, batches = ("scans", "--question", "Which?", *COLOURS), BatchGenerator.decode, []

    def stop_at_the_third(self, questions):
        batches.append(questions)
        if len(batches) == 3:
            raise InterruptedError
        decode(self, questions)

    monkeypatch.setattr(BatchGenerator, "decode", stop_at_the_third)
    with pytest.raises(InterruptedError):
        label(*words, max_batch_size=1)
    assert not Path("labels.csv").exists()
    resumed = label(*words, max_batch_size=1)
    assert len(batches) == 4 and "2 of 3 answers are kept" in resumed.err
    assert resumed.lines == label(*words, "--fresh", max_batch_size=1).lines


def test_calibration_marks_what_is_below_the_threshold_and_the_report_shows_it(label, visit):  # noqa: F811
    Path("known").mkdir()
    for seed in range(3, 43):
        write_picture(Path(f"known/{seed}.png"), seed)
    asked = "--question", MARKUP, *COLOURS
    answered = label("known", *asked, output="known.jsonl").lines
    # The model is wrong on just those that it is least sure of.
    truths = ["other" if number < 15 else line["answer"] for number, line in enumerate(answered)]
    rows = [
        chat(f"<image>{MARKUP}", truth, images=[line["file"]]) for line, truth in zip(answered, truths, strict=True)
    ]
    write_rows(Path("val.jsonl"), [*rows, chat("<image>Another question?", "No.", images=[WIDE])])

    found = label("known", *asked, calibrate="val.jsonl", accuracy=0.8, report="labels.html")
    marks = [line["review"] for line in found.lines]
    assert marks == sorted(marks, reverse=True) and 12 <= marks.count("yes") <= 15
    assert f"{marks.count('yes')} ({marks.count('yes') / 40:.1%}) need review" in found.out
    page = visit("labels.html")
    assert page.locator("#curve circle").count() == 1 and page.locator("#least-sure img").count() == 30
    assert page.locator("#least-sure pre").first.text_content() == MARKUP and page.title() == "Labels"
    assert found.lines[0]["file"] in page.locator("#least-sure h3").first.text_content()

    few = label("scans", *asked, calibrate="val.jsonl", accuracy=0.98)
    assert {line["review"] for line in few.lines} == {"yes"} and "40 rows are too few" in few.out
    assert "About 238 like them would do" in few.out
    other = label("scans", "--question", "Unseen?", calibrate="val.jsonl", accuracy=0.8)
    assert other.code == 2 and "No row of --calibrate asks 'Unseen?'" in other.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["scans"], "with --question"),
        (["scans/more", "--question", "Hm?"], "holds no image"),
        (["absent", "--question", "Hm?"], "absent is no folder"),
        (["scans", "--question", "Hm?", "--accuracy", "0.9"], "go together"),
        (["scans", "--question", "Hm?", "--calibrate", "a.jsonl", "--accuracy", "98"], "such as 0.98"),
        (["scans", "--question", "Hm?", "--result_path", "a"], "does not take --result_path"),
        (["scans", "--question", "Hm?", *COLOURS, "--temperature", "1"], "--temperature cannot be used"),
        (["scans", "--question", "Hm?", "--report", "scans/0.png"], "a media file"),
    ],
)
def test_wrong_usage_names_the_remedy(label, words, message):
    found = label(*words)
    assert found.code == 2 and message in found.err


def test_the_folder_may_stand_after_any_flags_value(label):
    assert len(label("--question", "Which?", "scans", *COLOURS).lines) == 3
    assert len(label("--question", "Which?", "--seed", "1", "scans", *COLOURS).lines) == 3


def test_an_answer_with_no_finite_probability_is_an_error(label, monkeypatch):
    monkeypatch.setattr("swift_ext.label.lines.confidence_of", lambda _: math.nan)
    found = label("scans", "--question", "Which?", *COLOURS)
    assert found.code == 1 and all("not finite" in line["error"] and not line["answer"] for line in found.lines)
