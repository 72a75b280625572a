"""The `swift-ext` command, with a small script in place of the job that it starts."""

import io
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import swift_ext
from swift_ext import RowError, SetupError
from swift_ext.api.keywords import flags_of
from swift_ext.cli import OWN_COMMANDS, SWIFT_COMMANDS, main, recipes, usage
from swift_ext.cli.relay import Relay
from swift_ext.config import Config
from swift_ext.launch import Event, swift_command
from swift_ext.terminal import explain
from tests.support import ROOT, load


def test_the_plugin_is_added_to_the_users_own(tmp_path):
    def plugins(command, *words):
        line = swift_command(command, [*map(str, words)])
        return line[len(line) - line[::-1].index("--external_plugins") :]

    ours, mine = swift_ext.plugin_path(), tmp_path / "mine.py"
    mine.touch()
    (tmp_path / "job.yaml").write_text("external_plugins: from_yaml.py\n")
    saved = ["/old/swift_ext_plugin.py", str(mine), "/old/gone.py"]
    (tmp_path / "args.json").write_text(json.dumps({"external_plugins": saved}))
    assert plugins("sft", "--model", tmp_path) == [ours]
    assert plugins("sft", "--external_plugins", "a.py", "b.py", "--seed", 1) == [ours, "a.py", "b.py"]
    assert plugins("sft", tmp_path / "job.yaml") == [ours, "from_yaml.py"]
    assert plugins("sft", tmp_path / "job.yaml", "--external-plugins=a.py") == [ours, "a.py"]
    assert plugins("sft", "--system", "--model is a flag", "--external_plugin", "a.py", "--seed", -1) == [ours, "a.py"]
    assert plugins("infer", "--adapters", tmp_path, "--load_args", "false") == [ours]
    assert plugins("infer", "--adapters", tmp_path) == [ours]
    assert plugins("deploy", "--adapters", f"name={tmp_path}") == [ours]
    with pytest.raises(SetupError, match="missing.yaml"):
        plugins("sft", tmp_path / "missing.yaml")


def test_a_checkpoint_remembers_its_hub(tmp_path, monkeypatch):
    def added(*words):
        return " ".join(swift_command("export", ["--adapters", str(tmp_path), *words])[6 + len(words) : -2])

    (tmp_path / "args.json").write_text('{"use_hf": true}')
    assert added() == "" and os.environ["USE_HF"]
    monkeypatch.delenv("USE_HF")
    assert added() == "--use_hf true" and added("--use_hf", "false") == ""
    (tmp_path / "args.json").write_text('{"use_hf": false}')
    assert added() == ""


def test_help_and_version_import_nothing_heavy():
    commands = [*SWIFT_COMMANDS, *OWN_COMMANDS]
    lines = [["--help"], ["--version"], ["recipes"], *([name, "--help"] for name in commands)]
    code = f"""
        import contextlib, sys
        from swift_ext.cli import main
        for line in {lines}:
            with contextlib.suppress(SystemExit):
                main(line)
        print(*sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], text=True)
    assert not {"torch", "swift", "transformers", "numpy"} & set(printed.splitlines()[-1].split())
    assert f"torch {torch.__version__.partition('+')[0]}" in printed and re.search(r"swift-ext \d+\.\d+", printed)
    for name in commands:
        assert f"usage: swift-ext {name}" in printed and f"\n  {name} " in usage.OVERVIEW


@pytest.mark.parametrize("command", SWIFT_COMMANDS)
def test_help_names_only_flags_that_the_command_takes(command, capsys):
    assert main([command, "--help-all"]) == 0
    taken = {*re.findall(r"^  (--\w+)", capsys.readouterr().out, re.MULTILINE), "--verbose", "--overwrite", "--help"}
    taken.update(f"--{name}" for name in flags_of(command))
    assert len(taken) > 80 and set(re.findall(r"--\w+", usage.page(command))) <= taken


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs `swift-ext WORDS` in an empty folder, and gives its status and output. `job` stands in for `swift`."""
    monkeypatch.chdir(tmp_path)

    def run(*words, job="print('given', *sys.argv[1:]); Event('say', open(sys.argv[2]).read()).send()"):
        script = f"import os, sys\nfrom swift_ext.launch import Event\n{textwrap.dedent(job)}"
        monkeypatch.setattr(
            "swift_ext.cli.job.swift_command", lambda command, rest: [sys.executable, "-c", script, command, *rest]
        )
        return main([*map(str, words)]), "".join(capfd.readouterr())

    return run


def test_recipes_are_listed_written_out_and_taken_by_name(run):
    listed = {line.split()[0]: line for line in run("recipes")[1].splitlines() if line}
    assert {path.stem for path in ROOT.glob("configs/*.yaml")} <= set(listed)
    assert "rlhf" in listed["keye_vl_dpo"] and "LoRA on images" in listed["keye_vl_lora_image"]
    names = list(listed)
    assert names.index("qwen3_vl_image") < names.index("keye_vl_dpo") < names.index("+qlora") < names.index("demo")

    text = (ROOT / "configs" / "keye_vl_qlora.yaml").read_text()
    assert run("init", "keye_vl_qlora")[0] == 0 and Path("keye_vl_qlora.yaml").read_text() == text
    Path("keye_vl_qlora.yaml").write_text("edited: true")
    assert run("init", "keye_vl_qlora")[0] == 2 and Path("keye_vl_qlora.yaml").read_text() == "edited: true"

    assert text in run("sft", "keye_vl_qlora", "--dataset", "mine.jsonl")[1]
    assert "edited: true" in run("sft", "keye_vl_qlora.yaml")[1]


def test_the_list_gives_each_recipes_cards(run, monkeypatch):
    comments = {"one": "# Smallest card: 24 GB", "many": "# Smallest card: 32 GB, for each of 8", "demo": ""}
    for name, comment in comments.items():
        Path(f"{name}.yaml").write_text(f"# A model: its purpose.\n{comment}\nseed: 1\n")
    monkeypatch.setattr(recipes, "RECIPES", Path())
    listed = " ".join(run("recipes")[1].split())
    assert "A model many sft 8 x 32 GB its purpose. one sft 24 GB its purpose." in listed
    assert "demo sft its purpose." in listed


def test_a_recipe_combines_with_methods(run):
    def combined(name):
        return Config.of(recipes.resolved([name, "--dataset", "mine.jsonl"]))

    plain, quantised = combined("qwen3_vl_image"), combined("qwen3_vl_image+qlora")
    added = {"quant_method": ("bnb",), "quant_bits": ("4",), "output_dir": ("output/qwen3_vl_image+qlora",)}
    assert quantised.flags == {**plain.flags, **added, "learning_rate": ("0.0001",)}
    assert quantised.variables == plain.variables
    for name in ("qwen3_vl_video+full+zero3", "qwen3_vl_video+zero3+full"):
        sharded = combined(name)
        assert sharded.values("torch_dtype") == ["bfloat16"] and sharded.values("tuner_type") == ["full"]
        assert "lora_rank" not in sharded.flags and "SWIFT_EXT_FEATURE_CACHE" not in sharded.variables
    assert "swift-ext rlhf smolvlm_lora+dpo.yaml" in run("init", "smolvlm_lora+dpo")[1]
    assert combined("smolvlm_lora+dpo.yaml").flags == combined("smolvlm_lora+dpo").flags


@pytest.mark.parametrize("name", ["Job.YAML", "job.Yml", "job.JSON"])
def test_a_configs_suffix_may_be_in_capitals(name, run):
    Path(name).write_text('{"lora_rank": 3}')
    assert Config.of(recipes.resolved([name, "--seed", "1"])).words == ["--lora_rank", "3", "--seed", "1"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train"], "There is no command 'train'"),
        (["sft"], "--lora_rank"),
        (["sft", "keye_vl_qlor"], "Did you mean keye_vl_qlora"),
        (["sft", "qwen3_vl_image+qlor"], "The methods are dpo"),
        (["sft", "qwen3_vl_image+full+qlora"], "4-bit weights cannot learn"),
        (["sft", "keye_vl_qlora+zero3"], "cannot shard 4-bit"),
        (["rlhf", "qwen3_vl_grpo+dpo"], "rlhf_type is grpo already"),
        (["rlhf", "nemotron_embed_vl+dpo"], "an embedder"),
        (["init", "../pyproject"], "There is no recipe"),
        (["init", "keye_vl_qlora", "--output", "job.txt"], "must end in .yaml"),
        (["sft", "configs/keye_vl_qlora.yaml"], "give its name alone: keye_vl_qlora"),
        (["sft", "keye_vl_qlora"], "Give your own with --dataset"),
        (["check", "keye_vl_qlora"], "Give your own with --dataset"),
        (["sft", "keye_vl_dpo", "--dataset", "pairs.jsonl"], "swift-ext rlhf"),
        (["miniature", "gpt"], "keye_vl_1_5"),
    ],
)
def test_wrong_usage_is_explained_before_any_job_starts(words, message, run):
    status, output = run(*words)
    assert status == 2 and message in output and "Starting" not in output


def test_a_home_that_cannot_be_written_and_windows_are_explained(run, monkeypatch):
    Path("home").touch()
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    monkeypatch.delenv("MODELSCOPE_CACHE")
    for command in ("sft", "check"):
        status, output = run(command, "keye_vl_qlora", "--dataset", "mine.jsonl")
        assert status == 2 and "home/.cache/modelscope" in output and "MODELSCOPE_CACHE" in output
    assert "HF_HOME" in explain(PermissionError(13, "Permission denied", os.path.abspath("home/.cache/huggingface")))
    assert explain(PermissionError(13, "Permission denied", "/data/rows.jsonl")) is None

    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        assert "WSL" in run("sft", "keye_vl_qlora")[1] and run("sft", "--help")[0] == 0


def test_the_miniature_command_writes_a_model_and_spares_other_files(run):
    assert run("miniature", "keye_vl_1_5", "--output", "my model")[0] == 0
    assert load("keye_vl_1_5", "my model")[0].model_meta.model_type == "keye_vl_1_5"
    assert "holds files already" in run("miniature", "keye_vl", "--output", "my model")[1]
    Path("my model", "notes.txt").write_text("mine")
    assert run("miniature", "keye_vl", "--output", "my model", "--overwrite")[0] == 0
    assert load("keye_vl", "my model")[0].model_meta.model_type == "keye_vl" and Path("my model", "notes.txt").exists()


TALKATIVE = """
    print("run sh: `python sft.py`")
    print("[INFO:swift] args: before the folder is known")
    os.makedirs("out", exist_ok=True)
    Event("output_dir", "out").send()
    for rank in range(2):
        Event("say", "Warning: two\\nlines").send()
    os.write(2, b"\\rTrain:  50%|##  | 1/2 [00:01<00:01,  1.00s/it][INFO:swift] after a bar \\xff\\n")
    print({"loss": 1.23456789, "grad_norm": float("nan"), "global_step/max_steps": "1/2", "elapsed_time": "1s"})
    print("flags:", *sys.argv[2:], end="")
"""


def test_the_terminal_gets_a_short_log_and_the_file_all(run, monkeypatch):
    status, output = run("sft", "--seed", 1, job=TALKATIVE)
    assert status == 0 and output.splitlines() == [
        "Starting `swift sft`.",
        "The whole log goes to out/swift-ext.log",
        "Warning: two",
        "lines",
    ]
    log = Path("out/swift-ext.log").read_text()
    assert all(text in log for text in ("before the folder", "after a bar", "1.23456789", "flags: --seed 1"))

    Path("job.yaml").write_text("seed: 1")
    for words in (["job.yaml", "--verbose"], ["--verbose", "job.yaml"], ["job.yaml", "--verbose", "True"]):
        assert run("sft", *words, job=TALKATIVE)[1].endswith("flags: job.yaml\n")
    monkeypatch.setenv("SWIFT_EXT_VERBOSE", "1")
    assert "before the folder" in run("sft", "job.yaml", job=TALKATIVE)[1]
    assert Path("out/swift-ext.log").read_text().count("before the folder") == 5
    assert "given deploy --verbose false" in run("deploy", "--verbose", "false", job="print('given', *sys.argv[1:])")[1]


def test_overwrite_and_a_variable_that_the_shell_overrides(run, monkeypatch):
    job = "print('got', os.environ.get('SWIFT_EXT_OVERWRITE'), *sys.argv[2:])"
    assert "got 1 --seed 1" in run("export", "--overwrite", "--seed", 1, job=job)[1]
    assert "got 0 --seed 1" in run("infer", "--seed", 1, "--overwrite", "false", job=job)[1]
    Path("job.yaml").write_text("ENV: {FPS: 1}")
    monkeypatch.setenv("FPS", "2")
    assert "FPS is set in the shell" in run("sft", "job.yaml")[1]


MANY_LINES = """
    os.makedirs("out", exist_ok=True)
    Event("output_dir", "out").send()
    for number in range(5000):
        print("A line of the log.")
        Event("say", f"Step {number}").send()
    open("finished", "w").close()
"""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_job_outlives_a_log_on_a_full_disk(run):
    os.mkdir("out")
    os.symlink("/dev/full", "out/swift-ext.log")
    status, output = run("sft", "--seed", 1, job=MANY_LINES)
    assert status == 0 and Path("finished").exists() and output.count("No space left") == 1 and "Step 4999" in output


def test_a_job_outlives_a_closed_pipe(tmp_path):
    script = f"import os\nfrom swift_ext.launch import Event\n{textwrap.dedent(MANY_LINES)}"
    code = (
        "import sys; from swift_ext.cli import job, main; "
        f"job.swift_command = lambda *_: [sys.executable, '-c', {script!r}]; sys.exit(main(['sft', '--seed', '1']))"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0 and (tmp_path / "finished").exists()
    assert (tmp_path / "out" / "swift-ext.log").read_text().count("A line") == 5000


class Screen(io.StringIO):
    def isatty(self):
        return True


class Chunks(io.RawIOBase):
    def __init__(self, data, size):
        self.data, self.size = io.BytesIO(data), size

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[: self.size])


@settings(max_examples=40)
@given(size=st.integers(1, 200), message=st.text(min_size=1))
def test_a_message_and_a_bar_arrive_whole_however_the_pipe_cuts_them(size, message):
    bar = "Train:  50%|██  | 1/2 [00:01<00:01,  1.00s/it]"
    event = f"\x1eswift-ext {json.dumps({'kind': 'say', 'text': message})}\n"
    relay = Relay(screen := Screen(), show_all=False, log_name="unused")
    relay.read(io.BufferedReader(Chunks(f"naïve\r\n\r{bar}{event}last".encode(), size)))
    assert relay.log_path.read_text() == "naïve\nlast\n"
    relay.finish(0)
    assert screen.getvalue() == f"\r\x1b[K{bar}\r\x1b[K{message}\n{bar}\r\x1b[K" and not relay.log_path.exists()
    assert Event.split(f"{message}\n") == (f"{message}\n", None)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("Event('crash', 'Peer gone').send(); Event('error', 'Mend it.').send(); 1 / 0", "swift-ext: Mend it.\n"),
        ("Event('crash', 'First').send(); Event('crash', 'Second').send(); 1 / 0", "The job failed. First\n"),
        ("1 / 0", "The job failed. ZeroDivisionError: division by zero\n"),
        ("sys.exit('usage: ...\\nsft.py: error: invalid int')", "The job failed. invalid int\n"),
        ("os.kill(os.getpid(), 9)", "memory runs out"),
        ("print('Last words'); os._exit(3)", "status was 3, and its last lines were:\nLast words"),
    ],
)
def test_a_failed_job_is_explained_without_its_traceback(job, message, run, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    status, output = run("sft", "--seed", 1, job=job)
    assert status and message in output and "Traceback" not in output
    assert re.findall(r"whole log is in (.*)", output) == [str(path) for path in tmp_path.glob("*.log")]


class Broken(torch.utils.data.Dataset):
    error = RowError("missing_file", "No file 'ValueError: a.png'.", "Mend the path.")

    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise self.error


def test_an_error_from_a_loader_worker_loses_the_workers_traceback():
    with pytest.raises(RowError, match="Traceback") as caught:
        list(torch.utils.data.DataLoader(Broken(), num_workers=1))
    assert explain(caught.value) == str(Broken.error)
    wrapped = RuntimeError("An error occurred while generating the dataset")
    assert explain(wrapped) is None
    wrapped.__cause__ = Broken.error
    assert explain(wrapped) == str(Broken.error)


TRAINER = """
import signal, subprocess, sys, time
worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), open("saved", "w").write(str(worker.poll())), sys.exit()))
print("ready", flush=True)
time.sleep(600)
"""
"""It saves at SIGTERM, while its worker must still be alive, and then leaves that behind."""
LAUNCHER = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {TRAINER!r}])"
"""Like ms-swift's, it passes no signal on."""


@pytest.mark.parametrize(
    ("command", "send", "number"), [("sft", os.kill, signal.SIGTERM), ("deploy", os.killpg, signal.SIGINT)]
)
def test_a_signal_stops_every_process_of_the_job(command, send, number, tmp_path):
    code = (
        "import sys; from swift_ext.cli import job, main; "
        f"job.swift_command = lambda *_: [sys.executable, '-c', {LAUNCHER!r}]; main([{command!r}, '--seed', '1'])"
    )
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": {**os.environ, "SWIFT_EXT_VERBOSE": "1"}}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, start_new_session=True, **options) as process:
        assert b"ready\n" in process.stdout
        job = psutil.Process(process.pid).children(recursive=True)
        send(process.pid, number)
        output = process.communicate(timeout=30)[0].decode()
    assert process.returncode == -number and f"Stopped by {number.name}" in output and "Traceback" not in output
    assert len(job) == 3 and not any(map(is_alive, job))
    assert (tmp_path / "saved").read_text() == "None"


def test_sigterm_stops_the_job_that_a_demo_has_started(tmp_path):
    code = (
        "import subprocess, sys; from swift_ext.cli import main; from swift_ext.demo import command; "
        f"command.main = lambda _: subprocess.run([sys.executable, '-c', {LAUNCHER!r}]); main(['demo'])"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        assert b"ready\n" in process.stdout
        process.terminate()
        # Every process of the job holds this pipe open.
        process.communicate(timeout=30)
    assert process.returncode == -signal.SIGTERM


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
