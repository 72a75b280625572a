"""A model reduced to the widths and counts that its costs depend on. It may be on the meta device, or sharded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from swift_ext.geometry.load import Load
from swift_ext.modeling.experts import inner_size
from swift_ext.modeling.model import VisionLanguageModel
from swift_ext.modeling.speedups.frozen_layers import frozen_layers
from swift_ext.modeling.speedups.saved_activations import can_tile
from swift_ext.modeling.speedups.selective_recompute import saveable_linears

HEADS = ("num_heads", "heads")
"""The names under which the towers' attention modules hold their number of heads."""


@dataclass(frozen=True)
class Weights:
    """Counts of a part's parameters."""

    total: int
    learning: int

    @classmethod
    def of(cls, parameters: Iterable[Tensor]) -> Weights:
        counts = [(getattr(each, "ds_numel", each.numel()), each.requires_grad) for each in parameters]
        return cls(sum(count for count, _ in counts), sum(count for count, learns in counts if learns))


@dataclass(frozen=True)
class Layer:
    """One decoder layer. The fields from `query` to `dropped`, and `inner`, count values for each token."""

    weights: int
    """Of its linear modules, without adapters."""
    adapters: int
    inner: int
    heads: int
    query: int
    key: int
    normed: int
    """Of the query and key, if they have norms of their own."""
    recurrent: int
    """The values of a linear-attention layer, which has no `query` or `key`."""
    matmuls: int
    """The outputs of linear modules that a checkpoint can save."""
    adapted: int
    """The inputs of the modules that have an adapter."""
    dropped: int
    """Those of them that pass through dropout."""
    experts: int = 0
    """The weights of the experts that one token passes through."""
    idle_learning: int = 0
    """Those of the other experts, if they learn."""
    state: int = 0
    """The values in a linear-attention layer's state."""
    can_tile: bool = True
    """Whether its MLP can run in tiles."""

    @classmethod
    def of(cls, layer: GradientCheckpointingLayer, config: PreTrainedConfig) -> Layer:
        attention = getattr(layer, "self_attn", None)
        heads = config.num_attention_heads if attention else layer.linear_attn.num_v_heads
        query, key = (attention.o_proj.in_features, attention.k_proj.out_features) if attention else (0, 0)
        adapted = [each for each in layer.modules() if isinstance(each, lora.LoraLayer)]
        dropped = [each for each in adapted if any(isinstance(part, nn.Dropout) for part in each.modules())]
        experts = Weights.of(each for name, each in layer.named_parameters() if _is_expert(name))
        active = config.num_experts_per_tok / config.num_experts if experts.total else 0
        return cls(
            experts=round(experts.total * active),
            idle_learning=round(experts.learning * (1 - active)),
            weights=sum(each.in_features * each.out_features for each in _linears(layer)),
            adapters=Weights.of(each for name, each in layer.named_parameters() if "lora_" in name).total,
            inner=inner_size(config),
            heads=heads,
            query=query,
            key=key,
            normed=query + key if hasattr(attention, "q_norm") else 0,
            recurrent=0 if attention else layer.linear_attn.value_dim,
            state=0 if attention else layer.linear_attn.value_dim * layer.linear_attn.head_k_dim,
            matmuls=sum(each.out_features for each in saveable_linears(layer)),
            adapted=sum(each.in_features for each in adapted),
            dropped=sum(each.in_features for each in dropped),
            can_tile=can_tile(layer),
        )


@dataclass(frozen=True)
class TowerSizes:
    weights: Weights
    """Of its layers."""
    layers: int
    unwindowed: int
    """How many of the layers attend over a whole grid."""
    width: int
    inner: int
    heads: int
    pixels: int
    """The values in one patch."""

    @classmethod
    def of(cls, tower: nn.Module) -> TowerSizes:
        layers = [each for each in tower.modules() if isinstance(each, GradientCheckpointingLayer)]
        linears = _linears(layers[0])
        first = next(each for each in tower.modules() if isinstance(each, nn.Linear | nn.Conv2d | nn.Conv3d))
        width = linears[0].in_features
        return cls(
            weights=Weights.of(parameter for layer in layers for parameter in layer.parameters()),
            layers=len(layers),
            unwindowed=len(getattr(tower, "fullatt_block_indexes", layers)),
            width=width,
            inner=max(each.in_features for each in linears),
            heads=next(getattr(each, name) for each in layers[0].modules() for name in HEADS if hasattr(each, name)),
            pixels=Weights.of([first.weight]).total // width,
        )


@dataclass(frozen=True)
class ModelSizes:
    weights: Weights
    width: int
    layers: tuple[Layer, ...]
    decoder: Weights
    """Of the layers."""
    vocabulary: int
    """0 for a model with no head."""
    head: Weights
    tower: TowerSizes
    projectors: Weights
    patches_per_token: int
    frozen: int = 0
    """How many of the first layers the backward pass does not reach."""
    deep_streams: int = 0
    """How many features the media has for later layers, beside those for its pad tokens."""

    @classmethod
    def of(cls, model: VisionLanguageModel, patches_per_token: int) -> ModelSizes:
        decoder, head = model.get_decoder(), model.get_output_embeddings()
        return cls(
            weights=Weights.of(model.parameters()),
            width=decoder.config.hidden_size,
            layers=tuple(Layer.of(layer, decoder.config) for layer in decoder.layers),
            decoder=Weights.of(decoder.layers.parameters()),
            vocabulary=decoder.config.vocab_size if head else 0,
            head=Weights.of(head.parameters() if head else ()),
            tower=TowerSizes.of(model.tower),
            projectors=Weights.of(parameter for each in model.projectors for parameter in each.parameters()),
            patches_per_token=patches_per_token,
            frozen=frozen_layers(model),
            deep_streams=len(getattr(model.tower, "deepstack_visual_indexes", ())),
        )

    def forward_flops(self, load: Load) -> float:
        """Of the decoder's layers in one forward pass."""
        weights, queries = self._all_layers
        return 2 * weights * load.tokens + 4 * queries * load.pairs

    @cached_property
    def _all_layers(self) -> tuple[int, int]:
        return _weights_and_queries(self.layers)

    @cached_property
    def _backward_layers(self) -> tuple[int, int]:
        return _weights_and_queries(self.layers[self.frozen :])

    def flops(self, load: Load) -> float:
        """Of one batch's forward and backward pass, with nothing recomputed.

        A linear module takes 2 FLOPs for each weight and row: forward, to its input, and to a weight that learns.
        """
        tower, media_tokens = self.tower, load.patches / self.patches_per_token
        weights, queries = self._backward_layers
        learning = self.decoder.learning - sum(each.idle_learning for each in self.layers)
        total = self.forward_flops(load) + 2 * (weights + learning) * load.tokens + 8 * queries * load.pairs
        total += 2 * (2 * self.head.total + self.head.learning) * load.supervised
        passes = 2 if tower.weights.learning else 1
        total += 2 * (passes * tower.weights.total + tower.weights.learning) * load.patches
        total += 4 * (2 * passes - 1) * tower.width * tower.unwindowed * load.patch_pairs
        return total + 2 * (self.projectors.total + 2 * self.projectors.learning) * media_tokens


def _weights_and_queries(layers: tuple[Layer, ...]) -> tuple[int, int]:
    weights = sum(each.weights + each.experts + each.adapters for each in layers)
    return weights, sum(each.query for each in layers)


def _is_expert(name: str) -> bool:
    return ".experts." in name and "lora_" not in name


def _linears(layer: nn.Module) -> list[nn.Linear]:
    return [each for name, each in layer.named_modules() if isinstance(each, nn.Linear) and "lora_" not in name]
