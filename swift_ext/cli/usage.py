"""The text of `--help` and `--version`."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata

OVERVIEW = """\
usage: swift-ext COMMAND [RECIPE or CONFIG.yaml] [FLAGS]

Fine-tune vision-language models with ms-swift, on exactly what they will be served.

prepare:
  recipes     list the ready-made configs, which any command takes by name
  init        write a recipe out, to edit
  convert     write rows from class folders, or from COCO, YOLO or Label Studio labels
  split       hold rows out for validation, with no image on both sides
  check       report every bad row of a dataset, and whether the job fits a GPU
  miniature   write a tiny random model of any family, for dry runs
train:
  sft         supervised fine-tuning
  rlhf        training on preferences or rewards
  pt          continued pre-training
use:
  score       measure a checkpoint's or a server's answers against held-out rows
  audit       rank a run's rows by how likely their label is wrong
  label       answer a pile of files, with a confidence and what needs review
  infer       chat with a checkpoint, or answer a dataset
  deploy      serve a checkpoint behind an OpenAI-compatible API
  export      merge an adapter into its model, also for llama.cpp and Ollama
other:
  demo        train a small model on a CPU, from start to end
  plugin      print the path to give to swift's --external_plugins

`swift-ext COMMAND --help` gives a command's flags, and `swift-ext --version` the versions in use."""

DEPENDENCIES = ("ms-swift", "transformers", "torch", "peft", "trl", "datasets", "deepspeed", "vllm")

MODEL = {
    "--model ID_OR_DIR": "a model on the hub, or a folder",
    "--model_type NAME": "only where it is not found, or to opt in to swift_ext for a model that ms-swift has",
    "--torch_dtype TYPE": "bfloat16, float16 or float32",
}
TRAINING = {
    **MODEL,
    "--dataset FILE...": "the rows to train on",
    "--val_dataset FILE...": "held-out rows, for a validation loss",
    "--output_dir DIR": "each run gets a folder of its own in here",
    "--tuner_type TYPE": "lora (a small adapter beside frozen weights) or full",
    "--lora_rank N": "the adapter's size",
    "--learning_rate RATE": "usually 1e-4 for lora and 1e-5 for full",
    "--num_train_epochs N": "passes over the data",
    "--max_steps N": "optimiser steps, in place of epochs",
    "--per_device_train_batch_size N": "rows, or packs, in one forward pass",
    "--gradient_accumulation_steps N": "forward passes in one optimiser step",
    "--max_length N": "the most tokens in a row, media included",
    "--packing BOOL": "join rows into packs of up to max_length tokens",
    "--freeze_vit BOOL": "false trains the vision tower too",
    "--strict BOOL": "false goes on past broken rows, which stop training by default",
    "--deepspeed zero2|zero3": "shard the job over several GPUs",
    "--resume_from_checkpoint DIR": "go on from a checkpoint",
    "--overwrite": "with --add_version false, delete another job's checkpoints in the folder",
    "--verbose": "show the whole log, and not only the summary, warnings and losses",
}
CHECKPOINT = {"--adapters DIR": "a LoRA checkpoint, which names its own model", **MODEL}
GENERATION = {
    "--infer_backend NAME": "transformers or vllm",
    "--max_new_tokens N": "the longest reply",
    "--temperature T": "0 always takes the likeliest token",
    "--max_batch_size N": "requests answered together",
}

COMMON_VARIABLES = {
    "USE_HF=1": "download from Hugging Face, and not from ModelScope",
    "SWIFT_EXT_VERBOSE=1": "show the whole log",
}
MEDIA_VARIABLES = {
    "MAX_PIXELS=N, MAX_NUM=N": "the most pixels, or tiles, in an image",
    "FPS=N, FPS_MAX_FRAMES=N": "frames a second of video, and the most in a clip",
    "ROOT_IMAGE_DIR=DIR": "where rows' relative paths start",
}
TRAINING_VARIABLES = {
    **MEDIA_VARIABLES,
    "SWIFT_EXT_SHARE_PREFIX=N": "up to N rows compute what they have in common once",
    "SWIFT_EXT_ACTIVATION_GB=N": "memory for not recomputing; auto by default, 0 for none",
    "SWIFT_EXT_FEATURE_CACHE=DIR": "keep a frozen vision tower's outputs for later epochs",
    "NPROC_PER_NODE=N": "train on N GPUs",
}
SERVING_VARIABLES = {**MEDIA_VARIABLES, "SWIFT_EXT_CHAT_REUSE_GB=N": "memory for earlier turns of conversations"}


@dataclass(frozen=True)
class Page:
    """The help of a command that runs `swift`: the flags and variables that people set, each with its meaning."""

    purpose: str
    flags: Mapping[str, str]
    variables: Mapping[str, str]
    example: str


PAGES = {
    "sft": Page(
        "Supervised fine-tuning: teach a model the replies in your rows.",
        TRAINING,
        TRAINING_VARIABLES,
        "RECIPE --dataset train.jsonl --lora_rank 32",
    ),
    "pt": Page(
        "Continued pre-training: teach a model every token of your rows, with no chat format.",
        TRAINING,
        TRAINING_VARIABLES,
        "RECIPE --dataset captions.jsonl",
    ),
    "rlhf": Page(
        "Train on preferred and rejected replies, or on rewards.",
        {
            "--rlhf_type METHOD": "dpo, kto, cpo, orpo, simpo or grpo",
            "--beta X": "how closely to stay with the model that you start from",
            "--reward_funcs NAME...": "for grpo: what scores a reply",
            "--num_generations N": "for grpo: replies sampled for each prompt",
            **TRAINING,
        },
        TRAINING_VARIABLES,
        "RECIPE --dataset pairs.jsonl",
    ),
    "infer": Page(
        "Chat with a checkpoint in the terminal, or answer a dataset.",
        {
            **CHECKPOINT,
            "--val_dataset FILE...": "answer these rows, in place of a chat",
            "--result_path FILE": "where the answers go, as JSON lines",
            "--overwrite": "replace that file if it exists",
            "--choices ANSWER...": "the only answers; the likeliest is the reply",
            "--schema FILE": "a JSON Schema that every reply obeys",
            **GENERATION,
        },
        SERVING_VARIABLES,
        "--adapters CHECKPOINT --val_dataset val.jsonl --result_path answers.jsonl",
    ),
    "deploy": Page(
        "Serve a checkpoint behind an OpenAI-compatible API.",
        {
            **CHECKPOINT,
            "--host ADDRESS": "default 127.0.0.1; any that other machines reach needs --api_key",
            "--port N": "8000 by default",
            "--api_key KEY": "what clients must send",
            "--served_model_name NAME": "the model's name in requests",
            **GENERATION,
        },
        {**SERVING_VARIABLES, "SWIFT_MEDIA_ALLOWED_DIRS=DIRS": "the only folders whose files a request may name"},
        "--adapters CHECKPOINT --port 8000",
    ),
    "export": Page(
        "Merge an adapter into its model, so that any server can load it.",
        {
            **CHECKPOINT,
            "--merge_lora true": "write the model with the adapter merged in",
            "--output_dir DIR": "CHECKPOINT-merged by default",
            "--overwrite": "replace an older export in that folder",
            "--to gguf": "write the merged model for llama.cpp and Ollama, in CHECKPOINT-gguf by default",
            "--llama_cpp FOLDER": "for that, llama.cpp's source, which has the converter",
            "--quantize TYPE": "for that, the weights' type: F16 by default, Q8_0, Q4_K_M and others",
            "--to_cached_dataset true": "in place of merging, store --dataset with its rows' lengths",
        },
        {},
        "--adapters CHECKPOINT --merge_lora true --output_dir merged",
    ),
}


def page(command: str) -> str:
    """The help of one of `PAGES`."""
    described = PAGES[command]
    return f"""\
usage: swift-ext {command} [RECIPE or CONFIG.yaml] [FLAGS]

{described.purpose}
A flag overrides the config. `swift-ext recipes` lists the recipes.

common flags:
{_table(described.flags)}

environment variables:
{_table({**described.variables, **COMMON_VARIABLES})}

example:
  swift-ext {command} {described.example}

Every flag of `swift {command}` works too. `swift-ext {command} --help-all` lists them all."""


def all_flags(command: str) -> str:
    """Every flag of `swift COMMAND`, with its default. This imports ms-swift, which takes seconds."""
    from swift_ext.bridge.flags import defaults

    flags = {f"--{name}": default for name, default in sorted(defaults(command).items())}
    return f"The flags of `swift {command}`, with their defaults:\n{_table(flags)}"


def versions() -> str:
    """Our version and those of the main dependencies, none of which is imported for it."""
    lines = [f"{name} {_version(name)}" for name in ("swift-ext", *DEPENDENCIES)]
    return "\n".join([*lines, f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"])


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _table(rows: Mapping[str, str]) -> str:
    return "\n".join(f"  {name:<32} {meaning}".rstrip() for name, meaning in rows.items())
