"""Every function of ms-swift that `register()` wraps. All but `safety`'s leave other models as they are.

A wrapper is the last resort, for a function that no subclass can reach. tests/contracts pins each original.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

import torch
from peft import PeftModel
from swift.arguments import BaseArguments, DeployArguments, ExportArguments, InferArguments, SftArguments
from swift.arguments.base_args.model_args import ModelArguments
from swift.arguments.base_args.template_args import TemplateArguments
from swift.dataset import (
    AddLengthPreprocessor,
    DatasetLoader,
    RowPreprocessor,
)
from swift.infer_engine import InferEngine, TransformersEngine
from swift.infer_engine.utils import StreamerMixin
from swift.pipelines.base import SwiftPipeline
from swift.pipelines.infer.deploy import SwiftDeploy
from swift.trainers import TrainerFactory
from swift.tuners import Swift
from swift.utils import JsonlWriter
from transformers import AutoConfig

from swift_ext.bridge import arguments, loader, outputs, safety
from swift_ext.bridge.datasets import joining, loading, planned, preprocessing
from swift_ext.bridge.datasets.rewards import check_before_loading
from swift_ext.bridge.job import job_of
from swift_ext.bridge.patches import Patch, extend, family_of
from swift_ext.bridge.serving import engine, restored, vllm_backend
from swift_ext.bridge.serving.deploy import DeployPipeline
from swift_ext.bridge.serving.infer import InferPipeline
from swift_ext.bridge.serving.sampling import check_form
from swift_ext.bridge.training import trainer, tuners
from swift_ext.bridge.training.narration import narrate
from swift_ext.bridge.training.pipeline import TrainingPipeline

PIPELINES = (DeployPipeline, InferPipeline, TrainingPipeline)
"""Each replaces the pipeline that it derives from. The most specific comes first."""


def extend_pipeline(original: Callable[[SwiftPipeline], None], pipeline: SwiftPipeline) -> None:
    """Give a pipeline our subclass and its job. Seeding is its first step once the flags have imported the plugin."""
    original(pipeline)
    ours = next((each for each in PIPELINES if isinstance(pipeline, each.__bases__)), None)
    if ours and family_of(pipeline.args):
        extend(pipeline, ours)
        pipeline.job = job_of(pipeline.args)
    outputs.protect_outputs(pipeline)
    narrate(pipeline)
    if isinstance(pipeline, InferPipeline):
        pipeline.take_form()
    if isinstance(pipeline, DeployPipeline):
        check_form(pipeline.args, None)
    if isinstance(pipeline, TrainingPipeline):
        # The job must draw the same random numbers with and without the test.
        with torch.random.fork_rng(devices=[]):
            check_before_loading(pipeline.job)


PATCHES = (
    Patch(SwiftPipeline, "_set_seed", extend_pipeline),
    Patch(TransformersEngine, "__init__", engine.extend_engine),
    Patch(InferEngine, "__init__", vllm_backend.extend_engine),
    Patch(InferArguments, "get_vllm_engine_kwargs", vllm_backend.check_adapters),
    Patch(StreamerMixin, "__next__", engine.raise_to_reader),
    Patch(BaseArguments, "_import_external_plugins", arguments.follow_moved_plugin),
    Patch(BaseArguments, "load_args_from_ckpt", safety.restore_without_plugins),
    Patch(BaseArguments, "_init_model_kwargs", safety.make_safe),
    Patch(BaseArguments, "save_args", safety.save_without_secrets),
    Patch(InferArguments, "_get_result_path", safety.results_outside_model),
    Patch(DeployArguments, "_init_stream", restored.note_restored_flags),
    Patch(SwiftDeploy, "run", safety.serve_no_files_unasked),
    Patch(AutoConfig, "from_pretrained", loader.read_config_without_code),
    Patch(TemplateArguments, "__post_init__", arguments.start_up),
    Patch(ModelArguments, "_init_mixed_precision", arguments.fit_to_device),
    Patch(SftArguments, "_check_padding_free", arguments.pack_on_any_kernel),
    Patch(BaseArguments, "get_template", arguments.get_template),
    Patch(DatasetLoader, "concat_datasets", joining.join_verbatim),
    Patch(DatasetLoader, "load", loading.extend_loader),
    Patch(import_module("swift.dataset.loader"), "_inject_dataset_routing_tag", loading.tag_without_inference),
    Patch(import_module("swift.pipelines.utils"), "_select_dataset", loading.keep_long_rows),
    Patch(JsonlWriter, "_append", loading.write_without_origins),
    Patch(AddLengthPreprocessor, "preprocess", planned.lengths_from_headers),
    Patch(RowPreprocessor, "__call__", preprocessing.run_preprocessor),
    Patch(RowPreprocessor, "remove_useless_columns", preprocessing.keep_origin),
    Patch(import_module("swift.model.model_meta"), "_get_model_info", loader.recognise_first),
    Patch(import_module("swift.pipelines.export.merge_lora"), "save_checkpoint", outputs.complete_export),
    Patch(import_module("swift.pipelines.export.quant"), "save_checkpoint", outputs.complete_export),
    Patch(ExportArguments, "_init_output_dir", outputs.leave_folder_to_claim),
    Patch(import_module("swift.pipelines.export.export"), "merge_lora", outputs.merge_whole),
    Patch(import_module("swift.pipelines.infer.infer"), "merge_lora", outputs.merge_whole),
    Patch(JsonlWriter, "_write_buffer", outputs.write_log_if_possible),
    Patch(import_module("swift.pipelines.train.tuner"), "get_target_modules", tuners.follow_freeze_flags),
    Patch(Swift, "from_pretrained", tuners.open_adapter),
    Patch(PeftModel, "load_adapter", tuners.load_whole_adapter),
    Patch(TrainerFactory, "get_trainer_cls", trainer.extend_trainer),
)
