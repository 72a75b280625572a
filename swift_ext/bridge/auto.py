"""Registers, loads and starts `auto_ext`, the model type for any image-text model of transformers."""

from __future__ import annotations

import copy
import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from swift.arguments import BaseArguments, ExportArguments, RLHFArguments, SftArguments
from swift.model import ModelInfo, ModelMeta, register_model
from swift.model.model_arch import MultiModelKeys
from swift.template import TemplateMeta, register_template
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations import is_deepspeed_zero3_enabled

from swift_ext.bridge.loader import CheckpointLoader
from swift_ext.bridge.templates.auto import AutoTemplate
from swift_ext.bridge.training.costs import zero_config
from swift_ext.bridge.training.experts import use_non_reentrant_checkpoints
from swift_ext.errors import SetupError
from swift_ext.families.auto.processor import open_processor
from swift_ext.families.registry import AUTO
from swift_ext.json_files import JsonObject
from swift_ext.modeling import checkpoint
from swift_ext.modeling.any_model.model import adopt
from swift_ext.modeling.any_model.parts import PartNames, model_class
from swift_ext.modeling.any_model.sharding import gather_borrowed
from swift_ext.modeling.any_model.verdict import Verdict
from swift_ext.runner.proof import verdict_for
from swift_ext.saving import export_notes
from swift_ext.settings import Settings

logger = logging.getLogger("swift_ext")

REFUSED_FLAGS = (
    *("agent_template", "response_prefix", "new_special_tokens", "rope_scaling", "router_aux_loss_coef"),
    *("use_vllm", "multi_turn_scheduler", "teacher_model", "torch_compile", "target_parameters", "experts_impl"),
)
"""Each needs code for the model, or has never been run with this type."""


def register_auto() -> None:
    """Add the model type and its template. No architecture or hub id leads to them."""
    meta = ModelMeta(AUTO.name, [], AutoLoader, template=AUTO.name, is_multimodal=True, tags=["vision"])
    register_model(meta, exist_ok=True)
    fields = copy.deepcopy(vars(AUTO.prompt))
    register_template(TemplateMeta(AUTO.name, template_cls=AutoTemplate, **fields), exist_ok=True)


def _meta_for(meta: ModelMeta, folder: str) -> ModelMeta:
    """A copy of the type's record, with the names of this model's parts for the tuners and the `--freeze_` flags."""
    names = PartNames.of_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    meta = copy.copy(meta)
    meta.model_arch = MultiModelKeys(
        AUTO.name, language_model=[names.decoder, names.head], aligner=list(names.projectors), vision_tower=names.tower
    )
    return meta


class AutoLoader(CheckpointLoader):
    """Loads transformers' own class, with the processor's tokenizer as its processor."""

    def __init__(self, model_info: ModelInfo, model_meta: ModelMeta, **keywords: Any) -> None:
        super().__init__(model_info, _meta_for(model_meta, model_info.model_dir), **keywords)
        self.model_meta.prove = partial(verdict_for, model_info.model_dir, self.attn_impl)

    def get_processor(self, model_dir: str, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
        tokenizer = open_processor(model_dir).tokenizer
        export_notes(tokenizer).stored_tokens = len(tokenizer)
        return tokenizer

    def get_model(
        self, model_dir: str, config: PreTrainedConfig, processor: PreTrainedTokenizerBase, model_kwargs: JsonObject
    ) -> PreTrainedModel:
        if self.return_dummy_model:
            outline = model_class(config)._from_config(config, dtype=self.model_info.torch_dtype or torch.float32)
            return adopt(outline, Verdict("padded", "the model has no weights"))
        verdict = verdict_for(model_dir, self.attn_impl)
        model_kwargs.update(output_loading_info=True, ignore_mismatched_sizes=True)
        # Only under ZeRO-3 does building the model draw random numbers, which would shift LoRA's initial values.
        with torch.random.fork_rng(devices=[]):
            model, report = model_class(config).from_pretrained(model_dir, config=config, **model_kwargs)
        faults = [f"{name} is missing" for name in set(report["missing_keys"]) - set(model.all_tied_weights_keys)]
        faults += [f"{name} has shape {list(a)}, not {list(b)}" for name, a, b in report["mismatched_keys"]]
        faults += [f"{name} was not applied" for name in report["unexpected_keys"] if name.endswith("_scale_inv")]
        checkpoint.refuse(Path(model_dir), sorted(faults))
        if is_deepspeed_zero3_enabled():
            gather_borrowed(model, verdict.borrowed)
        return adopt(model, verdict)


def start_auto(args: BaseArguments) -> None:
    """Refuse what this type cannot obey, run the proof, and switch off what has failed it."""
    _refuse_unsupported(args)
    args.model_meta = _meta_for(args.model_meta, args.model_dir)
    if not isinstance(args, SftArguments):
        return
    use_non_reentrant_checkpoints(args, "for auto_ext, since it loses the gradient of keys that layers share")
    if args.ddp_find_unused_parameters is None and not args.freeze_vit:
        # Many towers have a last layer or a pooling head whose output the model never reads.
        args.ddp_find_unused_parameters = True

    verdict = args.model_meta.verdict = verdict_for(args.model_dir, args.attn_impl)
    if _is_zero3(args) and verdict.sharding_fault:
        raise SetupError(f"ZeRO-3 is not supported for this model: {verdict.sharding_fault}. Use --deepspeed zero2.")
    loses_packing = (args.packing or args.padding_free) and not verdict.packs
    loses_sharing = Settings.read().share_prefix > 1 and not verdict.shares
    logger.log(logging.WARNING if loses_packing or loses_sharing else logging.INFO, "%s", verdict)
    if loses_packing:
        args.packing = args.padding_free = False
        args.packing_length = None


def _is_zero3(args: BaseArguments) -> bool:
    given = getattr(args, "deepspeed", None)
    zero = zero_config(given).get("zero_optimization", {}) if given else {}
    return isinstance(zero, dict) and zero.get("stage") == 3


def _refuse_unsupported(args: BaseArguments) -> None:
    def given(name: str) -> Any:
        return getattr(args, name, None)

    settings, trains = Settings.read(), isinstance(args, SftArguments)
    quantised = given("quant_method") or args.model_info.quant_method
    leave_out = "Run the job without it."
    in_rows = "Give it in each row's chat_template_kwargs."
    elsewhere = "Merge with `swift-ext export --merge_lora true`, and give the result to a server that knows the model."
    refused = [
        *((f"--{name}", given(name), leave_out) for name in REFUSED_FLAGS),
        ("ZeRO-3 in `rlhf`", _is_zero3(args) and isinstance(args, RLHFArguments), "Use --deepspeed zero2."),
        ("ZeRO-3 with quantised weights", _is_zero3(args) and quantised, "Use --deepspeed zero2."),
        ("--fsdp", given("fsdp"), "Use --deepspeed zero2."),
        (f"Quantising with {quantised}", quantised not in (None, "bnb"), "Use bnb on the unquantised checkpoint."),
        ("--infer_backend vllm", given("infer_backend") == "vllm", elsewhere),
        ("--to_ollama", isinstance(args, ExportArguments) and given("to_ollama"), elsewhere),
        (f"--attn_impl {args.attn_impl}", args.attn_impl not in (None, "sdpa", "eager"), "Use sdpa, which also packs."),
        (f"--tuner_type {args.tuner_type}", args.tuner_type not in ("lora", "full"), "Use lora or full."),
        (f"--rlhf_type {given('rlhf_type')}", given("rlhf_type") not in (None, "dpo", "grpo"), "Use dpo or grpo."),
        ("`pt`, or --use_chat_template false,", args.use_chat_template is False, "Use `sft`."),
        (
            f"--loss_scale {args.loss_scale}",
            trains and args.loss_scale not in (None, "default", "last_round"),
            leave_out,
        ),
        ("--template_backend jinja", args.template_backend == "jinja", "It always uses the checkpoint's template."),
        ("--truncation_strategy split", args.truncation_strategy == "split", "Use delete."),
        ("--enable_thinking", given("enable_thinking") is not None, in_rows),
        ("--preserve_thinking", given("preserve_thinking") is not None, in_rows),
        ("--norm_bbox none", given("norm_bbox") == "none", "Write the boxes into the replies as text."),
        ("QWENVL_BBOX_FORMAT", settings.text("QWENVL_BBOX_FORMAT"), "Write the boxes into the replies as text."),
        ("SWIFT_EXT_VISION_BUCKETS", trains and settings.vision_buckets([1]), leave_out),
        ("SWIFT_EXT_FUSED_LAYERS", trains and settings.fused_layers, leave_out),
        (
            "SWIFT_EXT_LEAN_LAYERS",
            trains and settings.text("SWIFT_EXT_LEAN_LAYERS") and settings.lean_layers,
            leave_out,
        ),
        ("SWIFT_EXT_LONG_ROWS", trains and settings.long_rows, leave_out),
        ("SWIFT_EXT_ACTIVATION_GB", trains and settings.activation_bytes, leave_out),
    ]
    for name, asked, remedy in refused:
        if asked:
            raise SetupError(f"{name} is not supported for auto_ext. {remedy}")
