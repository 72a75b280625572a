"""The three Qwen families. Each is opt-in, beside the model type that ms-swift has for it."""

from __future__ import annotations

from dataclasses import replace

from swift_ext.errors import SetupError
from swift_ext.families.chatml import CHATML, SYSTEM
from swift_ext.families.qwen import miniature, model
from swift_ext.families.qwen.prepare import QwenPreparer, TimestampPreparer
from swift_ext.families.spec import BoxFormat, Family
from swift_ext.settings import Settings

BOX_FORMATS = {
    "legacy": BoxFormat("<|object_ref_start|>{name}<|object_ref_end|>", "<|box_start|>{points}<|box_end|>"),
    "new": BoxFormat("{name}", "[{numbers}]"),
}


def box_format(settings: Settings) -> BoxFormat:
    """The format that ms-swift's variable chooses."""
    name = settings.text("QWENVL_BBOX_FORMAT") or "legacy"
    if name not in BOX_FORMATS:
        raise SetupError(f"QWENVL_BBOX_FORMAT must be {' or '.join(BOX_FORMATS)}, but is {name!r}.")
    return BOX_FORMATS[name]


def space_reasoning(reply: str) -> str:
    """A reply with the line breaks that Qwen3.5's chat template puts around its reasoning."""
    before, closed, answer = reply.partition("</think>")
    if not closed or not before.startswith("<think>"):
        return reply
    return "<think>\n{}\n</think>\n\n{}".format(before.removeprefix("<think>").strip(), answer.lstrip("\n"))


QWEN2_5_VL = Family(
    name="qwen2_5_vl_ext",
    hub_id="Qwen/Qwen2.5-VL-7B-Instruct",
    beside="qwen2_5_vl",
    model=model.Qwen2_5_VLForConditionalGeneration,
    preparer=QwenPreparer,
    prompt=replace(CHATML, default_system=SYSTEM),
    miniature=miniature.qwen2_5_vl,
    server_system=SYSTEM,
    norm_bbox="none",
    box_format=box_format,
)

QWEN3_VL = Family(
    name="qwen3_vl_ext",
    hub_id="Qwen/Qwen3-VL-8B-Instruct",
    beside="qwen3_vl",
    model=model.Qwen3VLForConditionalGeneration,
    preparer=TimestampPreparer,
    prompt=replace(CHATML, thinking_prefix="<think>\n"),
    miniature=miniature.qwen3_vl,
    trims_tools=True,
    box_format=box_format,
    look_alikes={"Qwen3VLMoeForConditionalGeneration": "a mixture-of-experts Qwen3-VL"},
)

QWEN3_5 = Family(
    name="qwen3_5_ext",
    hub_id="Qwen/Qwen3.5-9B",
    beside="qwen3_5",
    model=model.Qwen3_5ForConditionalGeneration,
    preparer=TimestampPreparer,
    prompt=replace(
        CHATML,
        agent_template="qwen3_5",
        is_thinking=True,
        thinking_prefix="<think>\n",
        non_thinking_prefix="<think>\n\n</think>\n\n",
    ),
    miniature=miniature.qwen3_5,
    trims_turns=True,
    tidy_reply=space_reasoning,
    box_format=box_format,
    look_alikes={"Qwen3_5MoeForConditionalGeneration": "a mixture-of-experts Qwen3.5"},
)
