"""The plugin's models: a family's vision encoder, unchanged, in front of one of vLLM's decoders."""

from __future__ import annotations

import copy
import json
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.model_executor.models.interfaces import SupportsLoRA, SupportsMRoPE, SupportsMultiModal, SupportsPP
from vllm.model_executor.models.interfaces_base import default_pooling_type
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.module_mapping import MultiModelKeys
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper, init_vllm_registered_model, maybe_prefix
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.sequence import IntermediateTensors
from vllm.transformers_utils.repo_utils import hf_api

from swift_ext import limits
from swift_ext.errors import SetupError
from swift_ext.families.spec import Family
from swift_ext.modeling.checkpoint import stored_shapes
from swift_ext.modeling.model import VisionLanguageModel
from swift_ext.modeling.own_models import OwnModel
from swift_ext.settings import Settings
from swift_ext.vllm.prepared import outline
from swift_ext.vllm.processor import KINDS, DummyInputs, Info, Processor
from swift_ext.vllm.support import MERGE_FIRST, YARN, decoder_architecture, family_for, has_other_rope, vllm_applies

FILES = ["*.safetensors", "*.json"]
"""What decides the shape of a tower."""


class Names(WeightsMapper):
    """Maps a checkpoint's tensor names to ours. vLLM maps an adapter's too, and would drop those it has no use for."""

    def map_name(self, key: str) -> str | None:
        name: str | None = super().map_name(key)
        if ".lora_" in key and not vllm_applies(name or "", "decoder.model"):
            raise SetupError(
                f"The adapter has {key}, and vLLM applies LoRA only to the decoder's layers. {MERGE_FIRST}"
            )
        return name

    @classmethod
    def of(cls, model: type[VisionLanguageModel]) -> Names:
        parts = {name: f"vision.{index}" for index, name in enumerate([model.tower_name, *model.projector_names])}
        parts[model.decoder_name] = "decoder.model"
        if head := getattr(model, "head_name", None):
            parts[head] = "decoder.lm_head"
        renames = getattr(model, "renames", {}).items()
        return cls(
            orig_to_new_regex={re.compile(f"^(?!{re.escape(new)}){re.escape(old)}"): new for old, new in renames},
            orig_to_new_prefix={f"{old}.": f"{new}." for old, new in parts.items()},
            orig_to_new_suffix={"embeddings.position_ids": None},
        )


class SwiftExtModel(nn.Module, SupportsMultiModal, SupportsLoRA, SupportsPP):
    """What the generator and the embedder share. The tower is whole on each rank."""

    _mark_tower_model: Callable[..., AbstractContextManager[None]]
    _mark_language_model: Callable[..., AbstractContextManager[None]]
    packed_modules_mapping = LlamaForCausalLM.packed_modules_mapping

    @classmethod
    def get_placeholder_str(cls, modality: str, i: int) -> None:
        """The chat template writes the placeholders."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = vllm_config.model_config.hf_config
        if has_other_rope(self.config):
            raise SetupError(YARN)
        family = family_for(self.config.model_type)
        self.hf_to_vllm_mapper = Names.of(family.model)
        if vllm_config.quant_config is not None:
            vllm_config.quant_config.apply_vllm_mapper(self.hf_to_vllm_mapper)
        with self._mark_tower_model(vllm_config, set(KINDS), auto_offload=False):
            trained = _without_decoder(family, vllm_config)
            self.vision = nn.ModuleList([trained.tower, *trained.projectors])
        self.encoder = trained.vision_encoder()
        # vLLM reads this at the top level, and the families differ in where they keep it.
        head = trained.get_output_embeddings()
        self.config.tie_word_embeddings = head is None or head.weight is trained.get_input_embeddings().weight
        with self._mark_language_model(vllm_config):
            self.decoder = init_vllm_registered_model(
                vllm_config,
                prefix=maybe_prefix(prefix, "decoder"),
                hf_config=self.config.get_text_config(),
                architectures=[decoder_architecture(self.config)],
            )
        self.make_empty_intermediate_tensors = self.decoder.make_empty_intermediate_tensors
        self.model_config = vllm_config.model_config

    def refuse_other_limits(self, adapter: str) -> None:
        """Raise a `SetupError` if the adapter was trained under other media limits than those that are served."""
        saved = limits.read_saved(adapter)
        if saved is None:
            return
        preparer = MULTIMODAL_REGISTRY.create_processor(self.model_config).info.preparer
        trained = limits.resolve_limits(preparer.defaults, saved, preparer.chosen_limits(Settings.read(), None))
        if trained != preparer.limits:
            raise SetupError(
                f"{adapter} was trained with {trained}, and this server has {preparer.limits}. Serve it with "
                f"`swift-ext deploy`, or add --mm-processor-kwargs {shlex.quote(json.dumps(trained.in_force()))}."
            )

    def embed_multimodal(self, **tensors: Sequence[Tensor]) -> list[Tensor]:
        """The features of each image or clip. vLLM passes a list, or a stack, for each field of `Prepared`."""
        kinds = [name.removesuffix("_pixels") for name in tensors if name.endswith("_pixels")]
        plans = [outline(grids) for kind in kinds for grids in tensors[f"{kind}_grids"]]
        pixels = torch.cat([each for kind in kinds for each in tensors[f"{kind}_pixels"]])
        calls = self.encoder.calls(pixels, [grid for plan in plans for grid in plan.grids], buckets=())
        features = torch.cat([self.encoder.run_tower(*call.arguments) for call in calls])
        (embeddings,) = self.encoder.project(features, plans)
        return list(embeddings.split([plan.tokens for plan in plans]))

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
        **_: object,
    ) -> Tensor | IntermediateTensors:
        return self.decoder(input_ids, positions, intermediate_tensors, inputs_embeds)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return AutoWeightsLoader(self).load_weights(weights, mapper=self.hf_to_vllm_mapper)

    def get_mm_mapping(self) -> MultiModelKeys:
        return MultiModelKeys.from_string_field(language_model="decoder", tower_model="vision")


@MULTIMODAL_REGISTRY.register_processor(Processor, info=Info, dummy_inputs=DummyInputs)
class SwiftExtForConditionalGeneration(SwiftExtModel, SupportsMRoPE):
    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.decoder.compute_logits(hidden_states)

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: list[MultiModalFeatureSpec]
    ) -> tuple[Tensor, int]:
        """The prompt's positions, `[3, length]`, and how far the next position is from the prompt's length."""
        positions = torch.arange(len(input_tokens) + 1).repeat(3, 1)
        for feature in sorted(mm_features, key=lambda each: each.mm_position.offset):
            start, within = feature.mm_position.offset, feature.data[f"{feature.modality}_positions"].data
            end = start + feature.mm_position.length
            first = positions[:, start : start + 1].clone()
            positions[:, end:] += first + within[:, -1:] - positions[:, end : end + 1]
            positions[:, start:end] = first + within[:, :-1]
        return positions[:, :-1], int(positions[0, -1]) - len(input_tokens)


@default_pooling_type(seq_pooling_type="MEAN")
@MULTIMODAL_REGISTRY.register_processor(Processor, info=Info, dummy_inputs=DummyInputs)
class SwiftExtForEmbedding(SwiftExtModel):
    is_pooling_model = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.pooler = DispatchPooler.for_embedding(vllm_config.model_config.pooler_config)


def _load_checked_adapter(manager: WorkerLoRAManager, request: LoRARequest) -> object:
    """vLLM tells a model nothing of the folder that an adapter comes from, so its loader is wrapped."""
    model = manager._adapter_manager.model
    # Limits that the operator gives hold for all adapters. `swift-ext deploy` gives some, and prepares media itself.
    if isinstance(model, SwiftExtModel) and not model.model_config.get_multimodal_config().mm_processor_kwargs:
        model.refuse_other_limits(get_adapter_absolute_path(request.lora_path))
    return _load_adapter(manager, request)


_load_adapter, WorkerLoRAManager._load_adapter = WorkerLoRAManager._load_adapter, _load_checked_adapter


def _without_decoder(family: Family, vllm_config: VllmConfig) -> VisionLanguageModel:
    """The model that training builds, with no decoder layers and hardly a vocabulary, and its weights yet to load."""
    model_config = vllm_config.model_config
    config = copy.deepcopy(model_config.hf_config)
    if issubclass(family.model, OwnModel):
        folder = Path(model_config.model)
        if not folder.is_dir():
            where = {"revision": model_config.revision, "cache_dir": vllm_config.load_config.download_dir}
            folder = Path(hf_api().snapshot_download(model_config.model, allow_patterns=FILES, **where))
        family.model.adapt_config(config, folder, stored_shapes(folder))
    config.get_text_config().update({"num_hidden_layers": 0, "layer_types": [], "vocab_size": 1, "pad_token_id": None})
    return family.model._from_config(config, dtype=model_config.dtype, attn_implementation="sdpa").eval()
