"""ms-swift's vLLM engine, for our models. Importing this module imports vLLM."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import cache

from swift.infer_engine import AdapterRequest, RequestConfig, VllmEngine
from vllm import LLMEngine, ModelRegistry, SamplingParams
from vllm.lora.request import LoRARequest

from swift_ext.bridge.patches import Patch, extend
from swift_ext.bridge.serving.vllm_backend import check_adapter
from swift_ext.bridge.templates.base import FamilyTemplate
from swift_ext.errors import SetupError
from swift_ext.json_files import JsonObject
from swift_ext.vllm import CONFIG_FORMAT, TESTED_VERSION, untested_version
from swift_ext.vllm.support import YARN, decoder_architecture, has_other_rope

# While an engine starts, ms-swift makes transformers forget that a configuration expects this key.
logging.getLogger("transformers.modeling_rope_utils").addFilter(lambda line: "mrope_section" not in line.getMessage())


@cache
def _keep_frame_rates_exact() -> None:
    """vLLM rounds all of a processor's numbers to the model's dtype, and a Qwen2.5-VL clip's positions follow one."""
    from vllm.multimodal.processing.context import InputProcessingContext

    def keep_rate(
        original: Callable[..., JsonObject], context: InputProcessingContext, output: JsonObject
    ) -> JsonObject:
        rounded = original(context, output)
        if "second_per_grid_ts" in output:
            rounded["second_per_grid_ts"] = output["second_per_grid_ts"]
        return rounded

    Patch(InputProcessingContext, "_postprocess_output", keep_rate).apply()


class CopiesAdapters(LLMEngine):
    """vLLM scales an adapter's tensors in place. On a CPU, those that GRPO sends are the trainer's own."""

    def add_lora(self, lora_request: LoRARequest) -> bool:
        if tensors := getattr(lora_request, "lora_tensors", None):
            lora_request.lora_tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        return super().add_lora(lora_request)


class FamilyVllmEngine(VllmEngine):
    """Runs the plugin's model where there is one, and vLLM's own otherwise."""

    template: FamilyTemplate

    def _get_hf_config_overrides(self) -> JsonObject:
        """What flags have changed in the decoder's configuration.

        ms-swift would put it at the top level, where a nested decoder never sees it, and drop the rotary sections.
        """
        text, stored = (
            self.config.get_text_config(),
            type(self.config).from_pretrained(self.model_dir).get_text_config(),
        )
        rope = {name: value for name, value in stored.rope_parameters.items() if name.startswith("mrope")}
        rope |= {"rope_type": text.rope_parameters.get("type"), **text.rope_parameters}
        wanted = {"rope_parameters": rope, "vocab_size": text.vocab_size}
        changed = {name: value for name, value in wanted.items() if value != getattr(stored, name)}
        sections = [name for name in self.config.sub_configs if getattr(self.config, name) is text]
        return {sections[0]: changed} if sections and changed else changed

    def _prepare_engine(self) -> None:
        if version := untested_version():
            raise SetupError(
                f"swift_ext serves as trained on vLLM {TESTED_VERSION}, and this is vLLM {version}. "
                f"Install vllm=={TESTED_VERSION}, or use --infer_backend transformers."
            )
        if has_other_rope(self.config):
            raise SetupError(YARN)
        self.engine_args.trust_remote_code = False
        # vLLM would describe the machine and the model to its makers.
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        if decoder_architecture(self.config):
            self._ask_for_plugin()
        else:
            _keep_frame_rates_exact()
        super()._prepare_engine()
        if isinstance(self.engine, LLMEngine):
            extend(self.engine, CopiesAdapters)

    def _ask_for_plugin(self) -> None:
        from swift_ext.vllm.registration import GENERATOR

        if GENERATOR not in ModelRegistry.get_supported_archs():
            raise SetupError(
                "vLLM has not loaded swift_ext's plugin. Install swift_ext with pip in this environment, "
                "and if VLLM_PLUGINS is set, add swift_ext to it."
            )
        args = self.engine_args
        if args.mm_processor_kwargs:
            raise SetupError("mm_processor_kwargs has no effect here. Set the limits' variables, such as MAX_PIXELS.")
        args.config_format = CONFIG_FORMAT
        # The template prepares the media. The engine needs the limits only to reserve memory.
        args.mm_processor_kwargs = self.template.preparer.limits.in_force()

    def _prepare_generation_config(self, request_config: RequestConfig) -> SamplingParams:
        params = super()._prepare_generation_config(request_config)
        params.logit_bias = getattr(request_config, "logit_bias", None) or None
        return params

    def _add_adapter(self, adapter_request: AdapterRequest) -> LoRARequest:
        if adapter_request.name not in self._adapters_pool:
            check_adapter(adapter_request.path, self.template.family, self.max_lora_rank)
        return super()._add_adapter(adapter_request)
