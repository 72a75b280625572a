"""Fits a training job to the machine's cards, or stops it where torch cannot use them."""

from __future__ import annotations

import logging
import os
import re
import subprocess

import torch
from swift.arguments import SftArguments

from swift_ext.errors import SetupError

logger = logging.getLogger("swift_ext")

OTHER_BUILD = "install a build of torch for this card and driver (https://pytorch.org/get-started/locally)"
ON_CPU = "To train on the CPU, give --use_cpu true."


def require_usable_card() -> None:
    """Stop if there is an NVIDIA card that torch cannot use. A card that the user hides does not count."""
    if torch.cuda.is_available():
        _require_kernels()
        return
    if torch.accelerator.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    if not (card := _listed_card()):
        return
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} is built without CUDA. To use the card, {OTHER_BUILD}"
    else:
        cause = (
            f"torch {torch.__version__} is built for CUDA {torch.version.cuda} and cannot start it. Update the driver "
            f"until `nvidia-smi` shows that version of CUDA, or {OTHER_BUILD}"
        )
    raise SetupError(f"This machine has a GPU ({card}), but {cause}. {ON_CPU}")


def _listed_card() -> str:
    """The first card and its driver, as the driver's own tool names them. Empty if there is none."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    if "mismatch" in listing.stdout:
        return "whose driver has been updated, and needs a reboot"
    return "" if listing.returncode else listing.stdout.partition("\n")[0].replace(", ", ", driver ")


def _require_kernels() -> None:
    built = [int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability()
    if built and 10 * major + minor < min(built):
        raise SetupError(
            f"The {torch.cuda.get_device_name()} has compute capability {major}.{minor}, and torch {torch.__version__} "
            f"needs {min(built) / 10:.1f}. To use the card, {OTHER_BUILD}. {ON_CPU}"
        )


def avoid_emulated_bfloat16(args: SftArguments) -> None:
    """Use float16 on a card such as the T4, where torch claims bfloat16 but has no fast kernel for it."""
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return
    if args.torch_dtype != torch.bfloat16 and not args.bf16:
        return
    logger.warning(
        "The %s has no bfloat16, so the job computes in float16. If the model overflows in that, as skipped steps "
        "would show, give --torch_dtype float32 --fp16 false --bf16 false.",
        torch.cuda.get_device_name(),
    )
    if args.torch_dtype == torch.bfloat16:
        args.torch_dtype = args.model_info.torch_dtype = torch.float16
    args.fp16, args.bf16 = True, False
    # ms-swift would compute a 4-bit layer in float32.
    if args.bnb_4bit_compute_dtype in (None, "bfloat16"):
        args.bnb_4bit_compute_dtype = "float16"
    if args.bnb_4bit_quant_storage == "bfloat16":
        args.bnb_4bit_quant_storage = "float16"


def warn_of_idle_cards(args: SftArguments) -> None:
    """One process spreads the layers over all the cards that it sees, unless `--device_map` says otherwise."""
    cards = torch.cuda.device_count()
    if cards > 1 and args.global_world_size == 1 and not args.device_map:
        logger.warning(
            "One process sees %d GPUs, so each gets some of the layers and they take turns. If the model fits on one, "
            "set NPROC_PER_NODE=%d to use all at once, or CUDA_VISIBLE_DEVICES=0 to use one.",
            cards,
            cards,
        )
