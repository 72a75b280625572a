"""The two Keye families."""

from __future__ import annotations

from dataclasses import replace

from swift_ext.families.chatml import CHATML, IMAGE_TEXT, SYSTEM
from swift_ext.families.keye import miniature
from swift_ext.families.keye.model import KeyeForConditionalGeneration, KeyeVL1_5ForConditionalGeneration
from swift_ext.families.keye.prepare import KeyePreparer
from swift_ext.families.keye.slow_fast import SlowFastPreparer
from swift_ext.families.spec import ChatFormat, Family

KEYE_VL = Family(
    name="keye_vl",
    hub_id="Kwai-Keye/Keye-VL-8B-Preview",
    model=KeyeForConditionalGeneration,
    preparer=KeyePreparer,
    prompt=CHATML,
    miniature=miniature.files,
    chat_format=ChatFormat(server_system=SYSTEM),
    image_text=IMAGE_TEXT,
)

KEYE_VL_1_5 = Family(
    name="keye_vl_1_5",
    hub_id="Kwai-Keye/Keye-VL-1_5-8B",
    model=KeyeVL1_5ForConditionalGeneration,
    preparer=SlowFastPreparer,
    prompt=replace(CHATML, default_system=SYSTEM),
    miniature=miniature.files,
    chat_format=ChatFormat(server_system=SYSTEM),
    image_text=IMAGE_TEXT,
)
