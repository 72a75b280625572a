"""No token or URL signature reaches anything that a command prints or writes, and no hub is asked."""

import json
from pathlib import Path

import torch

from swift_ext import cli
from tests import jobs
from tests.samples import serving
from tests.support import ROOT, SMOL, WIDE, chat, checkpoint
from tests.training import PLAIN, write_rows

TOKEN, VARIABLE, PASSWORD, SIGNATURE = SECRETS = "hf_flag0123", "wandb0123456", "password0123", "signature0123"


def assert_no_secret(text, *folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert files
    for secret in SECRETS:
        assert secret not in text
        assert not [path for path in files if secret.encode() in path.read_bytes()]


def test_training_inference_and_reports_hold_no_secret(tmp_path, monkeypatch, capsys):
    out, work, env = tmp_path / "out", tmp_path / "work", {"no_proxy": "127.0.0.1"}
    work.mkdir()
    with serving(Path(WIDE).read_bytes()) as host:
        signed = host.url.replace("//", f"//me:{PASSWORD}@")
        # The host redirects to the query.
        urls = [f"{signed}/hop?/a.png#{SIGNATURE}", f"{signed}/hop?/missing#{SIGNATURE}"]
        rows = write_rows(tmp_path / "rows.jsonl", [chat("<image>What?", "A.", images=[url]) for url in urls])
        config = {**PLAIN, "strict": False, "report_to": "tensorboard", "ENV": {"WANDB_API_KEY": VARIABLE}}
        del config["check_model"]
        (tmp_path / "job.json").write_text(json.dumps({**config, "hub_token": TOKEN}))
        options = {"model": checkpoint(SMOL), "dataset": rows, "external_plugins": ROOT / "tests/plugins/offline.py"}
        options["env"] = {**env, "HF_HUB_OFFLINE": 0, "OFFLINE_EXCEPT_PORT": host.server_port}
        log = jobs.cli("sft", tmp_path / "job.json", output_dir=out, **options).log
        assert "--hub_token <hidden>" in log and "download_failed" in (out / "skipped_rows.jsonl").read_text()
        assert "tried to reach" not in log
        assert_no_secret(log, out)
        (adapter,) = out.glob("checkpoint-*")
        assert torch.load(adapter / "training_args.bin", weights_only=False).hub_token is None

        saved = set(adapter.rglob("*"))
        options = {"adapters": adapter, "val_dataset": rows, "max_new_tokens": 1, "hub_token": TOKEN}
        jobs.job("infer", folder=work, env=env, **options)
        (results,) = work.glob("result/*/infer_result/*.jsonl")
        assert f"{host.url}/hop?<hidden>" in results.read_text() and set(adapter.rglob("*")) == saved

        monkeypatch.chdir(work)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for command, model in ("check", {"model": checkpoint(SMOL)}), ("score", {"adapters": adapter}):
            files = {"json": f"{command}.json", "report": f"{command}.html"}
            cli.main([command, *jobs.flags({**model, "dataset": rows, "hub_token": TOKEN, **files})])
            assert all("download_failed" in Path(name).read_text() for name in files.values())
        assert_no_secret("".join(capsys.readouterr()), work)
