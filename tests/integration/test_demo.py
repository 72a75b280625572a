"""The demo, from a wheel built through a git URL, outside the checkout."""

import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from swift_ext import SetupError
from swift_ext.demo import miniature
from swift_ext.demo.workspace import FULL_TUNING, Workspace
from tests import jobs
from tests.support import ROOT, load
from tests.training import weights_in


def install_from_git(folder):
    """Commits the working tree to a new repository, and returns the folder that its wheel is installed in."""
    repository, site = folder / "repository", folder / "site"
    shutil.copytree(ROOT, repository, symlinks=True, ignore=shutil.ignore_patterns(".*", "output", "build", "tests"))
    shutil.copy(ROOT / ".gitignore", repository)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "The working tree"]):
        subprocess.run([*git, *words], cwd=repository, check=True)
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-index", "--no-cache-dir"]
    url = f"git+{repository.as_uri()}"
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "-w", folder, url], check=True)
    subprocess.run([*pip, "install", *offline, "--target", site, *folder.glob("*.whl")], check=True)
    shutil.rmtree(repository)
    return site


def test_the_installed_demo_learns_to_read(tmp_path):
    site, output = install_from_git(tmp_path), tmp_path / "my demo"
    # What an earlier run left, and what a shell set up for real training holds, must not matter.
    earlier = Workspace(output)
    earlier.write_rows("after-responses", [{"response": "stale"}] * 2000)
    (earlier.folder / "merged").mkdir()
    del earlier  # It holds the folder's lock.
    env = {"PYTHONPATH": site, "NPROC_PER_NODE": 8, "ROOT_IMAGE_DIR": tmp_path / "elsewhere"}
    result = jobs.cli("demo", output="my demo", program=site / "bin" / "swift-ext", cwd=tmp_path, env=env, deadline=900)

    results = json.loads((output / "results.json").read_text())
    assert results["accuracy"] >= 0.9 and results["parity_accuracy"] >= 0.85
    assert results["before_accuracy"] < 0.15 and 0.05 < results["blank_accuracy"] < 0.15
    assert f"{results['accuracy']:.1%}" in result.log
    assert Image.open(output / "predictions.png").width > 500

    work = output / "work"
    assert str(site / "swift_ext" / "configs" / "demo.yaml") in result.log
    assert json.loads((work / "lora" / "args.json").read_text())["external_plugins"] == [
        str(site / "swift_ext" / "plugin" / "swift_ext_plugin.py")
    ]
    trained, held_out = (
        {json.loads(line)["images"][0] for line in (work / f"{name}.jsonl").read_text().splitlines()}
        for name in ("digits-and-parity", "after")
    )
    assert held_out and trained.isdisjoint(held_out)


def test_a_folder_of_the_users_is_left_alone(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "thesis.txt").write_text("mine")
    result = jobs.cli("demo", output=tmp_path, check=False)
    assert result.codes == [2] and "Choose another --output" in result.log
    assert (tmp_path / "work" / "thesis.txt").read_text() == "mine"


def test_a_failed_command_shows_its_cause_and_leaves_no_old_results(tmp_path, monkeypatch, capsys):
    Workspace(tmp_path).write_results({"accuracy": 1})
    failing = [sys.executable, "-c", "raise SystemExit('out of disk')"]
    monkeypatch.setattr("swift_ext.demo.workspace.swift_command", lambda *_: failing)
    with pytest.raises(SetupError, match="full.log"):
        Workspace(tmp_path).train("full", FULL_TUNING)
    assert "out of disk" in capsys.readouterr().err
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize("family", ["keye_vl", "keye_vl_1_5", "nemotron_embed_vl"])
def test_a_miniature_follows_its_sizes_and_seed(family, tmp_path):
    sizes = {"text": {"hidden_size": 128, "vocab_size": 500}, "vision": {"hidden_size": 16}, "phrases": ["teal"]}
    first, again, other = (miniature.build(family, tmp_path / n, seed=int(n[0]), **sizes) for n in ("0a", "0b", "1"))
    model, tokenizer = load(family, first)
    assert model.get_input_embeddings().weight.shape == (500, 128)
    assert model.config.vision_config.hidden_size == 16
    assert [len(tokenizer.encode(text, add_special_tokens=False)) for text in ("teal", "plum")] == [1, 4]
    for folder, same in ((again, True), (other, False)):
        weights = weights_in(folder)
        assert all(weights[name].equal(tensor) for name, tensor in weights_in(first).items()) == same
