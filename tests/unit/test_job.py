"""Jobs in one process: each has its own settings, none changes the environment, and faults are exceptions."""

import json
import os
from pathlib import Path

import pytest
from PIL import Image

from swift_ext import Chat, RowError, SetupError
from swift_ext.bridge.checking import read_training_job
from swift_ext.bridge.job import job_of
from swift_ext.bridge.serving.scored_rows import read_scoring_job
from swift_ext.check.run import check
from swift_ext.score.options import ScoreOptions
from swift_ext.score.runs import score
from tests.support import CLIP, chat, checkpoint
from tests.training import write_rows

MODEL = checkpoint("keye_vl")
SMALL = 56 * 56
"""Four tokens, where a picture of 280 x 280 has a hundred."""


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    """One row, whose picture is only in the folder `root`. The environment must end as it began."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("USE_HF")
    Path("root").mkdir()
    Image.new("RGB", (280, 280), "red").save("root/red.png")
    write_rows(Path("rows.jsonl"), [chat("<image>Colour?", "Red.", images=["red.png"])])


def environment():
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


def training_job(variables, *words):
    config = {"model": MODEL, "dataset": "rows.jsonl", "use_hf": True, "ENV": variables}
    Path("config.json").write_text(json.dumps(config))
    return read_training_job(["config.json", *words])


def test_each_checked_job_has_its_own_variables():
    before = environment()
    small = training_job({"MAX_PIXELS": SMALL, "ROOT_IMAGE_DIR": "root", "NPROC_PER_NODE": 4})
    by_flag = training_job({"ROOT_IMAGE_DIR": "root"}, "--model_kwargs", json.dumps({"max_pixels": 4 * SMALL}))
    whole = training_job({"ROOT_IMAGE_DIR": "root"})
    rootless = training_job({})
    assert environment() == before
    assert (small.ranks, whole.ranks) == (4, 1)
    assert job_of(small.args) is small

    tokens = [check(job, workers=1).findings.tokens["image"] for job in (whole, small, by_flag, whole)]
    markers = tokens[0] - 100
    assert [count - markers for count in tokens] == [100, 4, 16, 100]
    assert [problem.cause for problem in check(rootless, workers=1).findings.problems] == ["missing_file"]
    assert environment() == before


def test_the_shell_overrides_a_config_as_it_was_when_the_job_was_made(monkeypatch):
    monkeypatch.setenv("MAX_PIXELS", str(SMALL))
    job = training_job({"MAX_PIXELS": 4 * SMALL})
    monkeypatch.setenv("MAX_PIXELS", str(9 * SMALL))
    assert check(job, workers=1).data.template.preparer.limits.max_pixels == SMALL


@pytest.mark.parametrize("workers", [1, 2])
def test_the_decoder_takes_its_time_limit_from_the_config(workers):
    write_rows(Path("rows.jsonl"), [chat(f"<video>{number}?", "Boxes.", videos=[CLIP]) for number in range(2)])
    with pytest.raises(SetupError, match=r"^SWIFT_EXT_DECODE_TIMEOUT is 'soon'"):
        check(training_job({"SWIFT_EXT_DECODE_TIMEOUT": "soon"}), decode=True, workers=workers)


def test_a_plugin_sees_the_variables_of_its_config():
    Path("seeing_plugin.py").write_text("import os\nopen('seen', 'w').write(os.environ['PLUGIN_CHOICE'])\n")
    training_job({"PLUGIN_CHOICE": "blue"}, "--external_plugins", "seeing_plugin.py")
    assert Path("seen").read_text() == "blue"
    assert "PLUGIN_CHOICE" not in os.environ


def test_chats_and_scores_keep_their_flags_to_themselves():
    before = environment()
    options = {"torch_dtype": "float32", "device_map": "cpu", "use_hf": True}
    rooted = Chat(MODEL, model_kwargs={"root_image_dir": "root"}, **options)
    rootless = Chat(MODEL, **options)
    rooted.ask("Colour?", images=["red.png"], max_tokens=1)
    with pytest.raises(RowError, match="missing_file"):
        rootless.ask("Colour?", images=["red.png"], max_tokens=1)

    def failures(*words):
        job = read_scoring_job(["--max_new_tokens", "1", "--use_hf", "true", *words])
        (run,) = score(job, ScoreOptions(["rows.jsonl"], model=[MODEL], fresh=True)).runs
        return [error.cause for error in run.failures]

    assert failures("--model_kwargs", '{"root_image_dir": "root"}') == []
    assert failures() == ["missing_file"]
    assert environment() == before


@pytest.mark.parametrize(
    ("words", "named"), [(["--max_length", "long"], "--max_length"), (["--seed"], "--seed"), (["--help"], "--help")]
)
def test_a_wrong_flag_raises_and_does_not_end_the_process(words, named):
    before = environment()
    with pytest.raises(SetupError, match=named):
        training_job({"MAX_PIXELS": SMALL}, *words)
    with pytest.raises(SetupError, match=named):
        score(read_scoring_job(words), ScoreOptions(["rows.jsonl"], model=[MODEL]))
    assert environment() == before
