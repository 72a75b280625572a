"""`auto_ext` through the real commands."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from swift_ext.bridge.checking import read_training_job
from swift_ext.check.run import check
from swift_ext.cli import main
from tests import jobs
from tests.architectures import miniature
from tests.fidelity.test_any_model import ROWS, plain_inputs
from tests.integration.test_openai import PICTURE, ask, client_of
from tests.support import SMOL, WIDE, assert_same, chat
from tests.training import FULL, PLAIN, Run, weights_in, write_rows

SHARED = {"SWIFT_EXT_SHARE_PREFIX": 4}
TEXT_ROWS = [chat(f"Name {count} colours.", "Teal, " * count) for count in (1, 2)]


def train(folder, name, rows, command="sft", **options):
    dataset, output = write_rows(folder / "rows.jsonl", rows), folder / "out"
    options = {"model": miniature(name), "model_type": "auto_ext", "dataset": dataset, **PLAIN, **options}
    return Run(output, jobs.job(command, folder=folder, output_dir=output, **options))


def assert_plain_steps(run, name, steps):
    """The run's weights are those of plain SGD in transformers, with the mean loss of each list of rows in `steps`."""
    model = AutoModelForImageTextToText.from_pretrained(miniature(name))
    processor = AutoProcessor.from_pretrained(miniature(name))
    optimiser = torch.optim.SGD(model.parameters(), PLAIN["learning_rate"])
    for rows in steps:
        losses = []
        for row in rows:
            inputs, taught = plain_inputs(processor, row, with_reply=True), len(row["messages"][1]["content"]) + 1
            logits = model(**inputs, use_cache=False).logits[0, -taught - 1 : -1]
            losses.append(torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, -taught:], reduction="none"))
        optimiser.zero_grad()
        torch.cat(losses).mean().backward()
        optimiser.step()
    trained = AutoModelForImageTextToText.from_pretrained(run.last)
    assert_same(trained.state_dict(), model.state_dict())
    start = weights_in(miniature(name))
    assert max((run.weights[key] - start[key]).abs().max() for key in start) > 1e-3


def test_gemma_4_packed_and_shared_takes_plain_transformers_step(tmp_path):
    run = train(tmp_path, "gemma4", ROWS, env=SHARED, packing=True, max_length=2048, **FULL)
    assert "packing and shared prefixes give plain" in run.log and "6 rows fill 1 packs" in run.log
    assert_plain_steps(run, "gemma4", [ROWS])


@pytest.mark.parametrize(("name", "zero"), [("lfm2_vl", "zero2"), ("mllama", "zero2"), ("llava_next", None)])
def test_two_ranks_of_which_one_has_no_image(name, zero, tmp_path):
    rows = [*TEXT_ROWS, TEXT_ROWS[0], ROWS[3]]
    run = train(tmp_path, name, rows, ranks=2, deepspeed=zero, per_device_train_batch_size=2, **FULL)
    assert_plain_steps(run, name, [rows])


@pytest.mark.parametrize(("name", "off"), [("llama4", "Packing and shared prefixes"), ("paligemma", "Shared prefixes")])
def test_a_job_steps_down_to_what_was_proved(name, off, tmp_path):
    options = {"packing": True, "max_length": 2048, "per_device_train_batch_size": 5}
    run = train(tmp_path, name, ROWS[:5], env=SHARED, **options, **FULL)
    assert f"{off} are off: " in run.log
    assert_plain_steps(run, name, [ROWS[:5]])


def test_from_a_check_to_a_merged_model(tmp_path, capsys):
    dataset = write_rows(tmp_path / "rows.jsonl", ROWS)
    words = ["--model", str(miniature("internvl")), "--model_type", "auto_ext", "--dataset", str(dataset)]
    findings = check(read_training_job(words), workers=1).findings
    assert findings.usable_rows == len(ROWS) and findings.packing["summary"].startswith("Proved on a small twin")
    assert not main(["check", *words, "--report", str(tmp_path / "check.html")])
    assert "Proved on a small twin" in capsys.readouterr().out

    options = {"PROCESSOR_OPTIONS": '{"max_patches": 1}'}
    run = train(tmp_path, "internvl", ROWS, env=options, learning_rate=0.5, per_device_train_batch_size=3)
    merged, results = tmp_path / "merged", tmp_path / "replies.jsonl"
    jobs.job("export", folder=tmp_path, adapters=run.last, merge_lora=True, output_dir=merged)
    asking = {"val_dataset": dataset, "max_new_tokens": 4, "temperature": 0, "max_batch_size": 3}
    jobs.job("infer", folder=tmp_path, adapters=run.last, result_path=results, **asking)

    model, processor = AutoModelForImageTextToText.from_pretrained(merged), AutoProcessor.from_pretrained(merged)
    assert len(processor(text="<|context_image|>", images=Image.open(WIDE))["pixel_values"]) == 1
    expected = []
    for row in ROWS:
        inputs = plain_inputs(processor, row, with_reply=False)
        ids = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        expected.append(processor.decode(ids))
    assert [json.loads(line)["response"] for line in results.read_text().splitlines()] == expected

    report = tmp_path / "score.json"
    assert not main(
        [
            "score",
            "--adapters",
            str(run.last),
            "--dataset",
            str(dataset),
            "--max_new_tokens",
            "4",
            "--control",
            "blank",
            "--json",
            str(report),
        ]
    )
    assert all(json.dumps(reply.strip())[1:-1] in json.dumps(json.loads(report.read_text())) for reply in expected)


def test_deploy_gives_transformers_reply_whole_and_streamed():
    folder = miniature("gemma3")
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    inputs = plain_inputs(processor, chat("<image>", "", images=[WIDE]), with_reply=False)
    ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    with client_of(SMOL, model=folder, model_type="auto_ext") as client:
        whole = ask(client, PICTURE, temperature=0)
        chunks = list(ask(client, PICTURE, temperature=0, stream=True))
        several = ask(client, PICTURE, temperature=1, n=2, seed=0)
    assert whole.usage.prompt_tokens == inputs["input_ids"].shape[1]
    assert whole.choices[0].message.content == processor.decode(ids)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == processor.decode(ids)
    assert len(several.choices) == 2


def test_dpo_is_the_same_with_shared_prompts(tmp_path):
    rows = [{**row, "rejected_response": "Not at all."} for row in ROWS[2:]]
    options = {"command": "rlhf", "rlhf_type": "dpo", "per_device_train_batch_size": 2}
    plain = train(tmp_path / "plain", "gemma3", rows, **options)
    shared = train(tmp_path / "shared", "gemma3", rows, env=SHARED, **options)
    assert "Each prompt is computed once" in shared.log
    assert plain.logged("loss")[0] == pytest.approx(0.6931, abs=1e-3)
    assert_same(shared.weights, plain.weights)
    assert max(each.abs().max() for key, each in plain.weights.items() if "lora_B" in key) > 1e-3


def test_grpo_is_the_same_with_shared_prompts(tmp_path):
    rewards = {"external_plugins": Path(__file__).parents[1] / "plugins" / "rewards.py", "reward_funcs": "scrambled"}
    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 5}
    options = {"command": "rlhf", "rlhf_type": "grpo", "beta": 0.1, **rewards, **sizes}
    plain = train(tmp_path / "plain", "glm4v", ROWS[2:], **options)
    shared = train(tmp_path / "shared", "glm4v", ROWS[2:], env=SHARED, **options)
    assert "Each prompt is computed once" in shared.log
    assert_same(shared.weights, plain.weights)
    assert max(each.abs().max() for key, each in plain.weights.items() if "lora_B" in key) > 1e-3
