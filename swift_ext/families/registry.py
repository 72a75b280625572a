"""Every family that the plugin registers, and look-alikes that it refuses."""

from __future__ import annotations

from swift_ext.families.keye.family import KEYE_VL, KEYE_VL_1_5
from swift_ext.families.nemotron.family import NEMOTRON_EMBED_VL, NEMOTRON_NANO_VL

FAMILIES = {family.name: family for family in (KEYE_VL, KEYE_VL_1_5, NEMOTRON_NANO_VL, NEMOTRON_EMBED_VL)}

LOOK_ALIKES = {
    "NemotronH_Nano_VL_V2": "Nemotron Nano V2 12B VL",
    "NemotronH_Nano_Omni_Reasoning_V3": "Nemotron 3 Nano Omni",
    "NemotronH_Omni_Reasoning_V3": "Nemotron 3 Nano Omni",
}
"""By architecture. They have another decoder and another prompt than Nemotron Nano VL 8B."""
