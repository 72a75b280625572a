"""`swift-ext check` against real training, and as a real command."""

import shutil

import pytest
import yaml

from tests import jobs
from tests.recording import recorded
from tests.support import FAMILIES, SMALL_VIDEO, TALL, WIDE, chat, checkpoint
from tests.training import some_rows, write_rows
from tests.unit.check.test_command import about, plain


@pytest.mark.parametrize("family", FAMILIES)
def test_token_counts_equal_trainings_row_by_row(check, tmp_path, family):
    rows = some_rows(family, 6)
    _, trained = recorded(tmp_path, rows, family, save_strategy="no", per_device_train_batch_size=1)
    found = check(rows, family=family, workers=2)
    assert [(row["total"], row["supervised"]) for row in found.row_tokens] == [
        (step["total"], step["supervised"]) for step in trained
    ]
    assert (found.code, found.rows, found.tokens["total"]) == (0, 6, sum(step["total"] for step in trained))


@pytest.mark.parametrize(
    ("options", "ranks", "shares"),
    [({}, 1, True), ({"packing_strategy": "sequential"}, 2, True), ({"use_logits_to_keep": False}, 1, False)],
)
def test_packs_and_sharing_equal_trainings(check, tmp_path, options, ranks, shares):
    rows = [chat(f"<image>{n}?", "Yes" * (n % 3) + ".", images=[(WIDE, TALL)[n % 2]]) for n in range(14)]
    options, env = (
        {"packing": True, "max_length": 150, "dataset_shuffle": True, **options},
        {"SWIFT_EXT_SHARE_PREFIX": 4},
    )
    _, packs = recorded(tmp_path, rows, env=env, ranks=ranks, save_strategy="no", **options)
    found = check(rows, env={**SMALL_VIDEO, **env, "NPROC_PER_NODE": ranks}, **options)
    saved = found.tokens["total"] - sum(pack["total"] for pack in packs)
    assert (found.packing["packs"], found.sharing["enabled"], saved > 0) == (len(packs), shares, shares)
    assert found.sharing["saved"] == saved if shares else "It is off: this run's loss needs full logits" in found.out


def test_the_real_command_reads_a_gpu_config_without_weights(tmp_path):
    shutil.copytree(checkpoint("keye_vl"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    write_rows(tmp_path / "rows.jsonl", [about(plain(tmp_path / "a.png", (280, 280))), about("gone.png")])
    config = {"model": "model", "dataset": "rows.jsonl", "output_dir": "out", "ENV": {"MAX_PIXELS": 140 * 140}}
    gpu = {"deepspeed": "zero3", "quant_method": "bnb", "quant_bits": 4, "attn_impl": "flash_attn", "bf16": True}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({**config, **gpu, "packing": True}))
    result = jobs.cli("check", "job.yaml", cwd=tmp_path, check=False)
    assert result.codes == [1] and "27 image" in result.log and "rows.jsonl:2: error: [missing_file]" in result.log
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "job.yaml", "model", "rows.jsonl"]
