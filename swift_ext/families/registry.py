"""Every family that the plugin registers. This is the only shared file that names one."""

from __future__ import annotations

from swift_ext.families.auto.family import AUTO
from swift_ext.families.keye.family import KEYE_VL, KEYE_VL_1_5
from swift_ext.families.nemotron.family import NEMOTRON_EMBED_VL, NEMOTRON_NANO_VL
from swift_ext.families.qwen.family import QWEN2_5_VL, QWEN3_5, QWEN3_5_MOE, QWEN3_VL, QWEN3_VL_MOE
from swift_ext.families.smolvlm.family import SMOLVLM

FAMILIES = {
    family.name: family
    for family in (
        KEYE_VL,
        KEYE_VL_1_5,
        NEMOTRON_NANO_VL,
        NEMOTRON_EMBED_VL,
        SMOLVLM,
        QWEN2_5_VL,
        QWEN3_VL,
        QWEN3_5,
        QWEN3_VL_MOE,
        QWEN3_5_MOE,
    )
}
MODEL_TYPES = {**FAMILIES, AUTO.name: AUTO}
"""The families that are written by hand, and the type that takes any other model."""
