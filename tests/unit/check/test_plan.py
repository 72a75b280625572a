"""The plan before launch, mostly for a model of Keye 8B's sizes that has no weights."""

import shlex

import pytest

from swift_ext.demo import miniature
from tests.support import EVERY, QWEN, chat, opt_in
from tests.training import some_rows

GB = 2**30
ROWS = [chat(f"Row {number}?", "a" * 3900) for number in range(16)]
NO_RELIEF = {"SWIFT_EXT_LONG_ROWS": 0}
BFLOAT16 = {"torch_dtype": "bfloat16", "max_length": 4096}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The configuration of Keye's 8B."""
    folder = tmp_path_factory.mktemp("8b")
    decoder = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
    decoder.update(num_attention_heads=32, num_key_value_heads=8, head_dim=128, max_position_embeddings=40960)
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    miniature.describe("keye_vl", folder, decoder, tower)
    return folder


@pytest.mark.parametrize("family", [*EVERY, *QWEN])
def test_every_family_gets_a_plan(check, family):
    found = check(some_rows(family), family=family, gpu_memory=8, freeze_vit=False, **opt_in(family))
    parts = found.plan["memory_bytes"]
    assert found.code == 0 and found.plan["fits"]
    assert parts.pop("total") == pytest.approx(sum(parts.values()), abs=6)
    assert min(parts[name] for name in ("weights", "optimiser", "decoder", "vision")) > 0
    assert found.out.count("Computed, not measured") == 2


def test_the_parts_of_an_8b(check, large):
    def parts(**options):
        return check(ROWS, model=large, **BFLOAT16, **options).plan["memory_bytes"]

    lora = parts()
    assert lora["weights"] == pytest.approx(2 * 8.7e9, rel=0.01)
    # Rank 8 on each layer's seven products, with Adam's two float32 moments.
    assert lora["optimiser"] == 36 * 8 * (2 * 8192 + 2 * 5120 + 3 * 16384) * 8
    assert parts(quant_method="bnb", quant_bits=4)["weights"] < 0.45 * lora["weights"]
    full = {"tuner_type": "full", "freeze_vit": False, "freeze_aligner": False, "gpus": 8}
    second, third = (parts(deepspeed=f"zero{stage}", **full) for stage in (2, 3))
    assert second["optimiser"] == third["optimiser"] == pytest.approx(16 * 8.66e9 / 8, rel=0.01)
    assert third["weights"] < second["weights"] / 4
    # Without DeepSpeed, two moments and what rounding has left over, each in bfloat16.
    assert parts(**{**full, "gpus": 1})["optimiser"] == pytest.approx(6 * 8.66e9, rel=0.01)


def test_flops_and_hours(check, large):
    found = check(ROWS, model=large, num_train_epochs=2, gpus=2, **BFLOAT16)
    tokens, length = 2 * found.tokens["total"], found.lengths["max"]
    # LoRA: twice through 6.95 billion weights in the layers and 0.62 in the head, and three times through attention.
    expected = 4 * 7.57e9 * tokens + 3 * 2 * 36 * 4096 * length * tokens
    assert found.plan["flops"] == pytest.approx(expected, rel=0.02)
    assert found.plan["hours"] == pytest.approx([expected / rate / 2 / 3600 for rate in (450e12, 60e12)], rel=0.02)


@pytest.mark.parametrize(
    ("options", "env", "change"),
    [
        (
            {"gpu_memory": 24, "per_device_train_batch_size": 4},
            NO_RELIEF,
            "--per_device_train_batch_size 2 --gradient_acc",
        ),
        ({"gpu_memory": 24, "gradient_checkpointing": False}, {}, "--gradient_checkpointing true"),
        ({"gpu_memory": 24}, {"SWIFT_EXT_ACTIVATION_GB": 20}, "SWIFT_EXT_ACTIVATION_GB=auto"),
        ({"gpu_memory": 24, "packing": True, "packing_length": 16384}, NO_RELIEF, "--packing_length 8192"),
        ({"gpu_memory": 16}, {}, "--quant_method bnb --quant_bits 4"),
        ({"gpu_memory": 32, "gpus": 8, "tuner_type": "full", "deepspeed": "zero2"}, {}, "--deepspeed zero3"),
        ({"gpu_memory": 40, "tuner_type": "full"}, {}, "--tuner_type lora"),
    ],
)
def test_the_smallest_change_is_named_and_then_fits(check, large, options, env, change):
    found = check(ROWS, model=large, env=env, **BFLOAT16, **options)
    assert (found.code, found.plan["fits"]) == (1, False)
    assert found.plan["change"].startswith(change) and found.plan["change"] in found.out
    words = shlex.split(found.plan["change"]) if "--" in change else []
    changed = {name.removeprefix("--"): value for name, value in zip(words[::2], words[1::2], strict=True)}
    env = {name: value for name, value in env.items() if name not in change}
    assert check(ROWS, model=large, env=env, **BFLOAT16, **{**options, **changed}).code == 0


@pytest.mark.parametrize(
    ("tokens", "options"),
    [(256_000, {"gpu_memory": 80}), (64_000, {"gpu_memory": 24, "quant_method": "bnb", "quant_bits": 4})],
)
def test_a_long_row_fits_with_its_inputs_on_the_host(check, large, tokens, options):
    options = {**options, "model": large, "torch_dtype": "bfloat16", "max_length": 262144}
    rows = [chat("a" * tokens, "Yes.")]
    found = check(rows, **options)
    assert found.code == 0 and found.plan["fits"], found.out
    assert found.plan["host_bytes"] == 36 * 4096 * 2 * found.lengths["max"]
    assert "the MLP runs in 32 tiles" in found.out and "GB on the host for each GPU" in found.out
    assert not check(rows, env=NO_RELIEF, **options).plan["fits"]
    assert "On a card too small for that it runs in" in check(rows, **{**options, "gpu_memory": 400}).out
    short = check(ROWS[:1], **options)
    assert short.plan["host_bytes"] == 0 and "tiles" not in short.out


@pytest.mark.parametrize(
    ("kernel", "code"),
    [("kernels-community/flash-attn2", 0), ("kernels-community/vllm-flash-attn3@main", 0), ("someone/paged", 2)],
)
def test_builds_of_flash_attn_from_the_hub_are_taken(check, kernel, code):
    assert check(ROWS[:1], attn_impl=kernel).code == code


def test_a_card_that_nothing_fits(check, large):
    found = check(ROWS[:1], model=large, gpu_memory=4, **BFLOAT16)
    assert found.plan["change"] is None and "Shorten the longest rows" in found.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": 0}, "--gpus must be 1 or more"),
        ({"gpu_memory": "nan"}, "--gpu_memory must be a number above 0"),
        ({"gpu_memory": 24, "tuner_type": "adalora"}, "--tuner_type adalora are not known"),
        ({"gpu_memory": 24, "rlhf_type": "grpo", "reward_funcs": "exact"}, "GRPO depend on what the model will write"),
        ({"env": {"SWIFT_EXT_ACTIVATION_GB": "-1"}}, "must be auto, 0 or a number of gigabytes"),
        ({"target_modules": "nothing"}, "could not set up --tuner_type lora"),
        ({"deepspeed": "zero4"}, "--deepspeed zero4"),
    ],
)
def test_what_cannot_be_planned_is_named(check, options, message):
    found = check(ROWS[:1], **options)
    assert found.code == 2 and message in found.err
