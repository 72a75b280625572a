"""Nothing is destroyed: the one mechanism that writes outputs, and the commands that use it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from swift_ext import SetupError
from swift_ext.demo.workspace import Workspace
from swift_ext.outputs import OutputFile, OutputFolder, RunFolder
from tests.checking import check  # noqa: F401
from tests.scoring import score, write_replies  # noqa: F401
from tests.support import chat
from tests.training import write_rows


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def content(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_spared_under_any_name(link):
    Path("rows").write_text("mine")
    link("rows", "other")
    for output, read in [("rows", "other"), ("other", "rows"), ("rows", ".")]:
        with pytest.raises(SetupError, match="is an input"):
            OutputFile.claim(output, [read], overwrite=True)


def test_only_a_report_replaces_a_report_unasked():
    for number in (1, 2):
        OutputFile.claim("found.json", ["."], is_report=True).write_json_report({"rows": number})
    assert json.loads(Path("found.json").read_text()) == {"generator": "swift-ext", "rows": 2}
    Path("mine.json").write_text('{"rows": 1}')
    for name, is_report in [("found.json", False), ("mine.json", True)]:
        with pytest.raises(SetupError, match="--overwrite"):
            OutputFile.claim(name, is_report=is_report)


def test_a_file_is_written_whole_or_not_at_all_and_keeps_its_link_and_mode():
    Path("old").write_text("old")
    Path("old").chmod(0o600)
    Path("link").symlink_to("old")
    output = OutputFile.claim("link", overwrite=True)
    with pytest.raises(SetupError, match="No space"), output.open() as file:
        file.write("half")
        raise OSError(28, "No space left on device")
    assert content() == {"old": b"old", "link": b"old"}
    output.write("new")
    assert content() == {"old": b"new", "link": b"new"} and Path("old").stat().st_mode & 0o777 == 0o600


def test_a_file_that_came_during_the_work_stays():
    output = OutputFile.claim("replies")
    Path("replies").write_text("another job's")
    with pytest.raises(SetupError, match="exists"):
        output.write("ours")
    assert content() == {"replies": b"another job's"}


def test_a_pipe_is_written_and_not_replaced():
    reading, writing = os.pipe()
    OutputFile.claim(f"/dev/fd/{writing}", is_report=True).write("text")
    os.close(writing)
    with open(reading) as pipe:
        assert pipe.read() == "text"


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_whose_writer_was_killed_can_be_written_again(exists):
    if exists:
        os.mkdir("model")
    program = (
        "import os; from swift_ext.outputs import OutputFolder\n"
        "with OutputFolder.claim('model').open() as new: (new / 'half').touch(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    with OutputFolder.claim("model").open() as new:
        (new / "weights").write_text("whole")
    assert content() == {"model/weights": b"whole"} and os.listdir() == ["model"]


def test_a_folder_loses_only_what_is_replaced_or_outdated():
    os.mkdir("model")
    for name in ("config", "shard-1", "notes"):
        Path("model", name).write_text("old")
    with pytest.raises(SetupError, match="--overwrite"):
        OutputFolder.claim("model")
    with pytest.raises(SetupError, match="is an input"):
        OutputFolder.claim("model", ["./model/"], overwrite=True)
    with OutputFolder.claim("model", overwrite=True).open(["shard-*"]) as new:
        (new / "config").write_text("new")
    assert content() == {"model/config": b"new", "model/notes": b"old"}


@pytest.mark.parametrize(
    "writing",
    ["OutputFolder.claim('out').open()", "OutputFile.claim('out').growing()", "RunFolder.claim('out').lock()"],
)
def test_two_commands_never_write_one_output(writing):
    program = f"from swift_ext.outputs import *\nwith {writing}: print(flush=True); input()"
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        second = subprocess.run(command, input="\n", capture_output=True, text=True)
        first.communicate(b"\n")
    assert first.returncode == 0 and "Another command is writing out" in second.stderr


def test_a_run_folder_spares_what_is_not_its_own():
    os.makedirs("out/checkpoint-9/part")
    os.mkdir("out/checkpoint-10")
    with pytest.raises(SetupError, match="--resume_from_checkpoint out/checkpoint-10"):
        RunFolder.claim("out", resumed="elsewhere/checkpoint-9")
    assert RunFolder.claim("out", resumed="out/checkpoint-9", overwrite=True).earlier_checkpoints == ()
    for read in ("out", "out/checkpoint-9", "out/checkpoint-9/part"):
        with pytest.raises(SetupError, match="is an input"):
            RunFolder.claim("out", [read], overwrite=True)
    Path("val_dataset.jsonl").write_text("mine")
    with pytest.raises(SetupError, match="val_dataset.jsonl exists"):
        RunFolder.claim(".", files=["val_dataset.jsonl"])


def test_a_jobs_own_arguments_are_replaced_and_a_models_are_not():
    for name in ("run", "model"):
        os.mkdir(name)
        Path(name, "args.json").write_text(json.dumps({"output_dir": os.path.abspath("run")}))
    assert RunFolder.claim("run", files=["args.json"]).path == Path("run")
    with pytest.raises(SetupError, match="args.json exists"):
        RunFolder.claim("model", files=["args.json"])


def test_the_demo_replaces_only_its_own_results():
    Path("results.json").write_text("mine")
    with pytest.raises(SetupError, match="--overwrite"):
        Workspace(Path())
    assert content() == {"results.json": b"mine"}
    Workspace(Path(), overwrite=True).write_results({"accuracy": 1})
    Workspace(Path())
    assert not Path("results.json").exists()


@pytest.mark.parametrize(
    ("words", "dataset", "output"),
    [
        (["job.yaml"], None, "rows.jsonl"),
        (["job.yaml"], None, "job.yaml"),
        ([], "rows.jsonl#1", "rows.jsonl"),
        (["--val_dataset=rows.jsonl"], "other.jsonl", "rows.jsonl"),
        ([], "rows.jsonl", "red.png"),
    ],
)
def test_check_writes_over_no_input_even_when_told_to(check, words, dataset, output):  # noqa: F811
    Image.new("RGB", (64, 64), "red").save("red.png")
    for name in ("rows.jsonl", "other.jsonl"):
        write_rows(Path(name), [chat("<image>?", "red", images=["red.png"])])
    Path("job.yaml").write_text("dataset: [rows.jsonl]\n")
    before = content()
    found = check(dataset, *words, report=output, overwrite=True)
    assert found.code == 2 and "is an input" in found.err and content() == before


def test_score_replaces_its_own_reports_and_another_file_only_when_told_to(score):  # noqa: F811
    rows, replies = [chat("?", "a")], write_replies("p", "a")
    assert [score(rows, predictions=replies, report="page.html").code for _ in range(2)] == [0, 0]
    Path("page.html").write_text("<!doctype html>mine")
    assert "--overwrite" in score(rows, predictions=replies, report="page.html").err
    assert score(rows, predictions=replies, report="page.html", overwrite=True).code == 0
    assert "Scores" in Path("page.html").read_text()
