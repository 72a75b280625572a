"""Recognises a family's checkpoints and loads them. No code from a checkpoint runs."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import torch
from swift.model import ModelInfo, ModelLoader
from swift.model.model_meta import _read_args_json_model_type, get_matched_model_types
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from swift_ext.errors import SetupError
from swift_ext.families.registry import AUTO, FAMILIES
from swift_ext.families.spec import Family
from swift_ext.json_files import JsonObject, optional_json
from swift_ext.modeling.any_model.parts import is_image_text_type
from swift_ext.modeling.checkpoint import stored_shapes
from swift_ext.saving import export_notes

_family_folders: set[str] = set()
"""The checkpoints that have been recognised as a family's."""


class CheckpointLoader(ModelLoader):
    """The base of our loaders. It turns FP8 weights into the job's dtype, since transformers cannot train them."""

    default_trust_remote_code = False
    _dequantises = False

    def _postprocess_config(self, config: PreTrainedConfig) -> PreTrainedConfig:
        stored = getattr(config, "quantization_config", None)
        if isinstance(stored, dict) and stored.get("quant_method") == "fp8":
            if self.load_model:
                self._check_fp8(Path(self.model_info.model_dir))
            self._dequantises = stored["dequantize"] = True
        return super()._postprocess_config(config)

    def _check_fp8(self, folder: Path) -> None:
        if self.model_kwargs.get("quantization_config"):
            raise SetupError(
                f"{folder} is stored in FP8, and cannot be quantised again. "
                "Leave out --quant_method, or use the unquantised checkpoint."
            )
        for name in stored_shapes(folder):
            if name.endswith("_scale_inv") and not name.endswith(".weight_scale_inv"):
                raise SetupError(
                    f"{folder} has fused FP8 weights, whose scales such as {name} transformers does not apply. "
                    "Use the unquantised checkpoint."
                )

    def _postprocess_model(self, model_dir: str, model: PreTrainedModel) -> None:
        super()._postprocess_model(model_dir, model)
        if self._dequantises:
            # Saving undoes the conversions of loading, and would quantise the weights again.
            model._weight_conversions = None


class FamilyLoader(CheckpointLoader):
    """Loads the family's model class, with a bare tokenizer as its processor."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_meta.model_type]

    def get_config(self, model_dir: str) -> PreTrainedConfig:
        config = self.family.model.config_class.from_pretrained(model_dir)
        # The kernel is for `--attn_impl` to choose. One that config.json names may not be installed.
        config._attn_implementation = None
        return config

    def _postprocess_config(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """`--rope_scaling` replaces all of the rotary settings, so add those that ms-swift leaves out."""
        if given := self.rope_scaling:
            axes = {key: each for key, each in config.get_text_config().rope_parameters.items() if "mrope" in key}
            kind = given.get("rope_type", given.get("type", "default"))
            self.rope_scaling: JsonObject | None = {
                **axes,
                **given,
                "rope_type": "default" if kind == "mrope" else kind,
            }
        return super()._postprocess_config(config)

    def get_processor(self, model_dir: str, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
        tokenizer = AutoTokenizer.from_pretrained(model_dir, config=config, trust_remote_code=False)
        # ms-swift would pad with the end-of-turn token, and drop that token from replies as padding.
        if tokenizer.pad_token is None and self.family.pad_token in tokenizer.get_added_vocab():
            tokenizer.pad_token = self.family.pad_token
        export_notes(tokenizer).stored_tokens = len(tokenizer)
        return tokenizer

    def get_model(
        self, model_dir: str, config: PreTrainedConfig, processor: PreTrainedTokenizerBase, model_kwargs: JsonObject
    ) -> PreTrainedModel:
        family = self.family
        if self.model_info.task_type != family.task:
            raise SetupError(f"{family.name} supports --task_type {family.task}, not {self.model_info.task_type}.")
        if self.return_dummy_model:
            return family.model._from_config(config, dtype=self.model_info.torch_dtype or torch.float32)
        return family.model.from_pretrained(model_dir, config=config, **model_kwargs)

    def _add_new_special_tokens(
        self, model: PreTrainedModel | None, processor: PreTrainedTokenizerBase, config: PreTrainedConfig
    ) -> None:
        """Resizing the vocabulary makes a plain head, which gets the chunked loss back here."""
        super()._add_new_special_tokens(model, processor, config)
        if model is not None and (head := model.get_output_embeddings()) is not None:
            model.set_output_embeddings(head)


def recognise_first(
    original: Callable[..., ModelInfo], model_dir: str, model_type: str | None, *arguments: object, **keywords: object
) -> ModelInfo:
    """Check a folder against its family before ms-swift's AutoConfig runs the code of a model that it does not know."""
    path = Path(model_dir, "config.json")
    try:
        config = optional_json(path)
    except SetupError:
        if model_type in FAMILIES:
            raise
        config = {}
    model_type = _recognised(model_dir, config, model_type)
    architectures = config.get("architectures") or [None]
    matches = [model_type] if model_type else get_matched_model_types(architectures) if architectures[0] else []
    family = next((FAMILIES[name] for name in matches if name in FAMILIES), None)
    if family or not matches:
        _refuse_look_alike(model_dir, architectures[0], config.get("model_type"))
    if family and config.get("model_type") != family.model.config_class.model_type:
        fitting = [
            name for name, each in FAMILIES.items() if each.opt_in and each.builtin_type == config.get("model_type")
        ]
        remedy = f"Give --model_type {fitting[0]}" if fitting else "Leave out --model_type"
        raise SetupError(
            f"{path} has model_type {config.get('model_type')!r}, but {family.name} is for "
            f"{family.model.config_class.model_type!r}. {remedy}, or check --model."
        )
    if family and family.builtin_type:
        _refuse_quantised(model_dir, config, family)
    if not matches and is_image_text_type(config.get("model_type")) and not _read_args_json_model_type(model_dir):
        model_type = AUTO.name
    if model_type == AUTO.name and not is_image_text_type(config.get("model_type")):
        raise SetupError(
            f"{path} has model_type {config.get('model_type')!r}, which is no image-text model of the installed "
            "transformers, so auto_ext cannot run it. Leave out --model_type, or check --model."
        )
    if not family and model_type != AUTO.name:
        return original(model_dir, model_type, *arguments, **keywords)
    _family_folders.add(os.path.abspath(model_dir))
    info = original(model_dir, model_type, *arguments, **keywords)
    if info.quant_method == "fp8":
        # `CheckpointLoader` dequantises it, so to the rest of the job it is a plain model.
        info.quant_method = info.quant_bits = None
    return info


def read_config_without_code(
    original: Callable[..., PreTrainedConfig], kind: type, *arguments: object, **keywords: object
) -> PreTrainedConfig:
    """Read a family's configuration with its own class. ms-swift would prefer one that the checkpoint brings."""
    if arguments and os.path.abspath(str(arguments[0])) in _family_folders:
        keywords["trust_remote_code"] = False
    return original(kind, *arguments, **keywords)


def _refuse_quantised(model_dir: str, config: JsonObject, family: Family) -> None:
    """AWQ and GPTQ layers need the repairs that ms-swift's own loader makes."""
    method = (config.get("quantization_config") or {}).get("quant_method", "bitsandbytes")
    if method not in ("bitsandbytes", "fp8"):
        raise SetupError(
            f"{model_dir} is quantised with {method}, which {family.name} does not load. Use the unquantised "
            f"checkpoint, with --quant_method bnb --quant_bits 4 to save memory, or --model_type {family.builtin_type}."
        )


def _recognised(model_dir: str, config: JsonObject, asked: str | None) -> str | None:
    """The model type that was asked for, or else that of a family which knows this configuration as its own."""
    known = [name for name, family in FAMILIES.items() if family.recognises and family.recognises(config)]
    if asked in FAMILIES and FAMILIES[asked].recognises and asked not in known:
        raise SetupError(f"{model_dir} is not a {asked} model. Leave out --model_type, or check --model.")
    if asked and known and asked not in (*known, AUTO.name):
        raise SetupError(
            f"{model_dir} is a {known[0]} model, whose images ms-swift's {asked} encodes wrongly. "
            f"Give --model_type {known[0]} --template {known[0]}."
        )
    return asked or next(iter(known), None)


def _refuse_look_alike(model_dir: str, architecture: str | None, config_type: str | None) -> None:
    for family in FAMILIES.values():
        if other := family.look_alikes.get(architecture or "") or family.look_alikes.get(config_type or ""):
            raise SetupError(
                f"{model_dir} is {other} ({architecture}), a different model from {family.hub_id}. "
                "swift_ext does not support it."
            )
