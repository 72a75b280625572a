"""Torch code that every family shares."""

import sys

import torch

# transformers imports flash-linear-attention if it is installed, which takes seconds and warns where there is no GPU.
if not torch.accelerator.device_count():
    sys.modules.setdefault("fla", None)  # type: ignore[arg-type]
