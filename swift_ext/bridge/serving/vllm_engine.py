"""ms-swift's vLLM engine, for our models. Importing this module imports vLLM."""

from __future__ import annotations

import logging

from swift.infer_engine import AdapterRequest, VllmEngine
from vllm import LLMEngine, ModelRegistry
from vllm.lora.request import LoRARequest

from swift_ext.bridge.patches import extend
from swift_ext.bridge.serving.vllm_backend import check_adapter
from swift_ext.bridge.templates.base import FamilyTemplate
from swift_ext.bridge.templates.servers import uses_plugin
from swift_ext.errors import SetupError
from swift_ext.families.spec import Keys
from swift_ext.vllm import CONFIG_FORMAT, TESTED_VERSION, untested_version
from swift_ext.vllm.support import rope_notes

logger = logging.getLogger("swift_ext")
# While an engine starts, ms-swift makes transformers forget that a configuration expects this key.
logging.getLogger("transformers.modeling_rope_utils").addFilter(lambda line: "mrope_section" not in line.getMessage())


class CopiesAdapters(LLMEngine):
    """vLLM scales an adapter's tensors in place. On a CPU, those that GRPO sends are the trainer's own."""

    def add_lora(self, lora_request: LoRARequest) -> bool:
        if tensors := getattr(lora_request, "lora_tensors", None):
            lora_request.lora_tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        return super().add_lora(lora_request)


class FamilyVllmEngine(VllmEngine):
    """Runs the plugin's model where there is one, and vLLM's own otherwise."""

    template: FamilyTemplate

    def _get_hf_config_overrides(self) -> Keys:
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
        if uses_plugin(self.config):
            self._ask_for_plugin()
        else:
            self._set_up_own_model()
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
        args.config_format, args.trust_remote_code = CONFIG_FORMAT, False
        # The template prepares the media. The engine needs the limits only to reserve memory.
        args.mm_processor_kwargs = self.template.preparer.limits.in_force()

    def _set_up_own_model(self) -> None:
        preparer, version = self.template.preparer, untested_version()
        for note in (*preparer.backend_notes, *rope_notes(self.config)):
            logger.warning(note)
        if version is None:
            return
        if self.config.architectures[0] not in ModelRegistry.get_supported_archs():
            raise SetupError(
                f"vLLM {version} has no {self.template.family.name}, and swift_ext's plugin was not tested on it. "
                f"Install vllm=={TESTED_VERSION}, or use --infer_backend transformers."
            )
        # That cache keeps a clip apart from its options, and then fails on the clip's second use.
        if preparer.limits.fps and self.mm_processor_cache_gb is None:
            self.engine_args.mm_processor_cache_gb = 0
        notes = preparer.serving_notes(has_video=True)
        if preparer.limits.fps:
            notes.append("If a long clip is refused, lower --vllm_limit_mm_per_prompt or the video limits.")
        message = "Serving as trained was checked on vLLM %s, and this is %s, whose own model runs. %s"
        logger.warning(message, TESTED_VERSION, version, " ".join(notes))

    def _add_adapter(self, adapter_request: AdapterRequest) -> LoRARequest:
        if adapter_request.name not in self._adapters_pool:
            check_adapter(adapter_request.path, self.template.family, self.max_lora_rank)
        return super()._add_adapter(adapter_request)
