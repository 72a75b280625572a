"""What a job may run, ask and listen on when no flag says so. tests/integration/test_secrets.py runs whole jobs."""

import json
import shutil

import pytest
from swift.arguments import DeployArguments, InferArguments, SftArguments
from swift.utils import parse_args

from swift_ext import Chat, SetupError
from swift_ext.launch import swift_command
from swift_ext.limits import Limits, write_saved
from tests import jobs
from tests.engines import write_adapter
from tests.support import SMOL, checkpoint


def write_program(path):
    """A Python file that leaves a mark if it runs. Returns the mark's path."""
    mark = path.with_suffix(".ran")
    path.write_text(f"open({str(mark)!r}, 'w').close()\n")
    return mark


def edit_json(path, **keys):
    path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **keys}))


@pytest.fixture
def adapter(tmp_path):
    write_adapter(folder := tmp_path / "adapter", SMOL, 0)
    edit_json(folder / "args.json", model=str(checkpoint(SMOL)), model_type=SMOL, swift_version="4.6.0")
    return folder


def test_only_the_plugins_that_the_user_gives_are_run(adapter, caplog):
    plugin = adapter / "theirs.py"
    mark = write_program(plugin)
    edit_json(adapter / "args.json", external_plugins=[str(plugin)], custom_register_path=[str(plugin)])
    Chat(adapter)
    assert not mark.exists() and f"plugins that are not loaded: {plugin}" in caplog.text
    caplog.clear()
    InferArguments(adapters=[str(adapter)], external_plugins=[str(plugin)])
    assert mark.exists() and "not loaded" not in caplog.text


def test_no_code_runs_from_the_base_model_that_an_adapter_names(adapter, tmp_path):
    base = shutil.copytree(checkpoint(SMOL), tmp_path / "base")
    mark = write_program(base / "theirs.py")
    edit_json(base / "config.json", auto_map={"AutoConfig": "theirs.Config"})
    edit_json(adapter / "args.json", model=str(base))
    Chat(adapter)
    edit_json(base / "config.json", model_type="llama", architectures=["LlamaForCausalLM"])
    edit_json(adapter / "args.json", model_type="llama")
    with pytest.raises(SetupError, match="comes with code .* name it yourself with --model"):
        Chat(adapter)
    assert not mark.exists()


def test_an_adapter_cannot_have_a_local_file_read_as_its_system_prompt(adapter, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Private.")
    edit_json(adapter / "args.json", system=str(notes))
    with pytest.raises(SetupError, match="Give --system yourself"):
        Chat(adapter)


def test_stacked_adapters_must_agree_on_their_limits(adapter, tmp_path, monkeypatch):
    other = shutil.copytree(adapter, tmp_path / "other")
    write_saved(adapter, Limits(max_num=1))
    write_saved(other, Limits(max_num=4))
    with pytest.raises(SetupError, match="different media limits.* choose MAX_NUM"):
        Chat(adapter, other)
    monkeypatch.setenv("MAX_NUM", "4")
    assert parse(InferArguments, adapters=[adapter, other]).get_template().preparer.limits.max_num == 4


def parse(kind, **flags):
    return parse_args(kind, jobs.flags({"model": checkpoint(SMOL), **flags}))[0]


def test_a_server_listens_on_loopback_unless_it_has_a_key_or_an_opt_out(monkeypatch):
    """Only the flags are parsed: nothing listens."""
    monkeypatch.setattr("swift.arguments.deploy_args.find_free_port", lambda port: port)
    assert parse(DeployArguments).host == "127.0.0.1"
    assert parse(DeployArguments, api_key="k").host == "127.0.0.1"
    assert parse(DeployArguments, host="::1").host == "::1"
    assert parse(DeployArguments, host="0.0.0.0", api_key="k").host == "0.0.0.0"
    for host in "0.0.0.0", "::", "":
        with pytest.raises(SetupError, match="--api_key.*SWIFT_EXT_NO_API_KEY=1"):
            parse(DeployArguments, host=host, api_key="")
    monkeypatch.setenv("SWIFT_EXT_NO_API_KEY", "1")
    assert parse(DeployArguments, host="0.0.0.0").host == "0.0.0.0"


def test_no_hub_is_asked_unbidden(monkeypatch, tmp_path):
    (rows := tmp_path / "rows.jsonl").touch()
    flags = {"dataset": [str(rows)], "output_dir": str(tmp_path / "out")}
    assert not parse(SftArguments, **flags).training_args.check_model
    assert parse(SftArguments, **flags, check_model=True).training_args.check_model
    monkeypatch.delenv("USE_HF")
    monkeypatch.setattr("swift.hub.hub.MSHub.try_login", lambda token: pytest.fail("The token was sent."))
    with pytest.raises(SetupError, match="would be sent to ModelScope"):
        parse(InferArguments, hub_token="hf_0123456789")


def test_replies_are_not_saved_in_the_models_folder(adapter, monkeypatch):
    monkeypatch.chdir(adapter)
    with pytest.raises(SetupError, match="--result_path"):
        InferArguments(adapters=[str(adapter)], val_dataset=["rows.jsonl"])


def test_a_hugging_face_token_is_refused_before_any_download(monkeypatch):
    monkeypatch.delenv("USE_HF")
    words = ["--adapters", "someone/adapter", "--hub_token", "hf_0123456789"]
    with pytest.raises(SetupError, match="would be sent to ModelScope"):
        swift_command("infer", words)
    assert "--use_hf" in swift_command("infer", [*words, "--use_hf", "true"])
