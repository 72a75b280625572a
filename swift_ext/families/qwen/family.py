"""The Qwen families. Each is opt-in, beside the model type that ms-swift has for it."""

from __future__ import annotations

from dataclasses import replace

from swift_ext.families.chatml import CHATML, IMAGE_TEXT, SYSTEM
from swift_ext.families.qwen import miniature, model
from swift_ext.families.qwen.prepare import QwenPreparer, TimestampPreparer
from swift_ext.families.spec import BoxFormat, ChatFormat, Family

BOX_FORMATS = {
    "legacy": BoxFormat("<|object_ref_start|>{name}<|object_ref_end|>", "<|box_start|>{points}<|box_end|>"),
    "new": BoxFormat("{name}", "[{numbers}]"),
}

QWEN2_5_VL = Family(
    name="qwen2_5_vl_ext",
    hub_id="Qwen/Qwen2.5-VL-7B-Instruct",
    builtin_type="qwen2_5_vl",
    model=model.Qwen2_5_VLForConditionalGeneration,
    preparer=QwenPreparer,
    prompt=replace(CHATML, default_system=SYSTEM),
    miniature=miniature.qwen2_5_vl,
    chat_format=ChatFormat(server_system=SYSTEM),
    norm_bbox="none",
    image_text=IMAGE_TEXT,
    box_formats=BOX_FORMATS,
)

QWEN3_VL = Family(
    name="qwen3_vl_ext",
    hub_id="Qwen/Qwen3-VL-8B-Instruct",
    builtin_type="qwen3_vl",
    model=model.Qwen3VLForConditionalGeneration,
    preparer=TimestampPreparer,
    prompt=CHATML,
    miniature=miniature.qwen3_vl,
    chat_format=ChatFormat(before_calls="\n"),
    trims_tools=True,
    image_text=IMAGE_TEXT,
    box_formats=BOX_FORMATS,
)

QWEN3_5 = Family(
    name="qwen3_5_ext",
    hub_id="Qwen/Qwen3.5-9B",
    builtin_type="qwen3_5",
    model=model.Qwen3_5ForConditionalGeneration,
    preparer=TimestampPreparer,
    prompt=replace(CHATML, agent_template="qwen3_5"),
    miniature=miniature.qwen3_5,
    chat_format=ChatFormat(
        trims_turns=True,
        thinks=True,
        has_switch=True,
        drops_reasoning=True,
        blocks_every_step=True,
        python_literals=True,
    ),
    image_text=IMAGE_TEXT,
    box_formats=BOX_FORMATS,
)

QWEN3_VL_MOE = replace(
    QWEN3_VL,
    name="qwen3_vl_moe_ext",
    hub_id="Qwen/Qwen3-VL-30B-A3B-Instruct",
    builtin_type="qwen3_vl_moe",
    model=model.Qwen3VLMoeForConditionalGeneration,
    miniature=miniature.qwen3_vl_moe,
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    name="qwen3_5_moe_ext",
    hub_id="Qwen/Qwen3.5-35B-A3B",
    builtin_type="qwen3_5_moe",
    model=model.Qwen3_5MoeForConditionalGeneration,
    miniature=miniature.qwen3_5_moe,
)
