"""Makes a checkpoint or an export ready for the hub: it names its base model by id, and has a model card."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from swift_ext.data.reply_style import ReplyStyle
from swift_ext.families.spec import Preparer
from swift_ext.json_files import JsonObject, optional_json, write_json
from swift_ext.outputs import whole_file

SETTINGS = (
    *("model_type", "task_type", "rlhf_type", "tuner_type", "learning_rate", "num_train_epochs", "max_length"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "packing", "torch_dtype", "quant_bits", "seed"),
)
LORA_SETTINGS = ("lora_rank", "lora_alpha", "lora_dropout", "freeze_vit", "freeze_aligner")
NO_SCORES = ("runtime", "per_second")
_IN_A_CACHE = re.compile(
    r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$|/modelscope/(?:hub/)?(?:models/)?([^/]+)/([^/]+)$"
)
"""How Hugging Face and ModelScope name a model's folder."""


def hub_id(model: str) -> str | None:
    """The id of `model`, which is one already or a folder in a hub's cache. None for any other folder."""
    if cached := _IN_A_CACHE.search(model.rstrip("/")):
        return "/".join(filter(None, cached.groups())).replace("___", ".")
    return model if re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and not os.path.exists(model) else None


def make_ready(folder: Path, preparer: Preparer, style: ReplyStyle, log: Sequence[JsonObject]) -> None:
    """Write the card of the checkpoint in `folder`, from its args.json and the trainer's `log`."""
    flags, adapter = optional_json(folder / "args.json"), optional_json(folder / "adapter_config.json")
    names = filter(None, [flags.get("model"), adapter.get("base_model_name_or_path")])
    base = next(filter(None, map(hub_id, names)), None)
    if adapter and base:
        write_json(folder / "adapter_config.json", {**adapter, "base_model_name_or_path": base})
    embeds = flags.get("task_type") == "embedding"
    metadata = {
        **({"base_model": base, "base_model_relation": "adapter" if adapter else "finetune"} if base else {}),
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "feature-extraction" if embeds else "image-text-to-text",
        "tags": ["ms-swift", "swift-ext"],
    }
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {'An adapter for' if adapter else 'A fine-tune of'} {base or 'a model that is not on the hub'}",
        "Trained with ms-swift and its plugin swift_ext.",
        *_use(bool(adapter), base),
        "## Media limits",
        "Prepare images and video under these, as training did. `swift-ext` reads them from `swift_ext.json`.",
        _table("Variable", {name.upper(): value for name, value in preparer.limits.in_force().items()}),
        *preparer.serving_notes(has_video=False),
        *_training(flags, style),
        *_scores(log),
    ]
    with whole_file(folder / "README.md") as partial:
        partial.write_text("\n\n".join(sections) + "\n", encoding="utf-8", errors="backslashreplace")


def _use(is_adapter: bool, base: str | None) -> list[str]:
    given = "--model FOLDER"
    if is_adapter:
        given = "--adapters FOLDER" if base else "--adapters FOLDER --model BASE_MODEL"
    commands = [f"swift-ext infer {given}", f"swift-ext deploy {given}"]
    if is_adapter:
        commands.append(f"swift-ext export {given} --merge_lora true --output_dir merged")
    return ["## Use", "With these files in FOLDER:", _fenced("\n".join(commands), "sh")]


def _training(flags: JsonObject, style: ReplyStyle) -> list[str]:
    names = [*SETTINGS, *(LORA_SETTINGS if "lora" in str(flags.get("tuner_type")) else ())]
    values = {name: flags[name] for name in names if flags.get(name) is not None}
    if flags.get("max_steps", 0) > 0:
        values.pop("num_train_epochs", None)
        values["max_steps"] = flags["max_steps"]
    if not (values := {**values, **style.chosen()}):
        return []
    system = ["The system prompt of rows that had none:", _fenced(flags["system"])] if flags.get("system") else []
    return ["## Training", _table("Setting", values), *system]


def _scores(log: Sequence[JsonObject]) -> list[str]:
    last = next((entry for entry in reversed(log) if any(name.startswith("eval_") for name in entry)), {})
    scores = {}
    for name, value in last.items():
        if name.startswith("eval_") and isinstance(value, float) and not any(part in name for part in NO_SCORES):
            scores[name.removeprefix("eval_")] = f"{value:.4g}"
    return (
        ["## Scores", f"On the validation rows, at step {last.get('step')}.", _table("Metric", scores)]
        if scores
        else []
    )


def _table(heading: str, values: JsonObject) -> str:
    def cell(value: object) -> str:
        return "`" + re.sub(r"[`|\s]+", " ", str(value)) + "`"

    rows = (f"| {cell(name)} | {cell(value)} |" for name, value in values.items())
    return "\n".join([f"| {heading} | Value |", "| --- | --- |", *rows])


def _fenced(text: str, language: str = "text") -> str:
    """A code block that nothing in `text` can end."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
