"""Every shipped recipe and example dataset trains, with a reference checkpoint in place of the real model."""

import json
import math
import os
import subprocess

import pytest
import torch
import yaml
from PIL import Image

from swift_ext import media
from swift_ext.cli import recipes
from swift_ext.data.skipped import SkippedRows
from swift_ext.families.nemotron.prepare import TilePreparer
from swift_ext.families.qwen.prepare import TOKEN_VARIABLES
from swift_ext.families.registry import FAMILIES
from tests import jobs
from tests.architectures import IN_RECIPES, miniature
from tests.support import ROOT, WIDE, chat, checkpoint, template_for
from tests.training import Run, weights_in, write_rows

# tests/test_demo.py runs the demo's.
RECIPES = {
    path.stem: yaml.safe_load(path.read_text())
    for path in sorted(ROOT.glob("configs/*.yaml"))
    if "demo" not in path.stem
}
OF_FAMILIES = [name for name, recipe in RECIPES.items() if recipe["model"] not in IN_RECIPES]
DATASETS = {str(path.relative_to(ROOT)) for path in ROOT.glob("examples/data/*.jsonl")}


COMBINED = ("qwen3_vl_image+qlora+dpo", "qwen3_vl_image+grpo", "qwen3_vl_image+full+zero3", "qwen3_vl_image+zero2")
RECIPES.update({name: yaml.safe_load(recipes.find(name).read_text()) for name in COMBINED})


def family_of(name):
    return {family.hub_id: family.name for family in FAMILIES.values()}[RECIPES[name]["model"]]


def stand_in(name):
    architecture = IN_RECIPES.get(RECIPES[name]["model"])
    return miniature(architecture) if architecture else checkpoint(family_of(name))


def run_recipe(name, folder, cwd=ROOT, **options):
    """Only the model and where things are written differ from what a user runs."""
    recipe = RECIPES[name]
    env = {key: folder / "features" for key in recipe["ENV"] if key == "SWIFT_EXT_FEATURE_CACHE"}
    if recipe.get("rlhf_type") == "grpo":
        # A miniature earns none of the recipe's reward, and rarely ends a completion.
        plugin, rewards = ROOT / "tests" / "plugins" / "rewards.py", [recipe["reward_funcs"], "scrambled"]
        options = {"external_plugins": plugin, "reward_funcs": rewards, "max_completion_length": 4, **options}
        env["PROBE_DIR"] = folder
    result = jobs.job(
        "rlhf" if "rlhf_type" in recipe else "sft",
        recipes.find(name),
        folder=folder,
        cwd=cwd,
        env=env,
        ranks=2 if "deepspeed" in recipe else 1,
        model=stand_in(name),
        output_dir=folder / "out",
        add_version=False,
        check_model=False,
        report_to="none",
        logging_steps=1,
        **options,
    )
    return Run(folder / "out", result)


def test_recipes_train_as_the_benchmarks_do():
    """ms-swift's default dropout is 0.05, and bfloat16 weights need the float32 copies that only DeepSpeed keeps."""
    for name, recipe in RECIPES.items():
        if recipe["tuner_type"] == "lora":
            assert recipe.get("lora_dropout") == 0, name
        else:
            assert "deepspeed" in recipe or recipe["torch_dtype"] == "float32", name


def assert_trained(run, name):
    # GRPO's loss is about zero by construction.
    losses = run.logged("grad_norm" if RECIPES[name].get("rlhf_type") == "grpo" else "loss")
    assert losses and all(0 < loss < math.inf for loss in losses)
    assert not SkippedRows(run.output).counts()
    start = weights_in(stand_in(name))
    before = {key: start.get(key, torch.zeros(())).bfloat16() for key in run.weights if "lora_A" not in key}
    assert any((weight != before[key]).any() for key, weight in run.weights.items() if key in before)


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_trains_with_its_switches_in_force(name, tmp_path):
    # The example data fills one step, and a lone step would be all warm-up.
    run = run_recipe(name, tmp_path, num_train_epochs=2)
    assert_trained(run, name)
    switches = RECIPES[name]["ENV"]
    assert "is set, but" not in run.log
    if "SWIFT_EXT_FEATURE_CACHE" in switches:
        assert run.logged("feature_cache_hit_share")[-1] > 0
    saved = json.loads((run.last / "swift_ext.json").read_text())["limits"]
    limits = {key.lower(): value for key, value in switches.items() if not key.startswith(("SWIFT_EXT", "INFONCE"))}
    for key, variable in TOKEN_VARIABLES.items():
        if tokens := limits.pop(variable.lower(), None):
            limits[key] = tokens * template_for(family_of(name)).preparer.dummy().sizes[0][0] ** 2
    assert limits and limits.items() <= saved.items()


@pytest.mark.parametrize("name", ["keye_vl_lora_video", "keye_vl_1_5_video", "nemotron_nano_vl", "qwen3_5_video"])
def test_every_example_dataset_trains(name, tmp_path):
    own_recipe = {RECIPES["keye_vl_dpo"]["dataset"], RECIPES["nemotron_embed_vl"]["dataset"]}
    assert_trained(run_recipe(name, tmp_path, dataset=sorted(DATASETS - own_recipe), num_train_epochs=2), name)


def test_a_users_own_dataset_drops_a_long_row_and_stops_at_a_broken_one(tmp_path):
    Image.open(WIDE).save(tmp_path / "mine.png")
    rows = [chat("<image>What?", "This.", images=["mine.png"]), chat("<image>And?", "x" * 5000, images=["mine.png"])]
    rows += [chat("What?", "That.")] * 18
    write_rows(tmp_path / "mine.jsonl", rows)
    run = run_recipe("keye_vl_lora_image", tmp_path, cwd=tmp_path, dataset="mine.jsonl", num_train_epochs=1)
    assert SkippedRows(run.output).counts() == {"too_long": 1}

    write_rows(tmp_path / "broken.jsonl", [*rows, chat("<image>Where?", "Gone.", images=["gone.png"])])
    run = run_recipe("keye_vl_lora_image", tmp_path / "broken", cwd=tmp_path, dataset="broken.jsonl", check=False)
    assert not run.result.ok and "gone.png" in run.log


@pytest.mark.parametrize("name", OF_FAMILIES)
def test_max_length_holds_the_largest_media(name, tmp_path):
    recipe = RECIPES[name]
    preparer = template_for(family_of(name), env=recipe["ENV"]).preparer
    if isinstance(preparer, TilePreparer):
        preparer.tile, preparer.grid = 512, type(preparer.grid)(1, 32, 32)  # the real models' tile
    Image.new("1", (4000, 3000)).save(tmp_path / "photo.png")
    Image.new("1", (1280, 720)).save(tmp_path / "frame.png")
    plans = [preparer.plan_image(media.resolve(str(tmp_path / "photo.png")))]
    if "FPS_MAX_FRAMES" in recipe["ENV"]:
        plans.append(preparer.plan_video((media.resolve(str(tmp_path / "frame.png")),) * 200))
    assert sum(len(preparer.tokens(plan)[0]) for plan in plans) + 1500 <= recipe["max_length"]


def test_multi_node_script_passes_on_the_launch(tmp_path):
    stand_in = tmp_path / "swift-ext"
    stand_in.write_text('#!/bin/sh\nprintf "%s\\n" "$NNODES $NODE_RANK $MASTER_PORT $NPROC_PER_NODE" "$@"\n')
    stand_in.chmod(0o755)
    command = [ROOT / "examples" / "multi_node.sh", "--dataset", "my rows.jsonl"]
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}", "NNODES": "2", "MASTER_ADDR": "127.0.0.1"}
    unranked = subprocess.run(command, env=env, capture_output=True, text=True)
    assert unranked.returncode and "NODE_RANK" in unranked.stderr

    printed = subprocess.check_output(command, env={**env, "NODE_RANK": "1"}, cwd=tmp_path, text=True)
    launch, verb, config, *flags = printed.splitlines()
    assert (launch, verb, flags) == ("2 1 29500 8", "sft", command[1:])
    assert os.path.samefile(config, ROOT / "configs" / "keye_vl_zero3.yaml")
