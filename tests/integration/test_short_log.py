"""What a real job tells its user under `swift-ext`, and what it leaves out under bare `swift`."""

import io
import json
import re
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

from transformers import Qwen3Config, Qwen3ForCausalLM

from swift_ext.bridge.training.narration import FEWEST_STEPS, describe_metrics, inactive_warning
from swift_ext.cli import main
from swift_ext.cli.relay import Relay
from swift_ext.families.registry import FAMILIES
from swift_ext.launch import Mode
from tests import jobs
from tests.support import WIDE, chat, checkpoint, load
from tests.training import FULL, row_of, train, write_rows

RELAYED = {"SWIFT_EXT_LAUNCH_MODE": Mode.RELAYED.value}
ROWS = [row_of("keye_vl", "text", number) for number in range(4)]


def shown(run):
    """What `swift-ext` would have shown of a forked job's output."""
    relay = Relay(terminal := io.StringIO(), show_all=False, log_name="swift-ext.log")
    relay.read(io.BufferedReader(io.BytesIO(run.log.encode())))
    relay.finish(0)
    return terminal.getvalue()


def test_a_short_run_is_warned_of_and_the_remedy_works(tmp_path):
    options = {"env": RELAYED, "gradient_accumulation_steps": 2, "save_strategy": "steps", **FULL}
    val = write_rows(tmp_path / "held out.jsonl", ROWS)
    text = shown(train(tmp_path / "short", "keye_vl", ROWS, val_dataset=val, torch_dtype="bfloat16", **options))
    assert "4 rows read" in text and "2, each of up to 2 rows" in text and "eval_loss" in text
    assert "only 2 optimiser steps" in text and "--gradient_accumulation_steps 1" in text
    assert "not active" not in text
    score = shlex.split(re.search("Score it: (.*)", text)[1])
    assert score == ["swift-ext", "score", "--model", "out/best-checkpoint", "--dataset", str(val)]
    assert "Merge it" not in text

    epochs = re.search(r"--num_train_epochs (\d+)", text)[1]
    options.update(num_train_epochs=epochs, save_strategy="no", learning_rate=1e-3)
    text = shown(train(tmp_path / "long", "keye_vl", ROWS, **options))
    assert f"step {FEWEST_STEPS}/{FEWEST_STEPS}" in text and "Warning" not in text and "saved no checkpoint" in text


def test_a_step_is_one_short_line():
    metrics = {"loss": 1.23456789, "grad_norm": float("nan"), "global_step/max_steps": "1/2", "elapsed_time": "1s"}
    assert describe_metrics(metrics, 1, 2) == "step 1/2  loss 1.235  grad_norm nan"


def test_the_closing_commands_can_be_pasted(tmp_path, monkeypatch):
    column, rows = "it's $(the) question", tmp_path / "my 'rows' $HOME.jsonl"
    write_rows(rows, [{column: f"Which is {number}?", "response": "This."} for number in range(2)])
    plugin = tmp_path / "my plugin.py"
    plugin.touch()
    options = {"columns": {column: "query"}, "external_plugins": plugin, "output_dir": tmp_path / "-o; ut"}
    text = shown(train(tmp_path, "keye_vl", rows, env=RELAYED, **options))
    monkeypatch.chdir(tmp_path)
    commands = {}
    for label, line in re.findall(r"(\w+) it: +swift-ext (.*)", text):
        commands[label] = subprocess.check_output(f"printf '%s\\0' {line}", shell=True, text=True).split("\0")[:-1]
    assert all(plugin.name in words for words in commands.values()) and "rows that it was trained on" in text
    assert main([*commands["Score"], "--max_new_tokens", "1", "--json", "found.json"]) == 0
    assert [run["failed"] for run in json.loads(Path("found.json").read_text())["runs"]] == [[], []]
    jobs.job(*commands["Merge"], folder=tmp_path)
    assert Path("-o; ut/checkpoint-2-merged/config.json").is_file()


def test_bare_swift_gets_the_warnings_and_no_narration(tmp_path):
    log = train(tmp_path, "keye_vl", ROWS, gradient_accumulation_steps=None).log
    assert "only 1 optimiser step," in log and "--gradient_accumulation_steps 1 or --num_train_epochs" in log
    assert "swift-ext" not in log.replace("swift-ext-tests", "") and "weights learn" not in log


def test_another_model_is_narrated_and_told_that_swift_ext_is_not_active(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    Qwen3ForCausalLM(Qwen3Config(vocab_size=288, num_hidden_layers=1, **sizes)).save_pretrained(tmp_path / "text")
    load("keye_vl", load_model=False)[1].save_pretrained(tmp_path / "text")
    options = {"model": tmp_path / "text", "model_type": "qwen3", "template": "qwen3", "fp16": False}
    text = shown(train(tmp_path, "keye_vl", ROWS, env=RELAYED, max_steps=4, **options))
    assert "swift_ext is not active for this model (qwen3)" in text and "to turn it on" not in text
    assert "step 1/4  loss" in text and "Merge it" in text and "Score it" not in text
    assert f"--max_steps {FEWEST_STEPS}" in text


def test_a_model_that_could_opt_in_is_given_the_flag():
    for family in (each for each in FAMILIES.values() if each.opt_in):
        warning = inactive_warning(SimpleNamespace(model_type=family.builtin_type, model_dir=checkpoint(family.name)))
        assert warning.endswith(f"Add --model_type {family.name} to turn it on.")


def test_two_ranks_fail_with_one_message_and_no_traceback(tmp_path):
    rows = [*ROWS, chat("<image>What?", "This.", images=[WIDE]), chat("<image>What?", "Gone.", images=["gone.png"])]
    options = {"ranks": 2, "lazy_tokenize": True, "dataloader_num_workers": 1, "check": False}
    run = train(tmp_path, "keye_vl", rows, real_cli=True, env={"SWIFT_EXT_VERBOSE": 0}, **options)
    assert not run.result.ok and "Traceback" not in run.log and len(run.log.splitlines()) < 25
    assert re.fullmatch(r"swift-ext: .*rows\.jsonl:6: \[missing_file\] .*gone\.png.*", run.log.splitlines()[-1])
    assert run.log.count("gone.png") == run.log.splitlines()[-1].count("gone.png")
    assert "Traceback" in (run.output / "swift-ext.log").read_text()
