"""The loop through real commands: label, train on from the table, keep the best, stop early, and ship."""

import csv
import json
import re
import shlex
import shutil

import pytest
import yaml
from transformers import AutoProcessor

from swift_ext import cli
from swift_ext.hub import hub_id
from tests import jobs
from tests.chat_formats import needs_templates, published, rendered, with_template
from tests.forms import PATTERN
from tests.integration.test_short_log import RELAYED, shown
from tests.support import QWEN, SMOL, TALL, WIDE, chat, checkpoint
from tests.training import train, write_rows

SYSTEM = 'Say "é" {{ 1 }} %}\n```'


def test_a_reviewed_table_trains_on_and_the_advice_compares_with_the_old_adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = train(tmp_path / "first", SMOL, [chat("<image>Which?", "red", images=[WIDE])])
    (tmp_path / "scans").mkdir()
    for path in (WIDE, TALL):
        shutil.copy(path, "scans")
    (tmp_path / "scans" / "cut.png").write_bytes(b"\x89PNG")
    assert (
        cli.main(["label", "scans", "--adapters", str(first.output), "--question", "Which?", "--choices", "a", "b"])
        == 0
    )
    with open("labels.csv", encoding="utf-8-sig") as file:
        lines = [{**line, "answer": line["answer"] and "zzzz"} for line in csv.DictReader(file)]
    with open("labels.csv", "w", newline="") as file:
        csv.writer(file).writerows([lines[0], *(line.values() for line in lines)])

    # What it learns is not what it is validated on, so it gets worse.
    validation = write_rows(tmp_path / "val.jsonl", [chat("<image>Which?", "aaaaaaaaaaaa", images=[WIDE])])
    options = {"val_dataset": validation, "early_stop_interval": 2, "num_train_epochs": 30, "save_total_limit": 2}
    options |= {"greater_is_better": True, "metric_for_best_model": "token_acc"}
    run = train(tmp_path / "second", SMOL, tmp_path / "labels.csv", adapters=first.last, env=RELAYED, **options)
    text = shown(run)
    assert f"{first.last}, whose adapter trains on" in text and "filtered: 1" in text
    assert "Training stopped early, at step 6 of 60" in text
    assert (run.output / "best-checkpoint").readlink().name == "checkpoint-2" != run.last.name
    monkeypatch.chdir(tmp_path / "second")
    words = shlex.split(re.search("Score it: +swift-ext (.*)", text)[1])
    assert words[2].endswith("best-checkpoint") and words[-2] == "--against" and first.last.samefile(words[-1])
    assert cli.main([*words, "--no_worse_than", "0.02", "--max_new_tokens", "2"]) == 1


def test_infer_holds_replies_to_a_form_and_marks_those_that_are_cut(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [chat("<image>Which?", images=[WIDE]), chat("Which?")])
    (tmp_path / "form.json").write_text('{"type": "string", "minLength": 20}')
    options = {"model": checkpoint(SMOL), "val_dataset": rows, "result_path": tmp_path / "replies.jsonl"}

    def lines():
        return [json.loads(line) for line in options["result_path"].read_text().splitlines()]

    jobs.cli("infer", choices=["dark red", "pale rose"], max_new_tokens=2, **options)
    assert all(line["response"] in ("dark red", "pale rose") and "cut" not in line for line in lines())
    env = {"SWIFT_EXT_OVERWRITE": 1}
    jobs.job("infer", folder=tmp_path, env=env, structured_outputs_regex=PATTERN, stream=True, **options)
    assert all(re.fullmatch(PATTERN, line["response"]) and "cut" not in line for line in lines())
    env["SWIFT_EXT_FORM_FLAGS"] = json.dumps([[], str(tmp_path / "form.json")])
    log = jobs.job("infer", folder=tmp_path, env=env, max_new_tokens=4, **options).log
    assert all(line["response"][0] == '"' and line["cut"] for line in lines()) and "cut short: 2 of 2" in log


@pytest.mark.parametrize("family", [SMOL, pytest.param(QWEN[2], marks=needs_templates)])
def test_an_export_carries_its_training_and_is_ready_for_the_hub(tmp_path, family):
    base = tmp_path / "hub" / "models--Maker--Tiny-1.5" / "snapshots" / "abc"
    shutil.copytree(checkpoint(SMOL) if family == SMOL else with_template(family, published("qwen3.5-9b")), base)
    (base / "generation_config.json").write_text('{"eos_token_id": 0}')
    rows = write_rows(tmp_path / "rows.jsonl", [chat("<image>Which?", "Red.", images=[WIDE])])
    run = train(tmp_path, family, rows, model=base, system=SYSTEM, val_dataset=rows, lora_rank=3)
    assert json.loads((run.last / "adapter_config.json").read_text())["base_model_name_or_path"] == "Maker/Tiny-1.5"
    merged = tmp_path / "merged"
    log = jobs.job("export", folder=tmp_path, adapters=run.last, merge_lora=True, output_dir=merged).log
    assert "--enable-auto-tool-choice" in log and "--reasoning-parser" not in log and "system prompt" not in log

    for folder, relation in ((run.last, "adapter"), (merged, "finetune")):
        card = (folder / "README.md").read_text()
        metadata = yaml.safe_load(card.split("---")[1])
        assert (metadata["base_model"], metadata["base_model_relation"]) == ("Maker/Tiny-1.5", relation)
        assert "| `lora_rank` | `3` |" in card and f"| `loss` | `{run.logged('eval_loss')[-1]:.4g}` |" in card
        assert "`MAX_" in card and f"````text\n{SYSTEM}\n````" in card
        assert str(tmp_path) not in card and "More Information" not in card

    processor = AutoProcessor.from_pretrained(merged)
    question = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    prompt = rendered(processor.chat_template, [question])
    assert prompt.count(SYSTEM) == 1 and prompt.endswith("Assistant:" if family == SMOL else "</think>\n\n")
    assert SYSTEM not in rendered(processor.chat_template, [{**question, "role": "system"}, question])
    end_of_turn = processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>" if family == SMOL else "<|im_end|>")
    assert end_of_turn in json.loads((merged / "generation_config.json").read_text())["eos_token_id"]
    # It opens again, with a template that is no longer the publisher's.
    assert cli.main(["score", "--model", str(merged), "--dataset", str(rows), "--max_new_tokens", "1"]) == 0


@pytest.mark.parametrize(
    ("model", "wanted"),
    [
        ("Qwen/Qwen3.5-9B", "Qwen/Qwen3.5-9B"),
        ("/home/a/.cache/modelscope/hub/models/Qwen/Qwen3___5-9B", "Qwen/Qwen3.5-9B"),
        ("/models/mine", None),
        ("tests/reference", None),
    ],
)
def test_only_an_id_or_a_hubs_cache_gives_an_id(model, wanted):
    assert hub_id(model) == wanted
