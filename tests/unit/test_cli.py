"""The `swift-ext` command and the `swift` command line that it builds."""

import json
import subprocess
import sys

import pytest

import swift_ext
from swift_ext import SetupError
from swift_ext.launch import swift_command
from tests import jobs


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
    assert plugins("infer", "--adapters", tmp_path) == [ours, str(mine)]
    assert plugins("deploy", "--adapters", f"name={tmp_path}") == [ours, str(mine)]
    with pytest.raises(SetupError, match="missing.yaml"):
        plugins("sft", tmp_path / "missing.yaml")


def test_help_imports_nothing_heavy():
    code = "import sys; from swift_ext.cli import main; main(['--help']); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "usage: swift-ext" in printed
    assert not {"torch", "swift", "transformers", "numpy"} & set(printed.splitlines()[-1].split())
    assert jobs.cli("train", check=False).codes == [2]
