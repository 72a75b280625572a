"""Loads our own model classes. No code from the checkpoint runs."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from swift.model import ModelLoader
from swift.model.model_meta import get_matched_model_types
from transformers import AutoTokenizer

from swift_ext.bridge.saving import export_notes
from swift_ext.errors import SetupError
from swift_ext.families.registry import FAMILIES, LOOK_ALIKES
from swift_ext.json_files import optional_json

LLAMA_PAD = "<|finetune_right_pad_id|>"


class FamilyLoader(ModelLoader):
    default_trust_remote_code = False

    @property
    def model_class(self) -> Any:
        return FAMILIES[self.model_meta.model_type].model

    def get_config(self, model_dir: str) -> Any:
        return self.model_class.config_class.from_pretrained(model_dir)

    def get_processor(self, model_dir: str, config: Any) -> Any:
        tokenizer = AutoTokenizer.from_pretrained(model_dir, config=config, trust_remote_code=False)
        # ms-swift would pad with the end-of-turn token, and drop that token from replies as padding.
        if tokenizer.pad_token is None and LLAMA_PAD in tokenizer.get_added_vocab():
            tokenizer.pad_token = LLAMA_PAD
        export_notes(tokenizer).stored_tokens = len(tokenizer)
        return tokenizer

    def get_model(self, model_dir: str, config: Any, processor: Any, model_kwargs: dict[str, Any]) -> Any:
        family = FAMILIES[self.model_meta.model_type]
        if self.model_info.task_type != family.task:
            raise SetupError(f"{family.name} supports --task_type {family.task}, not {self.model_info.task_type}.")
        if self.return_dummy_model:
            return self.model_class._from_config(config, dtype=self.model_info.torch_dtype or torch.float32)
        return self.model_class.from_pretrained(model_dir, config=config, **model_kwargs)

    def _add_new_special_tokens(self, model: Any, processor: Any, config: Any) -> None:
        super()._add_new_special_tokens(model, processor, config)
        if model is not None and (head := model.get_output_embeddings()) is not None:
            model.set_output_embeddings(head)


def recognise_first(
    original: Callable[..., Any], model_dir: str, model_type: str | None, *arguments: Any, **keywords: Any
) -> Any:
    """ms-swift reads the configuration through AutoConfig, which runs the code of any that it does not know."""
    path = Path(model_dir, "config.json")
    try:
        config = optional_json(path)
    except SetupError:
        if model_type in FAMILIES:
            raise
        config = {}
    architectures = config.get("architectures") or [None]
    matches = [model_type] if model_type else get_matched_model_types(architectures) if architectures[0] else []
    family = next((FAMILIES[name] for name in matches if name in FAMILIES), None)
    look_alike = LOOK_ALIKES.get(architectures[0] or "") or LOOK_ALIKES.get(config.get("model_type", ""))
    if look_alike and (family or not matches):
        raise SetupError(
            f"{model_dir} is {look_alike} ({architectures[0]}), a different model from Llama-3.1-Nemotron-Nano-VL-8B. "
            "swift_ext does not support it."
        )
    if family and config.get("model_type") != family.model.config_class.model_type:
        raise SetupError(
            f"{path} has model_type {config.get('model_type')!r}, but {family.name} is for "
            f"{family.model.config_class.model_type!r}. Leave out --model_type, or check --model."
        )
    return original(model_dir, model_type, *arguments, **keywords)
