"""The real SmolVLM-256M, from Hugging Face. These tests skip where it cannot be downloaded, and fail there in CI.

They run one at a time, each on every core, and print their figures.
"""

import json
import os
import re
import subprocess
import sys

import pytest
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

from tests import jobs
from tests.pretrained.conftest import ONLINE
from tests.smolvlm import ROWS, assert_as_transformers
from tests.support import ROOT, SMOL, load, template_for
from tests.training import Run, write_rows

CARDS = ROOT.parent / "shared" / "data" / "set-cards"
PLAIN_TRANSFORMERS = """
import json, sys
sys.modules["swift_ext"] = sys.modules["swift"] = sys.modules["peft"] = None
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

model, processor = AutoModelForImageTextToText.from_pretrained(sys.argv[1]), AutoProcessor.from_pretrained(sys.argv[1])
replies = []
for question, image in json.loads(sys.argv[2]):
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(image)], return_tensors="pt")
    reply = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    replies.append(processor.decode(reply, skip_special_tokens=True).strip())
print(json.dumps(replies))
"""


@pytest.mark.parametrize("split", [False, True], ids=["unsplit", "split"])
def test_ids_logits_and_greedy_tokens_are_transformers(weights, tmp_path, split):
    """The photographs are cut to strips, which split into 5 tiles where the whole would take 13."""
    Image.fromarray(load_sample_image("china.jpg")[140:290]).save(tmp_path / "wide.png")
    Image.fromarray(load_sample_image("flower.jpg")[:, 260:360]).save(tmp_path / "tall.png")
    photographs = [str(tmp_path / "wide.png"), str(tmp_path / "tall.png")]
    model, tokenizer = load(SMOL, weights)
    plain = transformers.Idefics3ForConditionalGeneration.from_pretrained(weights, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(weights)
    for name, row in ROWS.items():
        row = {**row, "images": photographs[: len(row.get("images", ()))]}
        template = template_for(tokenizer, {} if split else {"MAX_NUM": 1})
        difference = assert_as_transformers(model, template, plain, processor, row, split=split, tolerance=1e-3)
        print(f"{name}: the logits differ by {difference:.1e}")


@pytest.mark.skipif(not CARDS.is_dir(), reason="the photographs of SET cards are not here")
def test_a_lora_learns_the_set_cards_and_merges_for_plain_transformers(weights, tmp_path):
    training, test = ([*map(json.loads, (CARDS / f"{n}.jsonl").read_text().splitlines())] for n in ("train", "test"))
    options = {"cwd": tmp_path, "env": {**ONLINE, "ROOT_IMAGE_DIR": CARDS}, "deadline": 1200}
    dataset, output = write_rows(tmp_path / "train.jsonl", training[:108]), tmp_path / "out"
    given = {"dataset": dataset, "output_dir": output, "add_version": False, "report_to": "none"}
    run = Run(output, jobs.cli("sft", "smolvlm_lora", **given, **options))

    results = tmp_path / "results.jsonl"
    given = {"val_dataset": CARDS / "test.jsonl", "result_path": results, "temperature": 0, "max_new_tokens": 8}
    jobs.cli("infer", adapters=run.last, **given, **options)
    replies = [json.loads(line)["response"] for line in results.read_text().splitlines()]
    right = sum(reply == row["messages"][-1]["content"] for reply, row in zip(replies, test, strict=True))
    seconds = re.search(r"train_runtime': '?([\d.]+)", run.log)
    print(f"{right} of {len(test)} replies are exact, after {seconds and seconds[1]} s of training")
    assert right >= 95

    jobs.cli("export", adapters=run.last, merge_lora=True, output_dir=tmp_path / "merged", **options)
    asked = [(row["messages"][0]["content"].removeprefix("<image>"), str(CARDS / row["images"][0])) for row in test]
    command = [sys.executable, "-c", PLAIN_TRANSFORMERS, tmp_path / "merged", json.dumps(asked[::21])]
    assert (
        json.loads(subprocess.check_output(command, env={**os.environ, **ONLINE}, text=True).splitlines()[-1])
        == replies[::21]
    )


def test_the_pretrained_demo_is_poor_before_and_good_after(weights, tmp_path):
    result = jobs.cli("demo", "--pretrained", output=tmp_path, env=ONLINE, deadline=2400)
    print(result.log)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["before_accuracy"] <= results["before_mentioned"] < results["accuracy"]
    assert results["before_accuracy"] < 0.3
    assert results["accuracy"] >= 0.8
    assert Image.open(tmp_path / "predictions.png").width > 500 and (tmp_path / "report.html").is_file()
