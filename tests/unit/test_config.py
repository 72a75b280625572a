"""Configs mean what a person means by them, and a flag that would do nothing is refused."""

import json
import os
from dataclasses import fields

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig

from swift_ext import SetupError, config, idle_flags
from swift_ext.bridge.flags import ARGUMENTS
from swift_ext.bridge.job import parse_flags
from swift_ext.bridge.launcher import apply_config
from swift_ext.config import Config, flags_in
from swift_ext.settings import Settings
from tests.checking import check  # noqa: F401
from tests.support import SMOL, chat, checkpoint, opt_in


@pytest.fixture
def read(tmp_path):
    def read(text, name="job.yaml", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding=encoding)
        return Config.of([str(tmp_path / name)])

    return read


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("save_strategy: no", "--save_strategy no"),
        ("eval_strategy: off\nreport_to: false", "--eval_strategy no --report_to none"),
        ("packing: off\nstrict: On\nbf16: No", "--packing false --strict true --bf16 false"),
        ("deepspeed: no\nval_dataset: []\nsystem:\nresume_from_checkpoint: false", ""),
        ("response_prefix: No\nstop_words: [yes, off]", "--response_prefix No --stop_words yes off"),
        ("output_dir: 2025.10\nrun_name: 007\nsystem: 12:30", "--output_dir 2025.10 --run_name 007 --system 12:30"),
        ("learning_rate: 1e-4\nmax_grad_norm: .inf", "--learning_rate 1e-4 --max_grad_norm inf"),
        ("lora-rank: 1_000\nsystem: -x", "--lora_rank 1000 --system=-x"),
    ],
)
def test_values_mean_what_a_person_means(read, text, words):
    assert read(text).words == words.split()


def test_a_nested_value_becomes_json(read):
    found = read("lr_scheduler_kwargs: {<<: {a: 1, b: 1}, a: 2, min_lr: 1e-6, no: off, 2020: x}")
    assert json.loads(found.words[1]) == {"a": 2, "b": 1, "min_lr": 1e-6, "no": False, "2020": "x"}


@pytest.mark.parametrize("name", ["job.yaml", "job.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_fine(read, name, encoding):
    assert read('{"system": "Sé breve."}\r\n', name, encoding).words == ["--system", "Sé breve."]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("job.yaml", "ENV:\n  A: 1\nseed: 1\nENV:\n  B: 2", "ENV is repeated, on lines 1 and 4"),
        ("job.yaml", "ENV:\n  A: 1\n  A: 2", "A is repeated"),
        ("job.yaml", "lora_rank: 1\nlora-rank: 2", "lora_rank is repeated"),
        ("job.json", '{"columns": {"a": "b", "a": "c"}}', "a is repeated"),
        ("job.yaml", "- seed", "`flag: value` lines"),
        ("job.yaml", "ENV: FPS=1", "`VARIABLE: value` lines"),
        ("job.yaml", "system: off", 'system: ""'),
        ("job.yaml", "a: " + "[" * 600 + "]" * 600, "nested over"),
        ("job.json", '{"a": ' + "[" * 2000 + "]" * 2000 + "}", "nested over"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_config_is_named_with_its_fault(read, name, text, message):
    with pytest.raises(SetupError, match=f"{name} cannot be read.*{message}"):
        read(text, name)


@settings(max_examples=50)
@given(text=st.text(min_size=1))
def test_text_stays_text(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.yaml"
    path.write_text(yaml.safe_dump({"system": text, "seed": 1}))
    assert flags_in(Config.of([str(path)]).words) == {"seed": ("1",), "system": (text,)}


@pytest.mark.parametrize("value", ["", "''", "~", "off", "No", "false", "none", "0"])
def test_a_blank_or_switched_off_variable_is_off(read, value):
    names = ("SWIFT_EXT_FEATURE_CACHE", "SWIFT_EXT_SHARE_PREFIX", "SWIFT_EXT_VISION_BUCKETS")
    apply_config([str(read("ENV:\n" + "".join(f"  {name}: {value}\n" for name in names)).path)])
    found = Settings.read()
    assert (found.feature_cache, found.share_prefix, found.vision_buckets([1])) == ("", 1, ())


def test_the_shell_overrides_the_config_and_only_a_list_of_devices_may_be_empty(read, monkeypatch):
    monkeypatch.setenv("FPS", "3")
    monkeypatch.setenv("MAX_NUM", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    found = read("ENV: {FPS: 1, MAX_NUM: 2, NPROC_PER_NODE: '', CUDA_VISIBLE_DEVICES: ''}").job_environment()
    names = ("FPS", "MAX_NUM", "NPROC_PER_NODE", "CUDA_VISIBLE_DEVICES")
    assert [found.get(name) for name in names] == ["3", None, None, ""]


def test_the_flags_that_are_named_exist_and_are_no_switches():
    types = {field.name: str(field.type) for kind in ARGUMENTS.values() for field in fields(kind)}
    for name in (*config.SPELLINGS_OF_OFF, *config.OFF_WHEN_UNSET, *config.TEXT_FLAGS):
        assert types[name] not in ("bool", str(bool), "typing.Optional[bool]"), name
    assert set(idle_flags.SHAPING_AN_ADAPTER) <= set(types)


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """Parses a command line as the command does, in a folder that has an adapter of rank 4."""
    monkeypatch.chdir(tmp_path)
    LoraConfig(r=4, target_modules=["q_proj"]).save_pretrained("adapter")

    def parse(line):
        command, *words = line.split()
        words = [*apply_config(words), "--model", str(checkpoint("keye_vl"))]
        if command in ("sft", "rlhf"):
            words += ["--dataset", "rows.jsonl", "--output_dir", "out", "--torch_dtype", "float32"]
        return parse_flags(ARGUMENTS[command], words)[0]

    return parse


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("sft --adapters adapter --lora_rank 8", "lora_rank"),
        ("sft --resume_from_checkpoint adapter --use_dora true", "use_dora"),
        ("sft --tuner_type full --lora-rank=4", "lora_rank"),
        ("sft --tuner_type full --adapters adapter", "adapters"),
        ("sft --tuner_type full --target_modules q_proj", "target_modules"),
        ("sft --freeze_parameters_ratio 0.5", "freeze_parameters_ratio"),
        ("sft --vera_rank 2", "vera_rank"),
        ("sft --vit_lr 1e-5", "vit_lr"),
        ("sft --quant_bits 4", "quant_bits"),
        ("sft --save_strategy epoch --save_steps 5", "save_steps"),
        ("sft --save_strategy no --val_dataset val.jsonl", "val_dataset"),
        ("sft --val_dataset val.jsonl --split_dataset_ratio 0.1", "split_dataset_ratio"),
        ("sft --eval_steps 5", "eval_steps"),
        ("sft --packing_length 64", "packing_length"),
        ("sft --lr_scheduler_type constant --warmup_ratio 0.1", "warmup_ratio"),
        ("sft --max_new_tokens 9", "max_new_tokens"),
        ("rlhf --rlhf_type dpo --num_generations 4", "num_generations"),
        ("rlhf --rlhf_type dpo --desirable_weight 2", "desirable_weight"),
        ("rlhf --rlhf_type grpo --reward_funcs exact --vllm_max_model_len 99", "vllm_max_model_len"),
        ("infer --dataset rows.jsonl", "dataset"),
        ("infer --vllm_max_model_len 99", "vllm_max_model_len"),
        ("infer --temperature 0 --top_p 0.9", "top_p"),
        ("deploy --val_dataset rows.jsonl", "val_dataset"),
        ("export --adapters adapter", "adapters, --model"),
        ("export --merge_lora true", "merge_lora"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused_by_name(parse, line, flag):
    with pytest.raises(SetupError, match=f"^--{flag} would do nothing"):
        parse(line)


def test_a_flag_that_is_true_anyway_is_taken(parse):
    assert parse("sft --adapters adapter --lora_rank 4").lora_rank == 4
    assert parse("sft --tuner_type full --lora_dropout 0").tuner_type == "full"
    assert parse("sft --save_strategy no --val_dataset val.jsonl --eval_on_start true").eval_on_start


def test_a_typed_flag_overrides_a_config_but_a_config_may_not_contradict_itself(parse, read, caplog):
    read("tuner_type: lora\nlora_rank: 16\nvit_lr:")
    assert parse("sft job.yaml --tuner_type full").tuner_type == "full"
    assert "The config's lora_rank: not used with --tuner_type full" in caplog.text
    with pytest.raises(SetupError, match="--lora_rank would do nothing"):
        parse("sft job.yaml --tuner_type full --lora_rank 2")
    read("tuner_type: full\nlora_rank: 16")
    with pytest.raises(SetupError, match="--lora_rank would do nothing"):
        parse("sft job.yaml")


def test_bare_swift_also_leaves_a_blank_variable_unset(read):
    from swift.cli.main import parse_yaml_args

    words = [str(read(f"model: {checkpoint('keye_vl')}\nENV:\n  SWIFT_EXT_FEATURE_CACHE:").path)]
    parse_yaml_args(words)
    parse_flags(ARGUMENTS["infer"], words)
    assert "SWIFT_EXT_FEATURE_CACHE" not in os.environ


def test_max_pixels_is_refused_for_a_model_that_cuts_tiles(check):  # noqa: F811
    found = check([chat("Hi", "A")], family=SMOL, max_pixels=50176, **opt_in(SMOL))
    assert found.code == 2 and "MAX_NUM" in found.err
