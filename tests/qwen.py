"""A row as the publisher's own code prepares it: qwen-vl-utils for clips, then transformers' processor."""

import re
from functools import cache
from itertools import groupby

import torch
import transformers
from PIL import Image
from qwen_vl_utils import fetch_video, smart_resize
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import pil_to_tensor, resize

from tests.support import QWEN, checkpoint

QWEN2_5, QWEN3, QWEN3_5 = QWEN
VIDEO_TOKENS = {"VIDEO_MIN_TOKEN_NUM": 4, "VIDEO_MAX_TOKEN_NUM": 12}
NO_THINKING = "<think>\n\n</think>\n\n"


@cache
def theirs(family):
    """transformers' model and processor. Images are resized by Pillow, as in qwen-vl-utils and ms-swift."""
    folder = checkpoint(family)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return transformers.AutoModelForImageTextToText.from_pretrained(folder), processor


def prompt_text(family, messages):
    """What the publisher's chat template writes, up to the last reply's end-of-turn token or its opening."""
    turns = [(turn["role"], turn["content"]) for turn in messages]
    if family == QWEN2_5 and turns[0][0] != "system":
        turns.insert(0, ("system", "You are a helpful assistant."))
    reply = turns.pop()[1] + "<|im_end|>" if turns[-1][0] == "assistant" else ""
    text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    text += "<|im_start|>assistant\n" + (NO_THINKING if family == QWEN3_5 else "") + reply
    text = re.sub("<(image|video)>", r"<|vision_start|><|\1_pad|><|vision_end|>", text)
    # transformers 5.19 keeps these markers around a Qwen3 clip. We follow the publisher, and 4.57, 5.2 and 5.27.
    return text if family == QWEN2_5 else text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")


def their_clip(clip, patch):
    """Frames, their metadata and their rate, under `VIDEO_TOKENS`."""
    least, most = (count * (2 * patch) ** 2 for count in VIDEO_TOKENS.values())
    options = {"video": clip, "min_pixels": least, "max_pixels": most}
    (frames, metadata), rate = fetch_video(options, patch, return_video_sample_fps=True, return_video_metadata=True)
    if isinstance(clip, list):
        # The released qwen-vl-utils resizes listed frames twice by mistake. We resize once, as transformers does.
        stored = torch.stack([pil_to_tensor(Image.open(clip[min(i, len(clip) - 1)])) for i in range(len(frames))])
        size = smart_resize(*stored.shape[2:], 2 * patch, least, most)
        frames = resize(stored, size, InterpolationMode.BICUBIC, antialias=True)
    return frames.to(torch.uint8), metadata, rate


def their_inputs(family, row):
    """The keyword arguments of transformers' model, with positions."""
    model, processor = theirs(family)
    options = {"images": [Image.open(path) for path in row.get("images", ())] or None}
    if clips := [their_clip(clip, processor.image_processor.patch_size) for clip in row.get("videos", ())]:
        frames, metadata, rates = map(list, zip(*clips, strict=True))
        options.update(videos=frames, videos_kwargs={"do_resize": False, "do_sample_frames": False})
        options["videos_kwargs"]["video_metadata"] = metadata
    inputs = dict(processor(text=prompt_text(family, row["messages"]), return_tensors="pt", **options))
    if clips and family == QWEN2_5:
        inputs["second_per_grid_ts"] = torch.tensor([2 / rate for rate in rates])
    positions = model.model.get_rope_index(**inputs)[0]
    if family == QWEN2_5:
        positions = _from_the_largest(positions, inputs["mm_token_type_ids"][0].tolist())
    return {**inputs, "position_ids": positions}


def _from_the_largest(positions, kinds):
    """transformers 5.19 goes on from inside a long clip's times. We follow vLLM, and transformers 4.57 and 5.27."""
    parts = []
    for part in positions.split([len(list(run)) for _, run in groupby(kinds)], dim=-1):
        parts.append(part - part.min() + (parts[-1].max() + 1 if parts else 0))
    return torch.cat(parts, dim=-1)
