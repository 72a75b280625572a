"""The snippet in docs/python.md, and two more runs in its process, from a wheel outside the checkout."""

import json
import re
import shutil
import sys
from pathlib import Path

from swift_ext.cli import recipes
from tests import jobs
from tests.integration.test_demo import install_from_git
from tests.support import ROOT, TALL, WIDE, assert_same, chat, checkpoint
from tests.training import weights_in, write_rows

ROWS = [chat(f"<image>What is {number}?", "This.", images=[image]) for number, image in enumerate([WIDE, TALL] * 2)]
BEFORE = f"""
import json, logging, os, sys
from PIL import Image

rows = [{{**row, "images": [Image.open(row["images"][0])]}} for row in {ROWS!r}]
held_out = rows[:1]
before = dict(os.environ), logging.root.handlers[:]
"""
SNIPPET = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)[1]
AFTER = """
quick = {"dataset": rows, "dataloader_num_workers": 0}
on_two = api.sft("qwen3_vl_image+full", **quick, nproc_per_node=2, bf16=False, image_max_token_num=8)
again = api.sft("qwen3_vl_image", **quick, learning_rate=2e-4)
assert (os.environ, logging.root.handlers) == before and not {"torch", "swift"} & set(sys.modules)
runs = [{"checkpoint": str(each.checkpoint), "losses": each.losses} for each in (run, on_two, again)]
json.dump({"runs": runs, "scores": scores.to_dict()}, open("results.json", "w"))
"""


def test_three_runs_in_one_process_are_brief_and_give_the_commands_weights(tmp_path):
    site, folder = install_from_git(tmp_path), tmp_path / "my project"
    shutil.copytree(checkpoint("qwen3_vl_ext"), folder / "Qwen" / "Qwen3-VL-8B-Instruct")
    env = {"PYTHONPATH": site, "SWIFT_EXT_VERBOSE": 0, "GLOO_SOCKET_IFNAME": "lo"}
    log = jobs.cli("-c", BEFORE + SNIPPET + AFTER, program=sys.executable, cwd=folder, env=env, deadline=900).log
    print(log)
    assert len(log.splitlines()) < 200 and "deprecated" not in log
    assert "All 4 rows can be trained on" in log and "Device  2 x cpu" in log

    results = json.loads((folder / "results.json").read_text())
    assert [each["role"] for each in results["scores"]["runs"]] == ["scored", "baseline"]
    assert results["scores"]["runs"][0]["replies"][0]["row"].endswith(":0")
    first, on_two, again = (Path(each["checkpoint"]) for each in results["runs"])
    for each, run in zip((first, on_two, again), results["runs"], strict=True):
        logged = json.loads((each / "trainer_state.json").read_text())["log_history"][0]
        assert run["losses"] == {"1": round(logged["loss"], 8)} and len(list(each.parent.glob("runs/events.*"))) == 1
        assert json.loads((each / "args.json").read_text())["external_plugins"][0].startswith(str(site))
    assert json.loads((on_two / "swift_ext.json").read_text())["limits"]["max_pixels"] == 8 * 32**2

    def by_command(name, dataset):
        options = {"dataset": dataset, "output_dir": name, "add_version": False, "dataloader_num_workers": 0}
        cache = {"SWIFT_EXT_FEATURE_CACHE": f"{name}-features"}
        jobs.job("sft", recipes.find("qwen3_vl_image"), folder=folder, env=cache, learning_rate=2e-4, **options)
        return weights_in(folder / name / first.name)

    expected = by_command("stored", json.loads((first / "args.json").read_text())["dataset"])
    assert max(weight.abs().max() for name, weight in expected.items() if "lora_B" in name) > 1e-4
    assert_same(weights_in(first), expected, 0)
    assert_same(weights_in(again), expected, 0)
    # A pack orders its images by their files' hashes, so the same pixels in other files are summed in another order.
    assert_same(weights_in(first), by_command("original", write_rows(folder / "rows.jsonl", ROWS)), 1e-6)
