"""`swift_ext.api`, with a small script in place of ms-swift's job. tests/integration/test_api.py trains."""

import io
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import datasets
import numpy as np
import pandas as pd
import psutil
import pytest
from PIL import Image

from swift_ext import RowError, SetupError, api, media
from swift_ext.api import calling, notebook
from swift_ext.api.keywords import CommandLine
from swift_ext.api.rows import files_of
from swift_ext.data import readers
from swift_ext.errors import ORIGIN_KEY
from tests.support import WIDE, chat
from tests.unit.test_cli import LAUNCHER, is_alive

ROWS = [chat("Why?", "Because.")]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (24, 32, 3), dtype=np.uint8))


def program_with(job):
    """A call's process, in which `job` stands in for `swift`."""
    script = f"import json, os, sys\nfrom swift_ext.launch import Event\n{textwrap.dedent(job)}"
    code = (
        "import sys; from swift_ext.api import child; from swift_ext.cli import job; "
        f"job.swift_command = lambda _, words: [sys.executable, '-c', {script!r}, *words]; "
        "sys.exit(child.main(sys.argv[1:]))"
    )
    return sys.executable, "-c", code


@pytest.mark.parametrize(
    "container",
    [list, iter, pd.DataFrame, datasets.Dataset.from_list, lambda rows: datasets.Dataset.from_list(rows).to_pandas()],
)
def test_rows_in_memory_keep_their_text_pixels_and_index(container):
    pictures = [noise(0), noise(1).convert("L"), noise(2).convert("RGBA")]
    pictures[2].putalpha(100)
    rows = [chat("<image>Größe?", f"00{number}", images=[picture]) for number, picture in enumerate(pictures)]
    (file,) = files_of(container(rows), "dataset")
    read = list(readers.read(file))
    assert [row["messages"] for row in read] == [row["messages"] for row in rows]
    assert [row[ORIGIN_KEY] for row in read] == [f"{file}:{index}" for index in range(3)]
    for row, picture in zip(read, pictures, strict=True):
        assert np.array_equal(*(media.read_image(media.resolve(each)) for each in (row["images"][0], picture)))
    written = os.stat(file).st_ctime_ns
    assert files_of(container(rows), "dataset") == [file] and os.stat(file).st_ctime_ns == written


def test_files_stay_as_they_are_and_missing_cells_are_null():
    noise(0).save(jpeg := io.BytesIO(), "JPEG")
    images = [{"bytes": jpeg.getvalue(), "path": "a.jpg"}, {"bytes": None, "path": WIDE}]
    dataset = datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())
    frame = pd.DataFrame({"count": pd.array([7, None], "Int64"), "image": [Path(WIDE), np.nan]}, index=[5, 3])
    shuffled = dataset.select([1, 0])
    stored, framed, named = files_of([shuffled, frame, "owner/name#10"], "dataset")
    assert isinstance(shuffled[0]["image"], Image.Image)
    on_disk, in_memory = (row["image"] for row in readers.read(stored))
    assert on_disk == WIDE and Path(in_memory).read_bytes() == jpeg.getvalue() and named == "owner/name#10"
    assert Path(framed).read_text() == f'{{"count": 7, "image": "{WIDE}"}}\n{{"count": null, "image": null}}\n'


def test_keywords_become_flags_and_variables():
    keywords = {"adapters": [Path("a"), "b"], "fresh": True, "overwrite": False, "by": None, "system": "-x"}
    keywords.update(columns={"q": "query"}, temperature=np.float32(0.5), max_num=4, cuda_visible_devices=[0, 1])
    line = CommandLine.of("score", {**keywords, "share_prefix": 8, "env": {"WANDB_MODE": "offline"}})
    assert " ".join(line.words) == (
        '--adapters a b --overwrite false --system=-x --columns {"q": "query"} --temperature 0.5 --fresh'
    )
    variables = {"WANDB_MODE": "offline", "MAX_NUM": "4", "CUDA_VISIBLE_DEVICES": "0,1", "SWIFT_EXT_SHARE_PREFIX": "8"}
    assert line.variables == variables and CommandLine.of("score", {"fresh": False}).words == []
    (schema,) = CommandLine.of("infer", {"schema": {"type": "object"}}).flags["schema"]
    assert json.loads(Path(schema).read_text()) == {"type": "object"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: api.sft("qwen3_vl_image", learning_rat=1), "no keyword 'learning_rat'. Did you mean 'learning_rate'"),
        (lambda: api.sft("qwen3_vl_image", epochs=1), "Did you mean 'num_train_epochs'"),
        (lambda: api.sft("qwen3_vl_image", MAX_NUM=1), "Did you mean 'max_num'"),
        (lambda: api.score(datset=ROWS), "Did you mean 'dataset'"),
        (lambda: api.score(nproc_per_node=2), "no keyword 'nproc_per_node'"),
        (lambda: api.check("qwen3_vl_imag", dataset=ROWS), "Did you mean qwen3_vl_image"),
        (lambda: api.sft(ROWS), "Give rows by keyword"),
        (lambda: api.sft("qwen3_vl_image"), "Give your own with --dataset"),
        (lambda: api.sft("qwen3_vl_image", dataset=[]), "dataset has no rows"),
        (lambda: api.sft("qwen3_vl_image", dataset="gone.jsonl"), "There is no dataset"),
        (lambda: api.sft("qwen3_vl_image", dataset=datasets.DatasetDict(train=None)), "Give one split"),
        (lambda: api.rlhf("qwen3_vl_grpo", dataset=ROWS, reward_funcs=[len]), "external_plugins"),
        (lambda: api.infer(model="m", dataset=ROWS), "as val_dataset"),
        (lambda: api.export(adapters="a", merge_lora=True), "Give output_dir"),
        (lambda: api.export(adapters="a", to="gguf", llama_cpp="gone", output_dir="b"), "llama.cpp"),
        (lambda: api.sft("qwen3_vl_image+dpo", dataset=ROWS), "run it with `swift-ext rlhf`"),
        (lambda: api.check("qwen3_vl_image", dataset=ROWS, gpus="two"), "--gpus: invalid int value: 'two'"),
    ],
)
def test_a_mistake_is_a_setup_error(mistake, message, capsys):
    with pytest.raises(SetupError, match=message):
        mistake()
    assert not capsys.readouterr().out


def test_a_bad_row_is_named_by_its_index():
    with pytest.raises(RowError, match=r"^val_dataset:1: \[malformed_row\] .* ndarray"):
        api.sft("qwen3_vl_image", dataset=ROWS, val_dataset=[*ROWS, {"image": np.zeros((2, 2, 3))}])
    with pytest.raises(RowError, match="no JSON object") as caught:
        api.split([*ROWS, *ROWS, 7])
    assert (caught.value.origin.file, caught.value.origin.line, caught.value.cause) == ("dataset", 2, "malformed_row")


def test_convert_and_split_return_their_files():
    for number in range(8):
        Path("pets", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        noise(number).save(Path("pets", "ab"[number % 2], f"{number}.png"))
    assert api.convert("folders", "pets", prompt="Which?") == [Path("pets.jsonl").absolute()]
    rows = [json.loads(line) for line in Path("pets.jsonl").read_text().splitlines()]
    splits = [api.split(rows, val=share) for share in (0.25, 0.5)]
    assert [[len(file.read_text().splitlines()) for file in files] for files in splits] == [[6, 2], [4, 4]]


TRAINING = """
    os.makedirs("out", exist_ok=True)
    print("Only for the log:", os.environ["MAX_NUM"], *sys.argv[2:])
    Event("output_dir", "out").send()
    Event("say", "Data " + sys.argv[sys.argv.index("--dataset") + 1]).send()
    Event("step", "step 5/9", {"step": 5, "loss": 1.5}).send()
    Event("step", "step 9/9", {"step": 9, "eval_loss": 0.5}).send()
    Event("checkpoint", "The checkpoint is here\\n  Score it: ...", {"path": "out/checkpoint-9"}).send()
"""


def test_a_run_has_its_folder_checkpoint_and_losses(monkeypatch, capsys):
    monkeypatch.setattr(calling, "PROGRAM", program_with(TRAINING))
    monkeypatch.setenv("SWIFT_EXT_SHARE_PREFIX", "2")
    before = dict(os.environ)
    run = api.sft("smolvlm_lora", dataset=ROWS, max_num=3, seed=1)
    assert (Path(run), run.checkpoint, run.losses) == (Path("out").absolute(), run.folder / "checkpoint-9", {5: 1.5})
    assert capsys.readouterr().out.splitlines() == [
        "Warning: SWIFT_EXT_SHARE_PREFIX is set in the shell, which overrides the config.",
        "The whole log goes to out/swift-ext.log",
        "Data dataset",
        "step 5/9",
        "step 9/9",
        "The checkpoint is here",
    ]
    log = Path("out/swift-ext.log").read_text()
    assert log.startswith("Only for the log: 3 --dataset") and log.endswith("--seed 1\n") and os.environ == before


def test_infer_returns_the_lines_of_its_results(monkeypatch, capsys):
    job = """
        path = sys.argv[sys.argv.index("--result_path") + 1]
        open(path, "w").write('{"response": "A"}\\n{"response": "B"}\\n')
        print("The replies are in", path)"""
    monkeypatch.setattr(calling, "PROGRAM", program_with(job))
    assert api.infer(model="m", val_dataset=ROWS * 2) == [{"response": "A"}, {"response": "B"}]
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("job", "kind", "message"),
    [
        ("sys.exit('usage: ...\\nsft.py: error: invalid int')", SetupError, "^invalid int$"),
        ("raise KeyError(sys.argv[-1])", RuntimeError, "KeyError: '<hidden>'\nThe whole log is in"),
    ],
)
def test_a_failed_job_raises(job, kind, message, monkeypatch, tmp_path):
    monkeypatch.setattr(calling, "PROGRAM", program_with(job))
    with pytest.raises(kind, match=message):
        api.sft("smolvlm_lora", dataset=ROWS, hub_token="hf_0123456789", env={"TMPDIR": tmp_path})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_the_job_ends_in_good_order_with_its_caller(number):
    code = f"""
        import signal
        from swift_ext.api import calling, sft
        signal.signal(signal.SIGINT, signal.default_int_handler)
        calling.PROGRAM = {program_with(LAUNCHER)!r}
        try:
            sft(seed=1, verbose=True)
        except KeyboardInterrupt:
            print("The caller goes on.")"""
    line = [sys.executable, "-c", textwrap.dedent(code)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, start_new_session=True) as caller:
        assert b"ready\n" in caller.stdout
        job = psutil.Process(caller.pid).children(recursive=True)
        os.killpg(caller.pid, number)
        output = caller.communicate(timeout=60)[0]
    for _ in range(600):
        if any(map(is_alive, job)):
            psutil.wait_procs(job, timeout=0.1)
    assert len(job) == 4 and not any(map(is_alive, job)) and Path("saved").read_text() == "None"
    assert (b"The caller goes on." in output) == (number == signal.SIGINT)


def test_the_curve_has_a_point_for_each_finite_loss():
    history = [{"step": 1, "loss": 4.0}, {"step": 2, "loss": float("nan")}, {"step": 4, "loss": 2.0, "eval_loss": 0.0}]
    lines = ElementTree.fromstring(notebook.curve(history)).findall("{*}polyline")
    assert [line.get("points") for line in lines] == ["166.0,24.0 496.0,94.0", "496.0,164.0"]
    assert notebook.curve([{"step": 1, "loss": float("inf")}]) == ""
