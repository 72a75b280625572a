"""Fails when ms-swift, transformers, peft or trl changes a function that we wrap, override or know the inside of.

After reading such a change and adapting to it, record it with `python -m tests.contracts.test_hosts`.
"""

import ast
import hashlib
import inspect
import json
import pkgutil
import textwrap
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path

import pytest
import swift
from swift.rlhf_trainers import CPOTrainer, DPOTrainer, GRPOTrainer, KTOTrainer, ORPOTrainer
from swift.trainers import EmbeddingTrainer, Seq2SeqTrainer

from swift_ext.bridge.wrappers import PATCHES
from tests import support  # noqa: F401  (registers)

RECORD = Path(__file__).with_name("fingerprints.json")
HOSTS = ("swift", "transformers", "peft", "trl")
TRAINERS = (Seq2SeqTrainer, EmbeddingTrainer, DPOTrainer, GRPOTrainer, KTOTrainer, CPOTrainer, ORPOTrainer)
RELIED_ON = (
    "swift.arguments:BaseArguments.__post_init__",
    "swift.arguments:BaseArguments.load_args_from_ckpt",
    "swift.arguments:BaseArguments.save_args",
    "swift.arguments:SftArguments._init_eval_strategy",
    "swift.cli.main:cli_main",
    "swift.rlhf_trainers:GRPOTrainer._engine_infer",
    "swift.rlhf_trainers:GRPOTrainer._has_teacher_explicit",
    "swift.template:Template._preprocess_tools",
    "swift.pipelines.export.cached_dataset:ExportCachedDataset.main",
    "swift.utils:parse_args",
    "swift.utils.utils:_patch_get_type_hints",
    "swift.template:get_template",
    "swift.cli.main:parse_yaml_args",
    "swift.dataloader:BatchSamplerShard",
    "swift.dataloader:DataLoaderDispatcher",
    "swift.loss.embedding:InfonceLoss",
    "swift.loss.embedding:_parse_multi_negative_sentences",
    "swift.pipelines.train.kto:KTOPreprocessor",
    "swift.pipelines.train.kto:prepare_kto_dataset",
    "swift.rlhf_trainers:DPOTrainer.compute_ref_log_probs",
    "swift.trainers:EmbeddingTrainer.__init__",
    "swift.utils:JsonlWriter._append",
    "swift.dataset:IterablePackingDataset._processor",
    "swift.dataset:RowPreprocessor.batched_preprocess",
    "swift.pipelines.train.sft:SwiftSft._stat_dataset",
    "swift.template:Template._embedding_data_collator",
    "swift.template:Template._pre_tokenize",
    "swift.template:Template.data_collator",
    "swift.template:Template.pre_forward_hook",
    "swift.template:Template.register_post_encode_hook",
    "swift.infer_engine:TransformersEngine._fetch_infer_requests",
    "swift.infer_engine:TransformersEngine._infer_full",
    "swift.infer_engine:TransformersEngine._infer_stream",
    "swift.pipelines.infer.deploy:SwiftDeploy._get_model_list",
    "swift.pipelines.infer.deploy:SwiftDeploy._post_process",
    "swift.pipelines.infer.deploy:SwiftDeploy._set_request_config",
    "swift.pipelines.utils:prepare_model_template",
    "swift.trainers:Seq2SeqTrainer._fix_gradient_checkpointing",
    "swift.trainers:Seq2SeqTrainer._prepare_gradient_checkpointing",
    "swift.pipelines.base:SwiftPipeline.__init__",
    "swift.pipelines.base:SwiftPipeline._parse_args",
    "swift.trainers.patcher:add_train_message",
    "swift.infer_engine:TransformersEngine._prepare_generation_config",
    "swift.infer_engine:TransformersEngine._add_stop_words",
    "swift.arguments.base_args.data_args:DataArguments._init_custom_dataset_info",
    "swift.trainers:Seq2SeqTrainer.prediction_step",
    "swift.utils.url_utils:SafeUrlFetcher._check_ip",
    "swift.utils.url_utils:SafeUrlFetcher._get_allowed_hosts",
    "swift.utils.url_utils:SafeUrlFetcher._max_download_size",
    "swift.utils:SafeMediaPath.check",
    "swift.template.template_inputs:normalize_openai_tool_calls",
    "swift.template.template_inputs:TemplateInputs.from_dict",
    "swift.template:Template._replace_start_image_tags",
    "swift.template:Template._swift_encode",
    "swift.dataset:RowPreprocessor.safe_rename_columns",
    "transformers:HfArgumentParser.parse_args_into_dataclasses",
    "swift.dataset:load_dataset",
    "transformers:GenerationMixin._prepare_multimodal_encoder_kwargs_for_generation",
    "transformers.integrations.deepspeed:is_deepspeed_zero3_enabled",
    "transformers.core_model_loading:revert_weight_conversion",
    "transformers:Trainer._inner_training_loop",
    "transformers.modeling_flash_attention_utils:_flash_attention_forward",
    "transformers.modeling_layers:GradientCheckpointingLayer.__call__",
    "transformers.models.idefics3.modeling_idefics3:Idefics3VisionEmbeddings.forward",
    "transformers.models.idefics3.modeling_idefics3:Idefics3VisionTransformer.forward",
    "transformers.trainer_utils:rotate_checkpoints",
    "swift.trainers:Seq2SeqTrainer._patch_skip_first_batches",
    "swift.arguments:RLHFArguments._init_grpo",
    "swift.template.utils:get_last_user_round",
    "swift.template:Template._get_bbox_str",
    "swift.template:Template._remove_history_thinking",
    "swift.template:Template._fetch_inputs_startswith",
    "swift.infer_engine:InferEngine._get_stop_words",
    "swift.infer_engine:InferEngine._get_toolcall",
    "swift.rlhf_trainers:GRPOTrainer._prepare_batch_inputs",
    "swift.rlhf_trainers.utils:encode_sample",
    "swift.rlhf_trainers.utils:collate_to_grpo_micro_batch",
    "transformers.cache_utils:LinearAttentionLayer",
    "transformers.models.qwen3_5.modeling_qwen3_5:Qwen3_5GatedDeltaNet.forward",
    "transformers.models.qwen3_5.modeling_qwen3_5:torch_chunk_gated_delta_rule",
    "transformers.integrations.hub_kernels:use_kernel_func_from_hub_with_fallback",
    "transformers.models.qwen3_5.modeling_qwen3_5:Qwen3_5VisionModel.forward",
    "transformers.models.qwen3_vl.modeling_qwen3_vl:Qwen3VLVisionModel.forward",
    "transformers.models.qwen3_vl.modeling_qwen3_vl:Qwen3VLVisionAttention.forward",
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl:Qwen2_5_VisionTransformerPretrainedModel.forward",
    "swift.model.model_meta:_read_args_json_model_type",
    "transformers.generation.utils:GenerationMixin._prepare_position_ids_for_generation",
    "transformers.masking_utils:create_causal_mask",
    "transformers.masking_utils:_preprocess_mask_arguments",
    "transformers.processing_utils:ProcessorMixin._merge_kwargs",
    "transformers.core_model_loading:Transpose.convert",
    "transformers.models.qwen3_5_moe.modeling_qwen3_5_moe:Qwen3_5MoeGatedDeltaNet.forward",
    "transformers.models.qwen3_5_moe.modeling_qwen3_5_moe:Qwen3_5MoeTopKRouter.forward",
    "transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe:Qwen3VLMoeTextTopKRouter.forward",
    "peft.tuners.lora:Linear.forward",
    "swift.tuners.peft:hot_patch_peft_module",
    "swift.tuners.peft:keep_device_forward",
    "swift.pipelines.train.tuner:TunerMixin.prepare_model",
    "swift.arguments:TunerArguments.__post_init__",
    "swift.arguments:SftArguments._init_deepspeed",
    *(
        f"transformers.models.{module}.modeling_{module}:{name}.forward"
        for module, names in {
            "llama": "LlamaRMSNorm LlamaMLP LlamaAttention",
            "qwen3": "Qwen3RMSNorm Qwen3MLP Qwen3Attention",
            "qwen2_5_vl": "Qwen2_5_VLRMSNorm Qwen2MLP Qwen2_5_VLAttention",
            "qwen3_vl": "Qwen3VLTextRMSNorm Qwen3VLTextMLP Qwen3VLTextAttention",
            "qwen3_5": "Qwen3_5RMSNorm Qwen3_5MLP Qwen3_5Attention",
        }.items()
        for name in names.split()
    ),
)
NEEDS_VLLM = ("swift_ext.bridge.serving.vllm_engine", "swift_ext.bridge.serving.vllm_batches")
VLLM_ENGINE = (
    "_prepare_engine",
    "_get_hf_config_overrides",
    "_add_adapter",
    "_prepare_generation_config",
    "_add_request",
    "infer",
)
"""ms-swift's vLLM engine cannot be imported without vLLM either, so these methods are read from its file."""
GUARDS = ("_get_grad_norm", "_run_epoch", "_load_from_checkpoint", "_maybe_log_save_evaluate", "_save_checkpoint")


def classes_in(package):
    for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
        if module.name in NEEDS_VLLM:
            continue
        classes = inspect.getmembers(import_module(module.name), inspect.isclass)
        yield from (each for _, each in classes if each.__module__ == module.name)


def overridden(ours, private_only=False):
    """The hosts' methods that one of our classes overrides. A trainer's mixin has no base of its own to tell by."""
    is_mixin = ours.__module__.startswith("swift_ext.bridge.training") and not any(map(is_hosts, ours.__mro__))
    parents = {parent for each in (TRAINERS if is_mixin else [ours]) for parent in each.__mro__}
    # A dataclass's generated methods have no source.
    names = [name for name in vars(ours) if not (name.startswith("__") and (is_dataclass(ours) or private_only))]
    names = [name for name in names if name.startswith("_") or not private_only]
    return [getattr(parent, name) for parent in parents for name in names if name in vars(parent)]


def is_hosts(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] in HOSTS


def fingerprint(source):
    """Of the syntax tree without its docstrings, so that only a change to the code counts."""
    tree = ast.parse("if True:\n" + textwrap.indent(source, " "))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and ast.get_docstring(node):
            node.body = node.body[1:]
    # The tree's own dump, and its quotes and brackets when written out, differ among versions of Python.
    words = [
        f"{type(node).__name__} {[value for _, value in ast.iter_fields(node) if isinstance(value, str | int | float)]}"
        for node in walk(tree)
    ]
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]


def walk(node):
    yield node
    for child in ast.iter_child_nodes(node):
        yield from walk(child)
    yield ast.Pass()  # Marks where the node ends.


def seams():
    found = [getattr(patch.owner, patch.name) for patch in PATCHES] + [*map(pkgutil.resolve_name, RELIED_ON)]
    found += [each for ours in classes_in("swift_ext.bridge") for each in overridden(ours)]
    found += [each for ours in classes_in("swift_ext.modeling") for each in overridden(ours, private_only=True)]
    originals = (inspect.unwrap(each) for each in found if inspect.isroutine(each) or inspect.isclass(each))
    return {
        f"{each.__module__}:{each.__qualname__}": fingerprint(inspect.getsource(each))
        for each in originals
        if is_hosts(each)
    }


def vllm_seams():
    tree = ast.parse(Path(swift.__file__).with_name("infer_engine").joinpath("vllm_engine.py").read_text())
    methods = [node for node in ast.walk(tree) if getattr(node, "name", None) in VLLM_ENGINE]
    return {
        f"swift.infer_engine.vllm_engine:VllmEngine.{each.name}": fingerprint(ast.unparse(each)) for each in methods
    }


def recorded():
    return json.loads(RECORD.read_text()) if RECORD.is_file() else {}


FOUND = seams() | vllm_seams()


@pytest.mark.parametrize("seam", sorted({*FOUND, *recorded()}))
def test_the_seam_is_as_it_was_reviewed(seam):
    assert FOUND.get(seam) == recorded().get(seam)


@pytest.mark.parametrize("name", GUARDS)
def test_the_trainer_has_each_private_method_that_a_guard_overrides(name):
    """Were one renamed, our override would never be called, and the guard would be off without a word."""
    assert f"transformers.trainer:Trainer.{name}" in FOUND


def test_a_fingerprint_follows_the_code_and_not_its_comments():
    plain = fingerprint("def f(x):\n    return x + 1\n")
    assert fingerprint('def f(x):\n    """Adds."""\n    return x + 1  # one\n') == plain
    assert plain not in [fingerprint(f"def f(x):\n    return {other}\n") for other in ("x - 1", "x + 2", "1 + x")]


if __name__ == "__main__":
    RECORD.write_text(json.dumps(FOUND, indent=1, sort_keys=True) + "\n")
