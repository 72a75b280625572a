"""Miniature checkpoints of models that swift_ext has no code for, built from transformers' own classes."""

import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers as T
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_built = tempfile.TemporaryDirectory(prefix="swift-ext-architectures-")

VOCABULARY = 384
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 256,
    "bos_token_id": 257,
    "eos_token_id": 258,
}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TILED = {**TOWER, "image_size": 28, "patch_size": 7}
SQUARE = {"height": 28, "width": 28}
AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
WINDOWED = {"head_dim": 16, "sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]}


def tokenizer_with(*tokens, **named):
    """A token for each byte, and the special ones. `named` become the tokenizer's attributes."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: place for place, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<bos>", "<eos>", "<turn>", "<end>", *tokens, *named.values()])
    ends = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    return T.TokenizersBackend(tokenizer_object=backend, **ends, **named)


def _template(image):
    return (
        "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}{{ '\\n' }}"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
        "<end>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<turn>assistant{{ '\\n' }}{% endif %}"
    )


def gemma3():
    tokens = tokenizer_with(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    processor = T.Gemma3Processor(T.Gemma3ImageProcessor(size=SQUARE), tokens, _template("<boi>"), image_seq_length=4)
    text = {**TEXT, **WINDOWED, "query_pre_attn_scalar": 16}
    ids = {"image_token_index": tokens.image_token_id}
    return T.Gemma3Config(text_config=text, vision_config=TILED, mm_tokens_per_image=4, **ids), processor


def gemma4():
    names = {f"{name}_token": f"<|{name}|>" for name in ("boi", "eoi", "image", "audio", "boa", "eoa")}
    tokens = tokenizer_with("<|video|>", **names)
    images = T.Gemma4ImageProcessor(patch_size=2, max_soft_tokens=70)
    parts = T.Gemma4AudioFeatureExtractor(), images, tokens, T.Gemma4VideoProcessor()
    text = {
        **TEXT,
        **WINDOWED,
        "num_hidden_layers": 4,
        "layer_types": WINDOWED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 3.0,
        "use_bidirectional_attention": "vision",
    }
    tower = {**TOWER, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2}
    ids = {f"{kind}_token_id": tokens.convert_tokens_to_ids(f"<|{kind}|>") for kind in ("image", "video", "audio")}
    config = T.Gemma4Config(text_config=text, vision_config={**tower, "position_embedding_size": 80}, **ids)
    return config, T.Gemma4Processor(*parts, _template("<|image|>"))


def internvl():
    names = {f"{name}_token": f"<|{name}|>" for name in ("start_image", "end_image", "context_image", "video")}
    tokens = tokenizer_with(**names)
    images = T.GotOcr2ImageProcessor(size=SQUARE, max_patches=4)
    processor = T.InternVLProcessor(images, tokens, T.InternVLVideoProcessor(), 4, _template("<|context_image|>"))
    text, ids = {**TEXT, "model_type": "qwen2"}, {"image_token_id": tokens.context_image_token_id}
    return T.InternVLConfig(text_config=text, vision_config=TILED, image_seq_length=4, **ids), processor


def glm4v():
    marks = {"image_start": "<|begin_of_image|>", "image_end": "<|end_of_image|>", "image": "<|image|>"}
    marks.update(video_start="<|begin_of_video|>", video_end="<|end_of_video|>", video="<|video|>")
    tokens = tokenizer_with(*marks.values())
    images = T.Glm4vImageProcessor(size={"shortest_edge": 3136, "longest_edge": 20000})
    template = _template("<|begin_of_image|><|image|><|end_of_image|>")
    tower = {"depth": 2, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32, "intermediate_size": 24}
    ids = {f"{name}_token_id": tokens.convert_tokens_to_ids(token) for name, token in marks.items()}
    config = T.Glm4vConfig(text_config={**TEXT, "rope_parameters": dict(AXES)}, vision_config=tower, **ids)
    return config, T.Glm4vProcessor(images, tokens, T.Glm4vVideoProcessor(), template)


def lfm2_vl():
    tokens = tokenizer_with("<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", image_token="<image>")
    sizes = {"min_image_tokens": 2, "max_image_tokens": 8, "tile_size": 64, "do_image_splitting": False}
    text = {**TEXT, "model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    tower = {**TOWER, "model_type": "siglip2_vision_model", "num_patches": 16, "vision_use_head": False}
    ids = {"image_token_id": tokens.image_token_id}
    config = T.Lfm2VlConfig(text_config=text, vision_config=tower, projector_hidden_size=16, **ids)
    return config, T.Lfm2VlProcessor(T.Lfm2VlImageProcessor(**sizes), tokens, _template("<image>"))


def mistral3():
    tokens = tokenizer_with("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    images = T.PixtralImageProcessor(size={"longest_edge": 84}, patch_size=14)
    text, tower = {**TEXT, "model_type": "mistral", "head_dim": 16}, {**TOWER, "image_size": 84, "patch_size": 14}
    config = T.Mistral3Config(text_config=text, vision_config=tower, image_token_index=tokens.vocab["[IMG]"])
    return config, T.PixtralProcessor(images, tokens, 14, 2, _template("[IMG]"))


def _llava(config_class, processor_class, images, text, **others):
    tokens = tokenizer_with(image_token="<image>")
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = processor_class(images, tokens, patch_size=14, chat_template=_template("<image>"), **options)
    tower = {**TILED, "patch_size": 14, "model_type": "clip_vision_model"}
    return config_class(
        text_config=text, vision_config=tower, image_token_index=tokens.image_token_id, **others
    ), processor


def llava():
    """Its decoder caps attention's scores, which only the eager kernel applies."""
    images = T.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=SQUARE)
    text = {**TEXT, **WINDOWED, "model_type": "gemma2", "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16}
    return _llava(T.LlavaConfig, T.LlavaProcessor, images, text)


def llava_next():
    grids = {"image_grid_pinpoints": [[28, 56], [56, 28], [56, 56]]}
    images = T.LlavaNextImageProcessor(size={"shortest_edge": 28}, crop_size=SQUARE, **grids)
    return _llava(T.LlavaNextConfig, T.LlavaNextProcessor, images, {**TEXT, "model_type": "llama"}, **grids)


def llava_onevision():
    tokens = tokenizer_with(image_token="<image>", video_token="<video>")
    grids = {"image_grid_pinpoints": [[28, 56], [56, 28], [56, 56]]}
    images = T.LlavaOnevisionImageProcessor(size=SQUARE, **grids)
    options = {"num_image_tokens": 16, "chat_template": _template("<image>")}
    processor = T.LlavaOnevisionProcessor(images, tokens, T.LlavaOnevisionVideoProcessor(), **options)
    tower = {**TILED, "model_type": "siglip_vision_model", "vision_use_head": False}
    ids = {"image_token_index": tokens.image_token_id, "video_token_index": tokens.video_token_id}
    return T.LlavaOnevisionConfig(
        text_config={**TEXT, "model_type": "qwen2"}, vision_config=tower, **grids, **ids
    ), processor


def aya_vision():
    """Its head's output is scaled."""
    marks = "<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_PATCH|>", "<|IMG_LINE_BREAK|>"
    tokens = tokenizer_with(*marks, image_token="<image>")
    images = T.GotOcr2ImageProcessor(size=SQUARE, max_patches=2)
    processor = T.AyaVisionProcessor(images, tokens, patch_size=14, img_size=28, chat_template=_template("<image>"))
    text = {**TEXT, **WINDOWED, "model_type": "cohere2"}
    tower = {**TILED, "model_type": "siglip_vision_model", "vision_use_head": False}
    ids = {"image_token_index": tokens.vocab["<|IMG_PATCH|>"]}
    return T.AyaVisionConfig(text_config=text, vision_config=tower, alignment_intermediate_size=16, **ids), processor


def _qwen(config_class, text):
    marks = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    marks.update(image="<|image_pad|>", video="<|video_pad|>")
    tokens = tokenizer_with(*marks.values())
    images = T.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 2048, "longest_edge": 10000})
    template = _template("<|vision_start|><|image_pad|><|vision_end|>")
    tower = {"depth": 2, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32, "intermediate_size": 24}
    tower.update(num_position_embeddings=16, deepstack_visual_indexes=[0])
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "head_dim": 16}
    ids = {f"{name}_token_id": tokens.vocab[token] for name, token in marks.items()}
    config = config_class(text_config={**TEXT, **experts, **text}, vision_config=tower, **ids)
    return config, T.Qwen3VLProcessor(images, tokens, T.Qwen3VLVideoProcessor(), template)


def qwen3_vl_moe():
    return _qwen(T.Qwen3VLMoeConfig, {"rope_parameters": dict(AXES)})


def qwen3_5_moe():
    linear = {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
    linear.update(linear_num_key_heads=2, linear_num_value_heads=2, shared_expert_intermediate_size=12)
    rotary = {"rope_parameters": {**AXES, "partial_rotary_factor": 1.0}}
    return _qwen(T.Qwen3_5MoeConfig, {**linear, **rotary, "layer_types": ["linear_attention", "full_attention"]})


def llama4():
    marks = "<|image|>", "<|image_start|>", "<|image_end|>", "<|patch|>", "<|tile_x_separator|>", "<|tile_y_separator|>"
    tokens = tokenizer_with(*marks)
    images = T.Llama4ImageProcessor(size=SQUARE, max_patches=2)
    text = {**TEXT, "head_dim": 16, "intermediate_size_mlp": 48, "num_local_experts": 2}
    tower = {**TILED, "intermediate_size": 64, "vision_output_dim": 16}
    tower.update(projector_input_dim=16, projector_output_dim=16)
    config = T.Llama4Config(text_config=text, vision_config=tower, image_token_index=tokens.vocab["<|patch|>"])
    return config, T.Llama4Processor(images, tokens, patch_size=7, chat_template=_template("<|image|>"))


def paligemma():
    tokens = tokenizer_with(image_token="<image>")
    images = T.SiglipImageProcessor(size=SQUARE)
    images.image_seq_length = 16
    text = {**TEXT, "model_type": "gemma", "head_dim": 16, "vocab_size": 1536}
    tower = {**TILED, "model_type": "siglip_vision_model", "vision_use_head": False}
    sizes = {"projection_dim": 32, "hidden_size": 32, "image_token_index": tokens.image_token_id}
    return T.PaliGemmaConfig(text_config=text, vision_config=tower, **sizes), T.PaliGemmaProcessor(images, tokens)


def mllama():
    tokens = tokenizer_with("<|image|>", "<|python_tag|>")
    tower = {**TILED, "attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    del tower["num_attention_heads"]
    config = T.MllamaConfig(
        text_config={**TEXT, "cross_attention_layers": [1]},
        vision_config={**tower, "vision_output_dim": 32},
        image_token_index=tokens.vocab["<|image|>"],
    )
    return config, T.MllamaProcessor(T.MllamaImageProcessor(size=SQUARE), tokens, _template("<|image|>"))


SHARING = (gemma3, gemma4, internvl, glm4v, lfm2_vl, mistral3, llava, llava_next, aya_vision, qwen3_vl_moe, qwen3_5_moe)
HOLDS = {
    **{each.__name__: "shared" for each in SHARING},
    "paligemma": "packed",
    "llava_onevision": "packed",
    "llama4": "padded",
    "mllama": "padded",
}
"""For each architecture, the fastest way to compute a batch that gives the right results."""


@cache
def miniature(name):
    """The folder of a checkpoint whose weights are large enough to make a wrong mask or position show."""
    config, processor = globals()[name]()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = T.AutoModelForImageTextToText.from_config(config)
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    folder = Path(_built.name, name)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
