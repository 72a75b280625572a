"""Builds a small twin of a model: its code and its kinds of layer, with random float32 weights and short windows."""

from __future__ import annotations

from collections.abc import Collection

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from swift_ext.json_files import JsonObject
from swift_ext.modeling.any_model.parts import model_class

WINDOW = 12
WINDOWS = ("sliding_window", "attention_chunk_size", "floor_scale")
"""Counts of tokens past which a decoder behaves otherwise. A few short rows would never reach the real ones."""
WIDTH = 64
LEAST_LAYERS = 4
MOST_WEIGHTS = 1_500_000_000
NARROWINGS = (("decoder", "tower"), ("decoder",), ())
"""To be tried in this order, since a model may tie other sizes to a hidden size in ways that we do not know."""


def build_twin(config: PreTrainedConfig, kernel: str | None, narrow: Collection[str]) -> PreTrainedModel:
    """`narrow` is one of `NARROWINGS`. A part that it does not name keeps its real hidden size."""
    keys = config.to_dict()
    text_name = next((name for name in config.sub_configs if getattr(config, name) is config.get_text_config()), "")
    text = keys.get(text_name, keys)
    _fewer_layers(text)
    text.update({name: WINDOW for name in WINDOWS if text.get(name)})
    for name in config.sub_configs:
        if name != text_name and keys.get(name):
            _shallow_tower(keys[name])
    for section in (keys, *(keys[name] for name in config.sub_configs if keys.get(name))):
        section.update({name: 0.0 for name, value in section.items() if _is_noise(name, value)}, dtype="float32")
    if "decoder" in narrow:
        _narrow_decoder(keys, text)
    if "tower" in narrow:
        _narrow_tower(keys["vision_config"])

    small = type(config).from_dict(keys)
    with torch.device("meta"):
        weights = model_class(small)(small).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it would have {weights:,} weights")
    twin = model_class(small)._from_config(small, dtype=torch.float32, attn_implementation=kernel)
    with torch.no_grad():
        for weight in twin.parameters():
            # Weights this large, and no gate or norm at a neutral value, make every fault show.
            spread = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
            weight.add_(torch.randn_like(weight), alpha=spread)
    return twin.eval()


def _is_noise(name: str, value: object) -> bool:
    return isinstance(value, float) and ("drop" in name or "jitter" in name)


def _fewer_layers(text: JsonObject) -> None:
    """Keep the first layers, up to where each kind has occurred. Layers that borrow keys follow as many again."""
    count = text["num_hidden_layers"]
    kinds = text.get("layer_types") or text.get("layers_block_type") or [None]
    period = max(kinds.index(kind) for kind in kinds) + 1
    kept = 2 * period if text.get("num_kv_shared_layers") else max(period, LEAST_LAYERS)
    if kept >= count:
        return
    for name, value in text.items():
        if isinstance(value, list) and len(value) == count:
            text[name] = value[:kept]
        elif isinstance(value, list) and name.endswith(("_layers", "_idxs")):
            text[name] = [layer for layer in value if layer < kept]
        elif isinstance(value, dict) and name == "per_layer_config":
            text[name] = {layer: own for layer, own in value.items() if int(layer) < kept}
    text["num_hidden_layers"] = kept
    if text.get("num_kv_shared_layers"):
        text["num_kv_shared_layers"] = period


def _shallow_tower(tower: JsonObject) -> None:
    depth = 2
    for name, value in tower.items():
        if isinstance(value, list) and name.endswith(("_indexes", "_indices")):
            tower[name] = list(range(len(value)))
            depth = max(depth, len(value))
    for name in ("num_hidden_layers", "depth", "num_global_layers"):
        if name in tower:
            tower[name] = min(tower[name], depth)


def _narrow_tower(tower: JsonObject) -> None:
    """Leave it two heads. Each size that is a multiple of its hidden size stays that multiple."""
    heads = next(name for name in ("num_attention_heads", "num_heads", "attention_heads") if name in tower)
    real = tower["hidden_size"]
    width = 2 * real // tower[heads]
    for name in ("hidden_size", "intermediate_size", "vision_output_dim"):
        if name in tower and tower[name] % real == 0:
            tower[name] = tower[name] // real * width
        elif name in tower and name == "intermediate_size":
            tower[name] = width
    tower.update({name: 2 for name in (heads, "num_key_value_heads") if name in tower})


def _narrow_decoder(keys: JsonObject, text: JsonObject) -> None:
    """The size of a head stays, since rotary sections count on it."""
    real, width = text["hidden_size"], WIDTH
    if not text.get("head_dim"):
        width = 2 * real // text["num_attention_heads"]
        text.update(num_attention_heads=2, num_key_value_heads=1)
    for section in (keys, text, keys.get("vision_config") or {}):
        for name in ("out_hidden_size", "projection_dim", "text_hidden_size"):
            if section.get(name) == real:
                section[name] = width
    for name, value in text.items():
        if "intermediate_size" in name and isinstance(value, int):
            text[name] = min(value, WIDTH)
    text["hidden_size"] = width
    if text.get("hidden_size_per_layer_input"):
        text["hidden_size_per_layer_input"] = 8
