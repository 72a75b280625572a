"""Loading under ZeRO-3."""

import json
from pathlib import Path

import pytest

from swift_ext.demo import miniature
from tests.support import chat
from tests.training import assert_same_weights, some_rows, train, zero


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads a process's memory from /proc")
def test_no_rank_holds_the_whole_model(tmp_path):
    """Pages of the mapped weights file do not count: the ranks share them, and the kernel can drop them."""
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 8}
    model = miniature.build("keye_vl", tmp_path / "model", text=sizes)
    options = {"model": model, "ranks": 2, "deepspeed": zero(3), "probe": True, "lora_rank": 1}
    run = train(
        tmp_path, "keye_vl", [chat("Hi", "There.")] * 2, env={"PROBE_MEMORY": 1}, target_modules="o_proj", **options
    )
    whole = (model / "model.safetensors").stat().st_size
    for rank in (0, 1):
        assert run.probed("loaded", rank)[0]["peak_bytes"] < 0.8 * whole


def test_a_misshapen_tensor_stops_both_ranks(tmp_path):
    model = miniature.build("keye_vl", tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "intermediate_size": 96}))
    run = train(tmp_path, "keye_vl", [chat("Hi", "There.")] * 2, model=model, ranks=2, deepspeed=zero(3), check=False)
    assert run.result.codes == [1, 1]
    assert run.log.count("SetupError: The tensors in") == 2


def test_qlora_trains_under_zero_3(tmp_path):
    options = {"quant_method": "bnb", "quant_bits": 4, "bnb_4bit_quant_storage": "float32"}
    rows = some_rows("keye_vl", 4)
    sharded = train(tmp_path / "two", "keye_vl", rows, ranks=2, deepspeed=zero(3), **options)
    assert_same_weights(
        sharded, train(tmp_path / "one", "keye_vl", rows, per_device_train_batch_size=2, **options), None, 1e-5
    )
