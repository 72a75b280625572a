"""What swift_ext registers for SmolVLM."""

from __future__ import annotations

from swift_ext.families.smolvlm import miniature
from swift_ext.families.smolvlm.model import Idefics3ForConditionalGeneration
from swift_ext.families.smolvlm.prepare import SmolVLMPreparer
from swift_ext.families.spec import ChatFormat, Family, PromptFormat
from swift_ext.json_files import JsonObject

IDEFICS3_8B_IMAGE_TOKEN = 128257


def is_smolvlm(config: JsonObject) -> bool:
    """Whether a config.json is SmolVLM's. Idefics3-8B has the same architecture, but Llama 3's vocabulary."""
    image_token = config.get("image_token_id", IDEFICS3_8B_IMAGE_TOKEN)
    return config.get("model_type") == "idefics3" and image_token != IDEFICS3_8B_IMAGE_TOKEN


SMOLVLM = Family(
    name="smolvlm",
    hub_id="HuggingFaceTB/SmolVLM-256M-Instruct",
    model=Idefics3ForConditionalGeneration,
    preparer=SmolVLMPreparer,
    prompt=PromptFormat(
        prefix=["<|im_start|>"],
        prompt=["User:{{QUERY}}<end_of_utterance>\nAssistant:"],
        chat_sep=["<end_of_utterance>\n"],
        # Generation stops at the end-of-turn token, so the newline after the last one is not taught.
        suffix=["<end_of_utterance>"],
        system_prefix=["<|im_start|>System:{{SYSTEM}}<end_of_utterance>\n"],
        agent_template="hermes",
    ),
    miniature=miniature.files,
    chat_format=ChatFormat(thinking_prefix=" <think>\n"),
    spaces_turns=True,
    # ms-swift's own `idefics3` keeps the architecture, and with it Idefics3-8B.
    claims_architecture=False,
    recognises=is_smolvlm,
)
