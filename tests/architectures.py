"""Miniature checkpoints of models that swift_ext has no code for, built from transformers' own classes."""

import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers as T
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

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
MERGING = {"depth": 2, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32, "intermediate_size": 24}
SQUARE = {"height": 28, "width": 28}
AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
LINEAR = {
    **{f"linear_{name}_head_dim": 8 for name in ("key", "value")},
    **{f"linear_num_{name}_heads": 2 for name in ("key", "value")},
    "layer_types": ["linear_attention", "full_attention"],
}
SIGLIP = {**TILED, "model_type": "siglip_vision_model", "vision_use_head": False}
CLIP = {**TILED, "patch_size": 14, "model_type": "clip_vision_model"}
CROPPED = {"size": {"shortest_edge": 28}, "crop_size": SQUARE}
PINPOINTS = {"image_grid_pinpoints": [[28, 56], [56, 28], [56, 56]]}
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


def ids_of(tokens, **marks):
    """A configuration's `NAME_token_id` for each of `marks`."""
    return {f"{name}_token_id": tokens.convert_tokens_to_ids(token) for name, token in marks.items()}


def _template(image, video=""):
    return (
        "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}{{ '\\n' }}"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'image' %}"
        + image
        + "{% elif part.type == 'video' %}"
        + video
        + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
        "<end>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<turn>assistant{{ '\\n' }}{% endif %}"
    )


def gemma3():
    tokens = tokenizer_with(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    processor = T.Gemma3Processor(T.Gemma3ImageProcessor(size=SQUARE), tokens, _template("<boi>"), image_seq_length=4)
    text = {**TEXT, **WINDOWED, "query_pre_attn_scalar": 16}
    ids = {"image_token_index": tokens.image_token_id}
    return T.Gemma3Config(text_config=text, vision_config=TILED, mm_tokens_per_image=4, **ids), processor


def _gemma4(name, text, tower):
    names = {f"{name}_token": f"<|{name}|>" for name in ("boi", "eoi", "image", "audio", "boa", "eoa")}
    tokens = tokenizer_with("<|video|>", **names)
    images = getattr(T, f"{name}ImageProcessor")(patch_size=2, max_soft_tokens=70)
    videos = getattr(T, f"{name}VideoProcessor")(patch_size=2, num_frames=2)
    parts = getattr(T, f"{name}AudioFeatureExtractor")(), images, tokens, videos, _template("<|image|>", "<|video|>")
    text = {**TEXT, **WINDOWED, "global_head_dim": 32, "use_bidirectional_attention": "vision", **text}
    ids = ids_of(tokens, image="<|image|>", video="<|video|>", audio="<|audio|>")
    config = getattr(T, f"{name}Config")(text_config=text, vision_config={**tower, "patch_size": 2}, **ids)
    return config, getattr(T, f"{name}Processor")(*parts)


def gemma4():
    text = {"num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2}
    text.update(vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=8, final_logit_softcapping=3.0)
    return _gemma4("Gemma4", text, {**TOWER, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 120})


def gemma4_unified():
    return _gemma4("Gemma4Unified", {}, {"mm_embed_dim": 16, "mm_posemb_size": 80, "output_proj_dims": 16})


def internvl():
    names = {f"{name}_token": f"<|{name}|>" for name in ("start_image", "end_image", "context_image", "video")}
    tokens = tokenizer_with(**names)
    images, videos = T.GotOcr2ImageProcessor(size=SQUARE, max_patches=4), T.InternVLVideoProcessor(size=SQUARE)
    processor = T.InternVLProcessor(images, tokens, videos, 4, _template("<|context_image|>", "<|video|>"))
    text, ids = {**TEXT, "model_type": "qwen2"}, {"image_token_id": tokens.context_image_token_id}
    return T.InternVLConfig(text_config=text, vision_config=TILED, image_seq_length=4, **ids), processor


def qianfan_ocr():
    names = {f"{name}_token": f"<|{name}|>" for name in ("start_image", "end_image", "context_image")}
    tokens = tokenizer_with("<image>", **names)
    images = T.GotOcr2ImageProcessor(size=SQUARE, max_patches=4)
    text, tower = {**TEXT, "model_type": "qwen3", "head_dim": 16}, {**TILED, "drop_path_rate": 0.0}
    config = T.QianfanOCRConfig(text_config=text, vision_config=tower, **ids_of(tokens, image="<|context_image|>"))
    return config, T.QianfanOCRProcessor(images, tokens, 4, _template("<image>"))


def _glm(config_class, media="Glm4v", processor="Glm4v", **text):
    marks = {"image_start": "<|begin_of_image|>", "image_end": "<|end_of_image|>", "image": "<|image|>"}
    marks.update(video_start="<|begin_of_video|>", video_end="<|end_of_video|>", video="<|video|>")
    tokens = tokenizer_with(*marks.values())
    images = getattr(T, f"{media}ImageProcessor")(size={"shortest_edge": 3136, "longest_edge": 20000})
    videos = getattr(T, f"{media}VideoProcessor")(size={"shortest_edge": 3136, "longest_edge": 40000})
    template = _template("<|begin_of_image|><|image|><|end_of_image|>", "<|begin_of_video|><|video|><|end_of_video|>")
    text = {**TEXT, "rope_parameters": {**AXES, "partial_rotary_factor": 1.0}, **text}
    config = config_class(text_config=text, vision_config=dict(MERGING), **ids_of(tokens, **marks))
    return config, getattr(T, f"{processor}Processor")(images, tokens, videos, template)


def glm4v():
    return _glm(T.Glm4vConfig)


def glm4v_moe():
    return _glm(T.Glm4vMoeConfig, n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=12, head_dim=16)


def glm46v():
    return _glm(T.Glm46VConfig, "Glm46V", "Glm46V")


def glmga():
    return _glm(T.GlmgaConfig, "Glmga", "Glm46V")


def glm_ocr():
    return _glm(T.GlmOcrConfig, "Glm46V", "Glm46V")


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
    options = {"num_image_tokens": 16, "chat_template": _template("<image>", "<video>")}
    processor = T.LlavaOnevisionProcessor(
        images, tokens, T.LlavaOnevisionVideoProcessor(size=SQUARE, num_frames=3), **options
    )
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


def _qwen(config_class, text, tower, processor="Qwen3VL", media=("Qwen2VL", "Qwen3VL"), patch=16, case=str.lower):
    """For the many models that take Qwen's tokens. `media` names the image processor and the video processor."""
    names = {"vision_start": "vision_start", "vision_end": "vision_end", "image": "image_pad", "video": "video_pad"}
    marks = {name: f"<|{case(token)}|>" for name, token in names.items()}
    tokens = tokenizer_with(**{f"{name}_token": token for name, token in marks.items()})
    parts = {}
    for kind, name, most in zip(("Image", "Video"), media, (10000, 40000), strict=False):
        size = {"shortest_edge": 2048, "longest_edge": most}
        parts[f"{kind.lower()}_processor"] = getattr(T, f"{name}{kind}Processor")(patch_size=patch, size=size)
    template = _template(*(marks["vision_start"] + marks[kind] + marks["vision_end"] for kind in ("image", "video")))
    text = {**TEXT, "head_dim": 16, "rope_parameters": {**AXES, "partial_rotary_factor": 1.0}, **text}
    config = config_class(text_config=text, vision_config=dict(tower), **ids_of(tokens, **marks))
    return config, getattr(T, f"{processor}Processor")(tokenizer=tokens, chat_template=template, **parts)


QWEN3_TOWER = {**MERGING, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
QWEN2_5_TOWER = {**MERGING, "window_size": 56, "fullatt_block_indexes": [1]}
AS_QWEN2 = {"media": ("Qwen2VL", "Qwen2VL"), "patch": 14}
ONE_AXIS = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}


def qwen2_vl():
    tower = {"depth": 2, "embed_dim": 16, "num_heads": 2, "hidden_size": 32}
    return _qwen(T.Qwen2VLConfig, {}, tower, "Qwen2VL", **AS_QWEN2)


def qwen2_5_vl():
    return _qwen(T.Qwen2_5_VLConfig, {}, QWEN2_5_TOWER, "Qwen2_5_VL", **AS_QWEN2)


def qwen3_vl():
    return _qwen(T.Qwen3VLConfig, {}, QWEN3_TOWER)


def qwen3_vl_moe():
    return _qwen(T.Qwen3VLMoeConfig, {**EXPERTS, "rope_parameters": dict(AXES)}, QWEN3_TOWER)


def qwen3_5():
    return _qwen(T.Qwen3_5Config, LINEAR, QWEN3_TOWER)


def qwen3_5_moe():
    return _qwen(T.Qwen3_5MoeConfig, {**LINEAR, **EXPERTS, "shared_expert_intermediate_size": 12}, QWEN3_TOWER)


def cosmos3_omni():
    return _qwen(T.Cosmos3OmniConfig, {}, QWEN3_TOWER)


def cohere_compass():
    rotary = {kind: dict(AXES) for kind in WINDOWED["layer_types"]}
    text, media = {**WINDOWED, "rope_parameters": rotary}, ("CohereCompass", "CohereCompass")
    return _qwen(T.CohereCompassConfig, text, QWEN3_TOWER, "CohereCompass", media, case=str.upper)


def exaone4_5():
    tower = {**QWEN2_5_TOWER, "num_key_value_heads": 1}
    return _qwen(T.Exaone4_5_Config, {**WINDOWED, **ONE_AXIS}, tower, "Exaone4_5_", **AS_QWEN2)


def hyperclovax_vision_v2():
    return _qwen(T.HyperCLOVAXVisionV2Config, ONE_AXIS, QWEN2_5_TOWER, "HyperCLOVAXVisionV2", **AS_QWEN2)


def paddleocr_vl():
    return _qwen(T.PaddleOCRVLConfig, {}, {**TILED, "patch_size": 14}, "PaddleOCRVL", ("PaddleOCRVL",), 14)


def video_llama_3():
    text, media = {"model_type": "qwen2", **ONE_AXIS}, ("VideoLlama3", "VideoLlama3")
    return _qwen(T.VideoLlama3Config, text, TOWER, "VideoLlama3", media)


def ernie4_5_vl_moe():
    marks = {f"{kind}{end}": f"<|{kind}{end}|>" for kind in ("image", "video") for end in ("", "_start", "_end")}
    tokens = tokenizer_with(**{f"{name}_token": token for name, token in marks.items()})
    size = {"shortest_edge": 3136, "longest_edge": 10000}
    images = T.Ernie4_5_VLMoeImageProcessor(size=size)
    videos = T.Ernie4_5_VLMoeVideoProcessor(size=size, draw_on_frames=False)
    template = _template("<|image_start|><|image|><|image_end|>", "<|video_start|><|video|><|video_end|>")
    text = {**TEXT, "moe_intermediate_size": [12, 8], "moe_k": 2, "moe_num_experts": 4}
    text["rope_parameters"] = {**AXES, "mrope_section": [3, 3, 2]}
    config = T.Ernie4_5_VLMoeConfig(text_config=text, vision_config=dict(MERGING), **ids_of(tokens, **marks))
    return config, T.Ernie4_5_VLMoeProcessor(images, tokens, videos, template)


def kimi_k25():
    marks = {"vision_start": "<|media_begin|>", "vision_end": "<|media_end|>", "image": "<|media_pad|>"}
    marks.update(video="<|kimi_k25_video_placeholder|>")
    tokens = tokenizer_with(*marks.values(), "<|media_content|>")
    text = {**TEXT, "num_key_value_heads": 2, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1}
    text.update(topk_group=1, first_k_dense_replace=1, moe_intermediate_size=12, kv_lora_rank=8, q_lora_rank=8)
    text.update(model_type="deepseek_v3", qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8)
    tower = {**TOWER, "pos_emb_height": 4, "pos_emb_width": 4}
    config = T.Kimi_K25Config(
        text_config=text, vision_config=tower, projection_hidden_size=16, **ids_of(tokens, **marks)
    )
    template = _template("<|media_begin|><|media_pad|><|media_end|>", marks["video"])
    return config, T.Kimi_K25Processor(T.Kimi_K25ImageProcessor(), tokens, T.Kimi_K25VideoProcessor(), template)


def muse_glimmer():
    marks = "<|image_start|>", "<|image_end|>", "<|vid_start|>", "<|vid_end|>", "<|vid_frame_separator|>"
    tokens = tokenizer_with(*marks, "<|patch|>", "<|video|>")
    sizes = {"out_hidden_size": 64, "projector_hidden_size": 16, **ids_of(tokens, image="<|patch|>", video="<|video|>")}
    tower = {**TOWER, "pos_emb_height": 4, "pos_emb_width": 4}
    config = T.MuseGlimmerConfig(text_config={**TEXT, **WINDOWED}, vision_config=tower, **sizes)
    parts = T.MuseGlimmerImageProcessor(max_image_tokens=12), T.MuseGlimmerVideoProcessor(max_video_frame_tokens=6)
    return config, T.MuseGlimmerProcessor(*parts, tokens, _template("<|patch|>", "<|video|>"))


def _minicpm(version):
    ends = [f"{name}_{end}" for name in ("image", "image_id", "slice") for end in ("start", "end")]
    tokens = tokenizer_with(**{f"{name}_token": f"<|{name}|>" for name in ("image", "video", *ends)})
    sizes = {"scale_resolution": 56, "max_slice_nums": 2}
    parts = T.MiniCPMV4_6ImageProcessor(**sizes), T.MiniCPMV4_6VideoProcessor(**sizes)
    ids = {f"{name}_id": tokens.vocab[f"<|{name}|>"] for name in ends} | {"newline_id": tokens.encode("\n")[0]}
    ids.update(ids_of(tokens, image="<|image|>", video="<|video|>"))
    text = {**TEXT, **LINEAR, "model_type": "qwen3_5_text", "head_dim": 16}
    text["rope_parameters"] = {**AXES, "partial_rotary_factor": 1.0}
    tower = {**TOWER, "image_size": 56, "patch_size": 14}
    config = getattr(T, f"{version}Config")(text_config=text, vision_config=tower, insert_layer_id=0, **ids)
    return config, getattr(T, f"{version}Processor")(*parts, tokens, _template("<|image|>", "<|video|>"))


def minicpmv4_6():
    return _minicpm("MiniCPMV4_6")


def minicpmv4_7():
    return _minicpm("MiniCPMV4_7")


def _idefics(config_class):
    marks = "<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"
    tokens = tokenizer_with(*marks, *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)))
    ids = {"pad_token_id": tokens.pad_token_id, **ids_of(tokens, image="<image>")}
    return config_class(text_config=dict(TEXT), vision_config=dict(TILED), **ids), tokens


TWO_TILES = {"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 28}}


def idefics3():
    config, tokens = _idefics(T.Idefics3Config)
    return config, T.Idefics3Processor(T.Idefics3ImageProcessor(**TWO_TILES), tokens, 4, _template("<image>"))


def smolvlm():
    """Like the published one, its template knows no video, and its processor has another for that."""
    config, tokens = _idefics(T.SmolVLMConfig)
    parts = T.SmolVLMImageProcessor(**TWO_TILES), tokens, T.SmolVLMVideoProcessor(**TWO_TILES, num_frames=3, fps=2)
    return config, T.SmolVLMProcessor(*parts, 4, _template("<image>"))


def aria():
    tokens = tokenizer_with(image_token="<|img|>")
    text = {**TEXT, "model_type": "aria_text", "moe_num_experts": 4, "head_dim": 16}
    tower = {**TOWER, "model_type": "idefics3_vision", "image_size": 980, "patch_size": 140}
    ids = {"image_token_index": tokens.image_token_id, "projector_patch_to_query_dict": {49: 4}}
    images, config = (
        T.AriaImageProcessor(),
        T.AriaConfig(text_config=text, vision_config=tower, **ids),
    )
    return config, T.AriaProcessor(images, tokens, _template("<|img|>"), {490: 4, 980: 4})


def cohere2_vision():
    tokens = tokenizer_with(**{f"{name}_token": f"<|{name}|>" for name in ("image", "boi", "eoi", "img_line_break")})
    images = T.Cohere2VisionImageProcessor(size=SQUARE, max_patches=2, patch_size=2)
    sizes = {"alignment_intermediate_size": 16, "image_token_id": tokens.image_token_id}
    config = T.Cohere2VisionConfig(text_config={**TEXT, **WINDOWED}, vision_config=dict(SIGLIP), **sizes)
    return config, T.Cohere2VisionProcessor(images, tokens, _template("<|image|>"))


def deepseek_vl():
    tokens = tokenizer_with(image_token="<image>")
    text = {**TEXT, "model_type": "llama"}
    config = T.DeepseekVLConfig(text_config=text, vision_config=dict(SIGLIP), image_token_id=tokens.image_token_id)
    return config, T.DeepseekVLProcessor(T.DeepseekVLImageProcessor(size=SQUARE), tokens, _template("<image>"), 16)


def deepseek_vl_hybrid():
    tokens = tokenizer_with(image_token="<image>")
    parts = {"text_config": {**TEXT, "model_type": "llama"}, "vision_config": dict(SIGLIP)}
    parts["high_res_vision_config"] = {**SAM, "model_type": "sam_vision_model", "output_channels": 4}
    images = T.DeepseekVLHybridImageProcessor(size=SQUARE, high_res_size={"height": 64, "width": 64})
    config = T.DeepseekVLHybridConfig(**parts, image_token_id=tokens.image_token_id)
    return config, T.DeepseekVLHybridProcessor(images, tokens, _template("<image>"), 16)


SAM = {**TOWER, "image_size": 64, "patch_size": 8, "window_size": 4, "global_attn_indexes": [1], "mlp_dim": 24}


def janus():
    tokens = tokenizer_with(image_token="<image>", boi_token="<boi>", eoi_token="<eoi>")
    tower = {**TILED, "projection_dim": 32, "num_image_tokens": 16}
    drawing = {"num_embeddings": 8, "latent_channels": 32, "base_channels": 32, "channel_multiplier": [1]}
    drawing.update(num_res_blocks=1, projection_dim=32, image_token_embed_dim=32)
    parts = {"text_config": {**TEXT, "model_type": "llama"}, "vision_config": tower, "vq_config": drawing}
    processor = T.JanusProcessor(T.JanusImageProcessor(size=SQUARE), tokens, _template("<image>"), num_image_tokens=16)
    return T.JanusConfig(**parts, image_token_id=tokens.image_token_id), processor


def lighton_ocr():
    tokens = tokenizer_with(image_token="[IMG]", image_break_token="[IMG_BREAK]", image_end_token="[IMG_END]")
    images = T.PixtralImageProcessor(size={"longest_edge": 84}, patch_size=14)
    text, tower = {**TEXT, "model_type": "qwen3", "head_dim": 16}, {**TOWER, "image_size": 84, "patch_size": 14}
    config = T.LightOnOcrConfig(text_config=text, vision_config=tower, image_token_id=tokens.image_token_id)
    return config, T.LightOnOcrProcessor(images, tokens, 14, 2, _template("[IMG]"))


def ovis2():
    marks = [f"<IMG_{name}>" for name in ("START", "GRID", "COL", "ROW", "END")]
    tokens = tokenizer_with("<image>", "<IMG_ATOM>", *marks)
    ids = {"visual_indicator_token_ids": tokens.convert_tokens_to_ids(marks), **ids_of(tokens, image="<IMG_ATOM>")}
    parts = {"text_config": {**TEXT, "model_type": "qwen2"}, "vision_config": {**TILED, "vocab_size": 24}}
    processor = T.Ovis2Processor(T.Ovis2ImageProcessor(size=SQUARE), tokens, _template("<image>"), image_seq_length=16)
    return T.Ovis2Config(**parts, vocab_size=VOCABULARY, hidden_size=32, **ids), processor


def step3p7():
    tokens = tokenizer_with("<im_patch>", "<im_start>", "<im_end>", "<patch_start>", "<patch_end>", "<patch_newline>")
    text = {**TEXT, **WINDOWED, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    text.update(share_expert_dim=12, mlp_layer_types=["dense", "sparse"])
    tower = {**TOWER, "image_size": 112, "patch_size": 14}
    config = T.Step3p7Config(text_config=text, vision_config=tower, **ids_of(tokens, image="<im_patch>"))
    images = T.Step3p7ImageProcessor(size={"height": 112, "width": 112})
    return config, T.Step3p7Processor(images, tokens, _template("<im_patch>"))


def vipllava():
    images, text = T.CLIPImageProcessor(**CROPPED), {**TEXT, "model_type": "llama"}
    return _llava(T.VipLlavaConfig, T.LlavaProcessor, images, text, vision_feature_layers=[-2, -1])


def granite4_vision():
    tokens = tokenizer_with(image_token="<image>")
    images = T.LlavaNextImageProcessor(**CROPPED, **PINPOINTS)
    sampling = {"vision_feature_select_strategy": "full", "downsample_rate": "1/2"}
    querying = {"model_type": "blip_2_qformer", **TOWER, "encoder_hidden_size": 16, "cross_attention_frequency": 1}
    querying.update(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    parts = {"text_config": {**TEXT, "model_type": "granite4_vision_text"}, "vision_config": dict(SIGLIP)}
    parts.update(
        qformer_config=querying, deepstack_layer_map=[[-1, 0]], spatial_target_layers=[1], projector_dropout=0.0
    )
    config = T.Granite4VisionConfig(**parts, **sampling, **PINPOINTS, image_token_index=tokens.image_token_id)
    return config, T.Granite4VisionProcessor(images, tokens, 7, chat_template=_template("<image>"), **sampling)


def _llava_on_video(name, images, **others):
    tokens = tokenizer_with(image_token="<image>", video_token="<video>")
    parts = {"image_processor": images, "video_processor": getattr(T, f"{name}VideoProcessor")(**CROPPED)}
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1, "patch_size": 14}
    processor = getattr(T, f"{name}Processor")(
        tokenizer=tokens, chat_template=_template("<image>", "<video>"), **parts, **options
    )
    ids = {"image_token_index": tokens.image_token_id, "video_token_index": tokens.video_token_id}
    parts = {"text_config": {**TEXT, "model_type": "llama"}, "vision_config": dict(CLIP)}
    return getattr(T, f"{name}Config")(**parts, **ids, **others), processor


def llava_next_video():
    return _llava_on_video("LlavaNextVideo", T.LlavaNextImageProcessor(**CROPPED, **PINPOINTS), **PINPOINTS)


def video_llava():
    return _llava_on_video("VideoLlava", T.VideoLlavaImageProcessor(**CROPPED))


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
    "smolvlm": "shared",
    "paligemma": "packed",
    "llava_onevision": "packed",
    "llama4": "padded",
    "mllama": "padded",
}
"""For each architecture that the tests run, the fastest way to compute a batch that gives the right results."""


IN_RECIPES = {
    "google/gemma-4-E2B-it": "gemma4",
    "OpenGVLab/InternVL3-2B-hf": "internvl",
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": "smolvlm",
}
"""The architecture of each model that a recipe trains through `auto_ext`."""
ARCHITECTURES = sorted(name for name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if name in globals())
"""All that have a miniature, under transformers' names. `python -m tests.sweep` runs them."""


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
