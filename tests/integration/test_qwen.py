"""What opting in to a Qwen family means for checkpoints: they remember it, and still move to and from other tools."""

import json
import sys
from pathlib import Path

import pytest
import transformers
from peft import PeftModel

from tests import jobs
from tests.integration.test_commands import infer
from tests.qwen import QWEN3, VIDEO_TOKENS, their_inputs
from tests.support import QWEN, assert_same, chat, checkpoint, collate, forward, load, template_for
from tests.training import LORA_EVERYWHERE, row_of, some_rows, train, write_rows


@pytest.mark.parametrize("family", QWEN)
def test_an_adapter_remembers_the_flag_and_its_export_loads_in_plain_transformers(tmp_path, family):
    rows, merged = some_rows(family, 4), tmp_path / "merged"
    run = train(tmp_path, family, rows, env=VIDEO_TOKENS, **LORA_EVERYWHERE)
    jobs.job("export", folder=tmp_path, adapters=run.last, merge_lora=True, output_dir=merged)
    with_adapter, adapter_log = infer(tmp_path / "adapter", rows, adapters=run.last)
    with_merged, merged_log = infer(tmp_path / "whole", rows, model=merged)
    assert with_adapter == with_merged
    assert all(
        "VIDEO_MAX_PIXELS=" + ("9408" if family == QWEN[0] else "12288") in log for log in (adapter_log, merged_log)
    )

    (untrained, tokenizer), row = load(family), row_of(family, "both")
    template = template_for(tokenizer, VIDEO_TOKENS)
    batch = collate(template, [row])
    before = forward(untrained, template, batch).logits
    expected = forward(PeftModel.from_pretrained(untrained, run.last), template, batch).logits
    assert (expected - before).abs().max() > 1e-2
    plain, report = transformers.AutoModelForImageTextToText.from_pretrained(merged, output_loading_info=True)
    assert not any(report.values())
    assert_same(plain(**their_inputs(family, row)).logits, expected, 1e-4)
    assert transformers.AutoProcessor.from_pretrained(merged).image_token_id == template.preparer.pad_ids[0]


def test_adapters_move_between_ours_and_stock_ms_swift(tmp_path):
    """The rows are text, since the built-in template takes the real vocabulary's image token for granted."""
    rows, asked = [row_of(QWEN3, "text", number) for number in range(3)], [chat("Why?"), chat("Where is 2?")]
    ours = train(tmp_path / "ours", QWEN3, rows, learning_rate=0.5)
    built_in = train(tmp_path / "built-in", QWEN3, rows, learning_rate=0.5, model_type="qwen3_vl")
    assert ours.weights.keys() == built_in.weights.keys()
    assert "swift_ext]" not in built_in.log and not (built_in.last / "swift_ext.json").exists()

    switched, log = infer(tmp_path / "switched", asked, adapters=built_in.last, model_type=QWEN3)
    assert "Media limits in force" in log
    assert switched == infer(tmp_path / "unswitched", asked, adapters=built_in.last)[0]

    expected, result = infer(tmp_path / "own", asked, adapters=ours.last)[0], tmp_path / "stock.jsonl"
    assert expected != infer(tmp_path / "untrained", asked, model=checkpoint(QWEN3), model_type=QWEN3)[0]
    options = {"model": checkpoint(QWEN3), "model_type": "qwen3_vl", "adapters": ours.last, "load_args": False}
    options.update(val_dataset=write_rows(tmp_path / "asked.jsonl", asked), result_path=result)
    stock = jobs.cli(
        "infer", program=str(Path(sys.executable).with_name("swift")), max_new_tokens=6, temperature=0, **options
    )
    assert "swift_ext]" not in stock.log
    assert [json.loads(line)["response"] for line in result.read_text().splitlines()] == expected


@pytest.mark.parametrize("family", QWEN)
def test_the_checker_counts_trainings_tokens_and_draws_its_page(check, family):
    rows = some_rows(family, 4)
    found = check(rows, family=family, model_type=family, report="report.html")
    template = template_for(family)
    assert [row["total"] for row in found.row_tokens] == [len(template.plan(row)["input_ids"]) for row in rows]
    assert found.code == 0
    assert Path("report.html").read_text().count("data:image/") >= 4


def test_liger_is_refused_by_name(tmp_path):
    run = train(tmp_path, QWEN3, some_rows(QWEN3, 1), use_liger_kernel=True, check=False)
    assert "SetupError: --use_liger_kernel" in run.log
