"""What `export` says about serving its result."""

from peft import LoraConfig, get_peft_model

from tests import jobs
from tests.support import checkpoint, load


def test_export_prints_the_vllm_command(tmp_path):
    get_peft_model(load("keye_vl")[0], LoraConfig(target_modules=["gate_proj"])).save_pretrained(tmp_path / "lora")
    options = {"model": checkpoint("keye_vl"), "adapters": tmp_path / "lora", "output_dir": tmp_path / "merged"}
    log = jobs.job("export", folder=tmp_path, merge_lora=True, **options).log
    assert f"vllm serve {tmp_path / 'merged'} --host 127.0.0.1 " in log and "--config-format swift_ext" in log
    assert "What still differs from training" in log
