"""examples/finetune.ipynb with fewer rows, in a real kernel, from a wheel outside the checkout."""

import html
import os
import re

import nbclient
import nbformat
import torch

from tests.integration.test_demo import install_from_git
from tests.pretrained.conftest import ONLINE
from tests.support import ROOT
from tests.training import weights_in

SIZES = re.compile(r"(?<=TRAINING_ROWS, HELD_OUT_ROWS, EPOCHS = ).*")


def test_the_notebook_trains_scores_and_merges(weights, tmp_path):
    site = install_from_git(tmp_path)
    notebook = nbformat.read(ROOT / "examples" / "finetune.ipynb", 4)
    (first,) = (cell for cell in notebook.cells if SIZES.search(cell.source))
    first.source = SIZES.sub("2, 1, 1", first.source) + f"\nassert api.__file__.startswith({str(site)!r})"
    client = nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}})
    client.execute(env={**os.environ, **ONLINE, "PYTHONPATH": str(site)})

    def shown(call):
        (cell,) = (cell for cell in notebook.cells if f"api.{call}(" in cell.source)
        return html.unescape("".join(output.get("data", {}).get("text/html", "") for output in cell.outputs))

    assert "All 2 rows can be trained on" in shown("check") and "dataset:0" in shown("check")
    assert '<progress max="100" value="100">' in shown("sft") and "<polyline" in shown("sft")
    assert "<iframe" in shown("score") and "Describe the shape as JSON." in shown("score")
    (folder,) = tmp_path.glob("output/smolvlm_lora/*/merged")
    merged, base = weights_in(folder), weights_in(weights)
    changed = [name for name in base if not torch.equal(merged[name].float(), base[name].float())]
    assert changed and all("text_model.layers" in name for name in changed)
