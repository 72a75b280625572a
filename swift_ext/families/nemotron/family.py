"""The two Nemotron families."""

from __future__ import annotations

from swift_ext.families.nemotron.model import Llama_Nemotron_Nano_VL, LlamaNemotronVLModel
from swift_ext.families.nemotron.prepare import EmbedPreparer, NanoPreparer
from swift_ext.families.spec import Family, Prompt


def _header(role: str) -> str:
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


NEMOTRON_NANO_VL = Family(
    name="nemotron_nano_vl",
    hub_id="nvidia/Llama-3.1-Nemotron-Nano-VL-8B-V1",
    model=Llama_Nemotron_Nano_VL,
    preparer=NanoPreparer,
    prompt=Prompt(
        prefix=["<|begin_of_text|>"],
        prompt=[_header("user") + "{{QUERY}}<|eot_id|>" + _header("assistant")],
        chat_sep=["<|eot_id|>"],
        suffix=["<|eot_id|>"],
        system_prefix=["<|begin_of_text|>" + _header("system") + "{{SYSTEM}}<|eot_id|>"],
        agent_template="hermes",
    ),
    trims_turns=True,
)

NEMOTRON_EMBED_VL = Family(
    name="nemotron_embed_vl",
    hub_id="nvidia/llama-nemotron-embed-vl-1b-v2",
    model=LlamaNemotronVLModel,
    preparer=EmbedPreparer,
    prompt=Prompt(prefix=["<|begin_of_text|>"], prompt=["{{QUERY}}"], chat_sep=None, suffix=[]),
    task="embedding",
)
