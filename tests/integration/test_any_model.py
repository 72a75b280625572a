"""`auto_ext` through the real commands."""

import json
from pathlib import Path

import jsonschema
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from swift_ext.bridge.checking import read_training_job
from swift_ext.check.run import check
from swift_ext.cli import main
from tests import jobs
from tests.architectures import miniature
from tests.fidelity.test_any_model import ROWS, VIDEO_ROWS, plain_inputs
from tests.fidelity.test_fp8 import in_fp8
from tests.forms import SCHEMA
from tests.integration.test_openai import PICTURE, ask, client_of
from tests.support import SMOL, WIDE, assert_same, chat
from tests.training import FULL, PLAIN, Run, weights_in, write_rows, zero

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


@pytest.mark.parametrize(("name", "stage"), [("lfm2_vl", 2), ("mllama", 2), ("llava_next", None), ("gemma4", 3)])
def test_two_ranks_of_which_one_has_no_image(name, stage, tmp_path):
    rows = [*TEXT_ROWS, TEXT_ROWS[0], ROWS[3]]
    run = train(tmp_path, name, rows, ranks=2, deepspeed=zero(stage), per_device_train_batch_size=2, **FULL)
    assert_plain_steps(run, name, [rows])


def test_lora_and_validation_under_zero_3_are_those_of_one_process(tmp_path):
    rows = [TEXT_ROWS[0], ROWS[3], ROWS[0], TEXT_ROWS[1]]
    options = {"val_dataset": write_rows(tmp_path / "held.jsonl", rows[:2]), "per_device_eval_batch_size": 1}
    alone = train(tmp_path / "alone", "glm4v", rows, per_device_train_batch_size=2, **options)
    sharded = train(tmp_path / "sharded", "glm4v", rows, ranks=2, deepspeed=zero(3), **options)
    assert_same(sharded.weights, alone.weights)
    assert sharded.logged("eval_loss") == pytest.approx(alone.logged("eval_loss"), abs=1e-4)
    assert max(each.abs().max() for key, each in alone.weights.items() if "lora_B" in key) > 1e-3


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [("lfm2_vl", ROWS[0], "depend on a rank's images"), ("gemma4", VIDEO_ROWS[0], "under ZeRO-3 the ranks' calls")],
)
def test_what_would_hang_under_zero_3_is_refused(name, row, message, tmp_path):
    run = train(tmp_path, name, [row, TEXT_ROWS[0]], ranks=2, deepspeed=zero(3), check=False)
    assert all(run.result.codes) and message in run.log


def test_the_feature_cache_changes_no_weight_and_an_export_keeps_the_video_options(tmp_path):
    options = {"PROCESSOR_OPTIONS": '{"video_processor": {"num_frames": 2}}', **SHARED}
    sizes = {"num_train_epochs": 2, "packing": True, "max_length": 2048}
    plain = train(tmp_path / "plain", "smolvlm", VIDEO_ROWS, env=options, **sizes)
    cached = train(tmp_path, "smolvlm", VIDEO_ROWS, env={**options, "SWIFT_EXT_FEATURE_CACHE": "features"}, **sizes)
    assert_same(cached.weights, plain.weights)
    assert cached.logged("feature_cache_hit_share")[-1] > 0
    jobs.job("export", folder=tmp_path, adapters=cached.last, merge_lora=True, output_dir=tmp_path / "merged")
    assert AutoProcessor.from_pretrained(tmp_path / "merged").video_processor.num_frames == 2


def test_qlora_quantises_only_the_decoder_and_learns(tmp_path):
    options = {"quant_method": "bnb", "quant_bits": 4, "optim": "adamw_torch", "learning_rate": 3e-3}
    sizes = {"packing": True, "max_length": 2048, "num_train_epochs": 4}
    run = train(tmp_path, "internvl", ROWS, env=SHARED, **options, **sizes)
    tower, _, decoder = run.log.partition("(vision_tower)")[2].partition("(language_model)")
    assert "(multi_modal_projector)" in tower and "4bit" not in tower and "lora.Linear4bit" in decoder
    assert run.logged("loss") == sorted(run.logged("loss"), reverse=True) and len(set(run.logged("loss"))) == 4


def test_an_fp8_checkpoint_trains_as_its_dequantised_twin(tmp_path):
    runs = []
    for folder in in_fp8(miniature("mistral3"), tmp_path):
        runs.append(train(tmp_path / f"from-{folder.name}", "mistral3", ROWS[2:4], model=folder, **FULL))
    assert_same(runs[0].weights, runs[1].weights)


@pytest.mark.parametrize("name", ["gemma4", "mllama"])
def test_label_gives_transformers_odds_for_choices_and_follows_a_schema(name, tmp_path):
    folder, output, choices = miniature(name), tmp_path / "labels.jsonl", ("cat", "dog", "cow")
    words = ["label", WIDE, "--question", "Which?", "--model", str(folder), "--model_type", "auto_ext"]
    words += ["--torch_dtype", "float32", "--output", str(output), "--overwrite"]
    assert not main([*words, "--choices", *choices])
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    logps = []
    for choice in choices:
        inputs = plain_inputs(processor, chat("<image>Which?", choice, images=[WIDE]), with_reply=True)
        logits = model(**inputs, use_cache=False).logits[0, -len(choice) - 2 : -1].detach()
        logps.append(logits.log_softmax(-1).gather(1, inputs["input_ids"][0, -len(choice) - 1 :, None]).sum())
    shares, line = torch.stack(logps).softmax(0), json.loads(output.read_text())
    assert line["answer"] == choices[shares.argmax()]
    assert float(line["confidence"]) == pytest.approx(float(shares.max()), abs=1e-3)

    (tmp_path / "form.json").write_text(json.dumps(SCHEMA))
    assert not main([*words, "--schema", str(tmp_path / "form.json")])
    jsonschema.validate(json.loads(json.loads(output.read_text())["answer"]), SCHEMA)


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
