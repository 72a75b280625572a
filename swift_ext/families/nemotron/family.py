"""The two Nemotron families."""

from __future__ import annotations

from swift_ext.families.nemotron import miniature
from swift_ext.families.nemotron.model import Llama_Nemotron_Nano_VL, LlamaNemotronVLModel
from swift_ext.families.nemotron.prepare import EmbedPreparer, NanoPreparer
from swift_ext.families.spec import ChatFormat, Family, PromptFormat

PAD = "<|finetune_right_pad_id|>"


def _header(role: str) -> str:
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


NEMOTRON_NANO_VL = Family(
    name="nemotron_nano_vl",
    hub_id="nvidia/Llama-3.1-Nemotron-Nano-VL-8B-V1",
    model=Llama_Nemotron_Nano_VL,
    preparer=NanoPreparer,
    prompt=PromptFormat(
        prefix=["<|begin_of_text|>"],
        prompt=[_header("user") + "{{QUERY}}<|eot_id|>" + _header("assistant")],
        chat_sep=["<|eot_id|>"],
        suffix=["<|eot_id|>"],
        system_prefix=["<|begin_of_text|>" + _header("system") + "{{SYSTEM}}<|eot_id|>"],
        agent_template="hermes",
    ),
    miniature=miniature.nano_files,
    chat_format=ChatFormat(trims_turns=True),
    pad_token=PAD,
    # They have another decoder and another prompt.
    look_alikes={
        "NemotronH_Nano_VL_V2": "Nemotron Nano V2 12B VL",
        "NemotronH_Nano_Omni_Reasoning_V3": "Nemotron 3 Nano Omni",
        "NemotronH_Omni_Reasoning_V3": "Nemotron 3 Nano Omni",
    },
)

NEMOTRON_EMBED_VL = Family(
    name="nemotron_embed_vl",
    hub_id="nvidia/llama-nemotron-embed-vl-1b-v2",
    model=LlamaNemotronVLModel,
    preparer=EmbedPreparer,
    prompt=PromptFormat(prefix=["<|begin_of_text|>"], prompt=["{{QUERY}}"], chat_sep=None, suffix=[]),
    miniature=miniature.embedder_files,
    task="embedding",
    pad_token=PAD,
)
