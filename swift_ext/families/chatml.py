"""ChatML, the chat format of every family that has a Qwen decoder."""

from __future__ import annotations

from swift_ext.families.spec import PromptFormat

SYSTEM = "You are a helpful assistant."
IMAGE_TEXT = "<|vision_start|><|image_pad|><|vision_end|>"

CHATML = PromptFormat(
    prefix=[],
    prompt=["<|im_start|>user\n{{QUERY}}<|im_end|>\n<|im_start|>assistant\n"],
    chat_sep=["<|im_end|>\n"],
    # Generation stops at the end-of-turn token, so a newline after it is never produced and is not taught.
    suffix=["<|im_end|>"],
    system_prefix=["<|im_start|>system\n{{SYSTEM}}<|im_end|>\n"],
    stop_words=["<|endoftext|>"],
    agent_template="hermes",
)
