"""ms-swift's vLLM engine, for our models. Importing this module imports vLLM."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

from swift.infer_engine import AdapterRequest, RequestConfig, VllmEngine
from swift.infer_engine.protocol import ChatCompletionResponse, ChatCompletionResponseChoice, ChatMessage
from vllm import LLMEngine, ModelRegistry, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from swift_ext.bridge.patches import Patch, extend
from swift_ext.bridge.serving.batches import Output
from swift_ext.bridge.serving.sampling import form_of
from swift_ext.bridge.serving.vllm_backend import check_adapter
from swift_ext.bridge.serving.vllm_batches import VllmBatch
from swift_ext.bridge.templates.encoded import Encoded
from swift_ext.bridge.templates.question import Question
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.records import Record
from swift_ext.errors import RowError, SetupError
from swift_ext.json_files import JsonObject
from swift_ext.runner.guidance import grammar_after
from swift_ext.runner.prompts import Prompt, overlong
from swift_ext.runner.reply import Reply
from swift_ext.vllm import CONFIG_FORMAT, TESTED_VERSION
from swift_ext.vllm.support import YARN, decoder_architecture, has_other_rope
from swift_ext.vllm.trust import require_trust

FORM = "swift_ext_form"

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

    template: MediaTemplate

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
        require_trust(self.template.family.name)
        if has_other_rope(self.config):
            raise SetupError(YARN)
        self.engine_args.trust_remote_code = False
        self.engine_args.structured_outputs_config.backend = "guidance"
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
                f"beside vllm=={TESTED_VERSION}, and if VLLM_PLUGINS is set, add swift_ext to it."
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
        if form := form_of(request_config):
            # The grammar depends on the prompt, which only `_add_request` sees.
            params.extra_args = {FORM: form}
        return params

    def _add_request(
        self, inputs: Encoded, params: SamplingParams, request_id: str, adapter_request: AdapterRequest | None = None
    ) -> object:
        if form := (getattr(params, "extra_args", None) or {}).get(FORM):
            params = copy.copy(params)
            grammar = grammar_after(self.template, inputs["input_ids"], form)
            params.structured_outputs, params.extra_args = StructuredOutputsParams(grammar=grammar), None
        return super()._add_request(inputs, params, request_id, adapter_request)

    def infer(
        self, requests: list[Record], config: RequestConfig | None = None, *arguments: object, **keywords: Any
    ) -> list[object]:
        """Choices are scored, for which vLLM has no request of its own."""
        form = config and form_of(config)
        if not (form and form.choices):
            return super().infer(requests, config, *arguments, **keywords)
        return [self._chosen(request, config, keywords.get("adapter_request")) for request in requests]

    def _chosen(self, request: Record, config: RequestConfig, adapter: AdapterRequest | None) -> object:
        try:
            question = Question.of(self.template, request if isinstance(request, dict) else asdict(request))
            (reply,) = self.replies([question], config, adapter)
            if isinstance(reply, RowError):
                raise reply
        except RowError as error:
            if getattr(self, "strict", True):
                raise
            return error
        message = ChatMessage("assistant", Output.of(self.template, question, reply).text)
        choice = ChatCompletionResponseChoice(0, message, "stop" if reply.ended else "length")
        return ChatCompletionResponse(
            self.model_name, [choice], self._get_usage_info(len(question.plan), len(reply.ids))
        )

    def replies(
        self, prompts: Sequence[Prompt], config: RequestConfig, adapter: AdapterRequest | None
    ) -> list[Reply | RowError]:
        """What the runner's `generate` gives, with log-probabilities. Each prompt fails alone."""
        if self.use_async_engine:
            raise SetupError("This command batches by itself. Leave out --vllm_use_async_engine.")
        batch = VllmBatch(self, config, adapter)
        results: dict[Prompt, Reply | RowError] = {}
        for prompt in prompts:
            if fault := overlong(prompt, self.max_model_len) or batch.prepare(prompt):
                results[prompt] = fault
        if sound := [prompt for prompt in prompts if prompt not in results]:
            results.update(zip(sound, batch.answer(sound), strict=True))
        return [results[prompt] for prompt in prompts]

    def _add_adapter(self, adapter_request: AdapterRequest) -> LoRARequest:
        if adapter_request.name not in self._adapters_pool:
            check_adapter(adapter_request.path, self.template.family, self.max_lora_rank)
        return super()._add_adapter(adapter_request)
