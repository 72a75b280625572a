"""`swift-ext check` against real training, and as a real command."""

import json
import shutil

import pytest
import yaml

from tests import jobs
from tests.support import FAMILIES, ROOT, checkpoint
from tests.training import some_rows, train, write_rows
from tests.unit.check.test_command import about, plain


@pytest.mark.parametrize("family", FAMILIES)
def test_token_counts_equal_trainings_row_by_row(check, tmp_path, family):
    rows, steps = some_rows(family, 6), tmp_path / "steps.jsonl"
    plugin = ROOT / "tests" / "plugins" / "recorder.py"
    train(
        tmp_path,
        family,
        rows,
        external_plugins=plugin,
        env={"RECORDED_STEPS": steps},
        save_strategy="no",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=1,
    )
    found = check(rows, family=family, workers=2)
    trained = [json.loads(line) for line in steps.read_text().splitlines()]
    assert [{key: row[key] for key in ("total", "supervised")} for row in found.row_tokens] == trained
    assert (found.code, found.rows, found.tokens["total"]) == (0, 6, sum(step["total"] for step in trained))


def test_the_real_command_reads_a_gpu_config_without_weights(tmp_path):
    shutil.copytree(checkpoint("keye_vl"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    write_rows(tmp_path / "rows.jsonl", [about(plain(tmp_path / "a.png", (280, 280))), about("gone.png")])
    config = {"model": "model", "dataset": "rows.jsonl", "output_dir": "out", "ENV": {"MAX_PIXELS": 140 * 140}}
    gpu = {"deepspeed": "zero3", "quant_method": "bnb", "quant_bits": 4, "attn_impl": "flash_attn", "bf16": True}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({**config, **gpu, "packing": True}))
    result = jobs.cli("check", "job.yaml", cwd=tmp_path, check=False)
    assert result.codes == [1] and "27 image" in result.log and "rows.jsonl:2: error: [missing_file]" in result.log
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "job.yaml", "model", "rows.jsonl"]
