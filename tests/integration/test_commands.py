"""Training, merging and inference on one process, through swift's commands."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from tests import jobs
from tests.support import (
    ANSWERING,
    EMBED,
    EVERY,
    FOLDERS,
    QWEN,
    SMOL,
    TALL,
    WIDE,
    assert_same,
    chat,
    checkpoint,
    collate,
    forward,
    load,
    template_for,
)
from tests.training import (
    FULL,
    LORA_EVERYWHERE,
    PLAIN,
    assert_same_weights,
    row_of,
    some_rows,
    train,
    weights_in,
    write_rows,
)


def outputs(model, processor, rows):
    template = template_for(processor)
    batch = collate(template, rows)
    output = forward(model, template, {**batch, "labels": None})
    return output["logits" if "logits" in output else "last_hidden_state"].detach()


def infer(folder, rows, **options):
    """Runs with no media limits in the environment, so only saved ones apply."""
    result, dataset = folder / "result.jsonl", write_rows(folder / "questions.jsonl", rows)
    log = jobs.job(
        "infer", folder=folder, val_dataset=dataset, result_path=result, max_new_tokens=6, temperature=0, **options
    ).log
    return [json.loads(line)["response"] for line in result.read_text().splitlines()], log


def moved(run, family):
    """The top-level modules whose weights a full run changed."""
    start = weights_in(checkpoint(family))
    return {name.split(".")[0] for name, tensor in run.weights.items() if not torch.equal(tensor, start[name])}


@pytest.mark.parametrize("family", EVERY)
def test_lora_merges_and_infers_on_another_machine(tmp_path, family):
    base = shutil.copytree(checkpoint(family), tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    canary = tmp_path / "canary"
    for reference in config.get("auto_map", {}).values():
        (base / f"{reference.split('.')[0]}.py").write_text(f"open({str(canary)!r}, 'w').close()\n")
    (base / "chat_template.json").write_text("{}")
    rows, limits = some_rows(family), {"MAX_NUM": 2, "MAX_PIXELS": 3200}
    run = train(tmp_path, family, rows, model=base, env=limits, split_dataset_ratio=0.25, **LORA_EVERYWHERE)
    assert run.logged("eval_loss")

    adapter = shutil.copytree(run.last, tmp_path / "moved")
    arguments = json.loads((adapter / "args.json").read_text())
    arguments["external_plugins"] = ["/elsewhere/swift_ext/plugin/swift_ext_plugin.py"]
    (adapter / "args.json").write_text(json.dumps(arguments))
    merged = tmp_path / "merged"
    jobs.job("export", folder=tmp_path, adapters=adapter, merge_lora=True, output_dir=merged)

    # transformers writes the configuration of its own classes in its own way.
    assert family not in FOLDERS or json.loads((merged / "config.json").read_text()) == config
    shapes = [{name: tensor.shape for name, tensor in weights_in(each).items()} for each in (merged, base)]
    assert shapes[0] == shapes[1]
    limit_file = "processor_config.json" if family == EMBED else "preprocessor_config.json"
    for file in base.iterdir():
        if file.name not in ("config.json", "model.safetensors", "generation_config.json", limit_file):
            assert (merged / file.name).read_bytes() == file.read_bytes()
    before, after = (json.loads((each / limit_file).read_text()) for each in (base, merged))
    assert [value for key, value in after.items() if before[key] != value] == [
        {SMOL: False}.get(family, 3200 if "keye" in family else 2)
    ]

    model, processor = load(family, merged)
    expected = outputs(model, processor, rows)
    untrained = load(family)[0]
    assert (outputs(untrained, processor, rows) - expected).abs().max() > 1e-3
    assert_same(outputs(PeftModel.from_pretrained(untrained, adapter), processor, rows), expected, 1e-4)

    asked = [chat("<image>Where?", images=[WIDE]), chat("Why?")] if family == EMBED else rows[:4]
    with_adapter, log = infer(tmp_path / "adapter", asked, adapters=adapter)
    with_merged = infer(tmp_path / "whole", asked, model=merged)[0]
    assert ("MAX_PIXELS=3200" if "keye" in family else "MAX_NUM=2") in log
    if family == EMBED:
        assert_same(torch.tensor(with_adapter), torch.tensor(with_merged), 1e-4)
        assert_same(torch.tensor(with_merged).norm(dim=1), torch.ones(2))
    else:
        assert with_adapter == with_merged
    assert not canary.exists()


@pytest.mark.parametrize("family", EVERY)
@pytest.mark.parametrize("tuning", [FULL, {**LORA_EVERYWHERE, "lora_dropout": 0.3}], ids=["full", "lora"])
def test_resume_gives_the_weights_of_an_unbroken_run(tmp_path, family, tuning):
    """Full tuning resumes within an epoch, and LoRA with dropout at the border of two."""
    options = {**tuning, "optim": "adamw_torch", "learning_rate": 1e-3, "num_train_epochs": 2, "save_steps": 1}
    options.update(save_strategy="steps", train_dataloader_shuffle=True, dataloader_num_workers=1)
    whole = train(tmp_path / "whole", family, some_rows(family, 3), **options)
    resume = whole.output / f"checkpoint-{2 if tuning == FULL else 3}"
    resumed = train(tmp_path / "resumed", family, some_rows(family, 3), resume_from_checkpoint=resume, **options)
    assert_same_weights(resumed, whole, family if tuning == FULL else None, tolerance=1e-7)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"freeze_vit": True, "freeze_aligner": True}, {"model", "lm_head"}),
        ({"freeze_vit": True, "freeze_aligner": False}, {"model", "lm_head", "mlp_AR"}),
        ({"freeze_vit": False, "freeze_aligner": True, "freeze_llm": True}, {"visual"}),
    ],
)
def test_freezing(tmp_path, options, expected):
    assert moved(train(tmp_path, "keye_vl", some_rows("keye_vl", 4), **{**FULL, **options}), "keye_vl") == expected


def test_vit_lr_scales_the_towers_step_and_checkpointing_changes_nothing(tmp_path):
    options = {**FULL, "per_device_train_batch_size": 4, "probe": True}
    plain = train(tmp_path / "plain", "keye_vl", some_rows("keye_vl", 4), gradient_checkpointing=False, **options)
    slow = train(tmp_path / "slow", "keye_vl", some_rows("keye_vl", 4), vit_lr=PLAIN["learning_rate"] / 4, **options)
    assert [run.probed("start")[0]["checkpointing"] for run in (plain, slow)] == [[False, False], [True, True]]
    start, fast, found = weights_in(checkpoint("keye_vl")), plain.weights, slow.weights
    for name in start:
        assert_same((found[name] - start[name]) * (4 if name.startswith("visual") else 1), fast[name] - start[name])
    assert "visual" in moved(slow, "keye_vl")


@pytest.mark.parametrize(
    ("family", "method"),
    [*((family, "dpo") for family in (*ANSWERING, *QWEN)), *(("keye_vl", m) for m in ("orpo", "simpo"))],
)
def test_preference_training_on_image_rows(tmp_path, family, method):
    rows = [{**row_of(family, "image", number), "rejected_response": "Zzz zzz."} for number in range(2)]
    options = {"command": "rlhf", "rlhf_type": method, "num_train_epochs": 3, "per_device_train_batch_size": 2}
    run = train(tmp_path, family, rows, **options, **LORA_EVERYWHERE)
    losses = run.logged("loss")
    assert losses[-1] < losses[0]
    if method == "dpo":
        assert run.logged("rewards/margins")[0] == pytest.approx(0, abs=1e-5)
        assert run.logged("rewards/margins")[-1] > 0
    if (family, method) == ("keye_vl", "dpo"):
        packed = train(tmp_path / "packed", family, rows, padding_free=True, **options, **LORA_EVERYWHERE)
        assert_same_weights(packed, run)


def test_kto_on_image_rows(tmp_path):
    rows = [{**row_of("keye_vl", "image", number), "label": bool(number % 2)} for number in range(4)]
    run = train(
        tmp_path, "keye_vl", rows, command="rlhf", rlhf_type="kto", per_device_train_batch_size=4, num_train_epochs=3
    )
    assert run.logged("loss")[-1] < run.logged("loss")[0]


@pytest.fixture(scope="module")
def weighted(tmp_path_factory):
    """Rows with loss weights, and ms-swift's own loss over their full logits."""
    rows = some_rows("keye_vl")
    for number, row in enumerate(rows):
        row["messages"][1]["loss_scale"] = 0.3 + number / 4
    options = {**FULL, "per_device_train_batch_size": 4, "is_binary_loss_scale": False, "loss_scale": "default"}
    folder = tmp_path_factory.mktemp("weighted")
    return (
        rows,
        options,
        train(folder, "keye_vl", rows, use_logits_to_keep=False, env={"SWIFT_EXT_LEAN_LAYERS": 0}, **options),
    )


@pytest.mark.parametrize(
    "fast",
    [
        {},
        {"padding_free": True},
        {"padding_side": "left", "attn_impl": "eager"},
        {"streaming": True, "max_steps": 2, "save_strategy": "steps"},
        {"lazy_tokenize": True},
        {"lazy_tokenize": False, "dataset_num_proc": 2},
        {"enable_channel_loss": True, "padding_free": True},
        {"loss_type": "cross_entropy"},
    ],
    ids=lambda options: "-".join(options) or "chunked",
)
def test_every_path_trains_the_same_weights(tmp_path, weighted, fast):
    rows, options, plain = weighted
    run = train(tmp_path, "keye_vl", rows, **options, **fast)
    assert_same_weights(run, plain, "keye_vl")
    for name in ("loss", "token_acc"):
        assert run.logged(name) == pytest.approx(plain.logged(name), abs=1e-5)
    assert all(speed > 0 for speed in run.logged("tokens_per_second"))
    assert len(run.logged("data_wait_seconds")) == 2
    assert (max(run.logged("padding_share")) == 0) == ("padding_free" in fast)


def test_label_smoothing_predicts_the_next_token(tmp_path):
    rows = [row_of("keye_vl", "image", 3)]
    smoothed = train(tmp_path, "keye_vl", rows, label_smoothing_factor=0.2)
    model, processor = load("keye_vl")
    template = template_for(processor)
    batch = collate(template, rows)
    logits = forward(model, template, batch).logits[0, :-1]
    expected = torch.nn.functional.cross_entropy(logits, batch["labels"][0, 1:], label_smoothing=0.2)
    assert smoothed.logged("loss") == pytest.approx([expected.item()], abs=1e-4)


def test_sequence_accuracy_in_training_and_validation(tmp_path):
    rows = [chat("<image>Say a.", "a", images=[WIDE]), chat("Say b.", "b")]
    options = {**FULL, "optim": "adamw_torch", "learning_rate": 0.01, "num_train_epochs": 12, "save_strategy": "steps"}
    options.update(acc_strategy="seq", per_device_train_batch_size=2, padding_free=True, eval_metric="acc")
    run = train(tmp_path, "keye_vl", rows, val_dataset=write_rows(tmp_path / "validation.jsonl", rows), **options)
    accuracy = run.logged("seq_acc")
    assert (accuracy[0], accuracy[-1], run.logged("eval_seq_acc")[-1]) == (0, 1, 1)


@pytest.mark.parametrize("family", [*EVERY, *QWEN])
def test_the_feature_cache_gives_the_same_weights(tmp_path, family):
    options = {"freeze_aligner": False, "num_train_epochs": 2, "per_device_train_batch_size": 4}
    env = {"SWIFT_EXT_FEATURE_CACHE": tmp_path / "features"}
    plain = train(tmp_path / "plain", family, some_rows(family, 4), **options)
    cached = train(tmp_path / "cached", family, some_rows(family, 4), env=env, **options)
    assert cached.logged("feature_cache_hit_share") == [0, 1]
    assert_same_weights(cached, plain)
    if family == "keye_vl":
        again = train(tmp_path / "again", family, some_rows(family, 4), env=env, dataloader_num_workers=1, **options)
        assert again.logged("feature_cache_hit_share") == [1, 1]
        assert_same_weights(again, plain)
        half = train(tmp_path / "half", family, some_rows(family, 4), env=env, torch_dtype="bfloat16", **options)
        assert half.logged("feature_cache_hit_share") == [0, 1]
        off = train(tmp_path / "off", family, some_rows(family, 4), env=env, freeze_vit=False, **options)
        assert "SWIFT_EXT_FEATURE_CACHE does not apply: the tower is trainable" in off.log
        assert not off.logged("feature_cache_hit_share")


@pytest.mark.parametrize("tuning", [FULL, LORA_EVERYWHERE], ids=["full", "lora"])
def test_torch_compile_with_buckets_compiles_the_tower(tmp_path, tuning):
    options = {**tuning, "per_device_train_batch_size": 2}
    plain = train(tmp_path / "plain", "keye_vl", some_rows("keye_vl", 4), **options)
    env = {"VLLM_MULTIMODAL_BUCKETS": "64,512"}
    options.update(torch_compile=True, torch_compile_backend="aot_eager")
    compiled = train(tmp_path / "compiled", "keye_vl", some_rows("keye_vl", 4), env=env, **options)
    assert "The tower is compiled" in compiled.log
    assert_same_weights(compiled, plain, "keye_vl" if tuning == FULL else None)


@pytest.mark.parametrize("family", [*EVERY, *QWEN])
def test_qlora_learns_and_leaves_the_vision_parts_whole(tmp_path, family):
    options = {"quant_method": "bnb", "quant_bits": 4, "optim": "adamw_torch", "learning_rate": 3e-3}
    run = train(tmp_path, family, some_rows(family, 4), num_train_epochs=4, per_device_train_batch_size=4, **options)
    assert run.logged("loss")[-1] < run.logged("loss")[0]
    printed = run.log[run.log.index("[INFO:swift] model: ") : run.log.index("model_parameter_info")]
    quantised = {line.split(":")[0].strip(" ()") for line in printed.splitlines() if "lora.Linear4bit(" in line}
    linear_attention = {"out_proj", *(f"in_proj_{name}" for name in ("qkv", "z", "a", "b"))}
    expected = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    assert quantised == expected | (linear_attention if family == "qwen3_5_ext" else set())
    assert printed.count("Linear4bit(") == 2 * printed.count("lora.Linear4bit(")


def test_the_embedder_stays_finite_in_bfloat16(tmp_path):
    options = {**FULL, "torch_dtype": "bfloat16", "per_device_train_batch_size": 4, "padding_free": True}
    run = train(tmp_path, EMBED, some_rows(EMBED), env={"INFONCE_TEMPERATURE": 0.02}, **options)
    assert torch.tensor(run.logged("loss") + run.logged("grad_norm")).isfinite().all()
    assert "is skipped" not in run.log


@pytest.mark.parametrize("family", ["keye_vl", "nemotron_nano_vl", SMOL])
def test_new_special_tokens_are_saved(tmp_path, family):
    tokens = [f"<new{number}>" for number in range(12)]
    run = train(tmp_path, family, [chat("Say it.", "<new11>")], new_special_tokens=tokens, **FULL)
    model, processor = load(family, run.last)
    assert len(processor.encode("<new11>", add_special_tokens=False)) == 1
    assert model.get_output_embeddings().out_features == 384


def with_faults():
    rows = some_rows("keye_vl", 6)
    rows[1] = chat("Tell me " * 100, "No.")
    rows[2] = {"messages": [{"role": "user", "content": "No reply follows."}]}
    rows[4] = chat("<image>What?", "Nothing.", images=["gone.png"])
    return rows


@pytest.mark.parametrize("mode", [{}, {"lazy_tokenize": False}, {"packing": True}], ids=str)
def test_rows_left_out_are_named_and_counted(tmp_path, mode):
    options = {"max_length": 300, "num_train_epochs": 2, "dataloader_num_workers": 1, **mode}
    run = train(tmp_path, "keye_vl", with_faults(), strict=False, **options)
    for named in ("rows.jsonl:2: [too_long]", "rows.jsonl:3: [no_supervised_tokens]", "rows.jsonl:5: [missing_file]"):
        assert named in run.log
    assert "Rows not trained on: 3 (missing_file: 1, no_supervised_tokens: 1, too_long: 1)" in run.log
    strict = train(tmp_path / "strict", "keye_vl", with_faults(), strict=None, check=False, **options)
    assert not strict.result.ok
    assert "rows.jsonl:5: [missing_file]" in strict.log.rpartition("Traceback")[2]


def test_pretraining_splits_rows_between_spans(tmp_path):
    row = {"messages": [{"role": "assistant", "content": "x" * 25 + "<image>" + "y" * 30}], "images": [WIDE]}
    run = train(tmp_path, "keye_vl", [row], command="pt", truncation_strategy="split", max_length=30, probe=True)
    assert [(entry["tokens"], entry["kinds"]) for entry in run.probed("pass")] == [(25, []), (30, ["image"]), (11, [])]


def test_a_stream_too_short_for_one_step_is_an_error(tmp_path):
    options = {"streaming": True, "max_steps": 2, "gradient_accumulation_steps": 4, "check": False}
    assert "too few rows for one optimiser step" in train(tmp_path, "keye_vl", some_rows("keye_vl", 2), **options).log


def test_shared_packs_resume_exactly_and_work_with_the_feature_cache(tmp_path):
    rows = [chat(f"<image>Which is {n}?", f"{n}.", images=[image]) for n in range(4) for image in (WIDE, TALL)]
    options = {"packing": True, "max_length": 100, "num_train_epochs": 2, "train_dataloader_shuffle": True}
    options.update(save_strategy="steps", save_steps=1, env={"SWIFT_EXT_SHARE_PREFIX": 2})
    whole = train(tmp_path / "whole", "keye_vl", rows, **options)
    assert len(whole.logged("loss")) == 8
    options["env"]["SWIFT_EXT_FEATURE_CACHE"] = tmp_path / "features"
    resumed = train(
        tmp_path / "resumed", "keye_vl", rows, resume_from_checkpoint=whole.output / "checkpoint-1", **options
    )
    assert resumed.logged("feature_cache_hit_share")[-1] == 1
    assert_same_weights(resumed, whole, tolerance=1e-7)


def test_length_grouping_cuts_the_padding(tmp_path):
    rows = [chat("Hi", "ab " * (40 if number % 2 else 1)) for number in range(32)]
    options = {"per_device_train_batch_size": 4, "train_dataloader_shuffle": True, "logging_steps": 8}
    mixed, grouped = (train(tmp_path / str(on), "keye_vl", rows, group_by_length=on, **options) for on in (False, True))
    assert grouped.logged("padding_share")[0] < 0.7 * mixed.logged("padding_share")[0]


def test_a_cached_dataset_trains(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", some_rows("keye_vl", 2))
    cached = tmp_path / "cached"
    jobs.job(
        "export", folder=tmp_path, model=checkpoint("keye_vl"), dataset=rows, to_cached_dataset=True, output_dir=cached
    )
    run = train(tmp_path / "run", "keye_vl", rows, dataset=None, cached_dataset=cached / "train", packing=True)
    assert len(run.logged("loss")) == 1


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"sequence_parallel_size": 2}, "Sequence parallelism"),
        ({"task_type": "seq_cls", "num_labels": 2}, "--task_type seq_cls"),
        ({"template": "qwen"}, "--template qwen"),
        ({"command": "rlhf", "rlhf_type": "ppo"}, "--rlhf_type ppo"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(tmp_path, options, named):
    run = train(tmp_path, "keye_vl", some_rows("keye_vl", 1), check=False, **options)
    assert not run.result.ok
    assert f"SetupError: {named}" in run.log


def test_megatron_is_refused_by_name(tmp_path):
    assert "Megatron is not supported" in jobs.cli("megatron", "sft", check=False).log
    export = jobs.job("export", folder=tmp_path, model=checkpoint("keye_vl"), to_mcore=True, check=False)
    assert "Megatron is not supported for keye_vl" in export.log


def test_another_model_trains_as_it_does_without_the_plugin(tmp_path):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    folder = tmp_path / "qwen"
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    Qwen3ForCausalLM(Qwen3Config(vocab_size=288, num_hidden_layers=1, **sizes)).save_pretrained(folder)
    load("keye_vl", load_model=False)[1].save_pretrained(folder)
    rows = write_rows(tmp_path / "rows.jsonl", [row_of("keye_vl", "text", number) for number in range(3)])
    options = {"model": folder, "model_type": "qwen3", "template": "qwen3", "tuner_type": "full"}
    run = train(tmp_path, "keye_vl", rows, **options)
    swift = str(Path(sys.executable).with_name("swift"))
    jobs.cli("sft", program=swift, dataset=rows, output_dir=tmp_path / "bare", fp16=False, **PLAIN, **options)
    assert_same(run.weights, weights_in(tmp_path / "bare" / "checkpoint-3"), 0)
    assert "swift_ext]" not in run.log
    assert {path.name for path in run.last.iterdir()} == {
        p.name for p in (tmp_path / "bare" / "checkpoint-3").iterdir()
    }
