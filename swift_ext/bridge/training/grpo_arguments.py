"""GRPO's start-up checks, which run before any weights are loaded."""

from __future__ import annotations

import logging

import torch
from swift.arguments import RLHFArguments
from swift.rewards import orms

from swift_ext import metrics
from swift_ext.bridge.given import was_given
from swift_ext.errors import SetupError

logger = logging.getLogger("swift_ext")


def check_grpo(args: RLHFArguments) -> None:
    """Refuse by name what GRPO cannot do for our models, and warn of sampling that the loss does not assume."""
    refused = {
        "--streaming": (args.streaming, "Rows are planned before the first step."),
        "--packing": (args.packing, "Set SWIFT_EXT_SHARE_PREFIX=8 or --padding_free true to train without padding."),
        "--chord_sft_dataset": (args.chord_sft_dataset, "Run the supervised rows as a stage of their own."),
        "--neftune_noise_alpha": (args.neftune_noise_alpha, "The policy that is scored must be the one that sampled."),
        "--temperature 0": (not args.temperature, "A group's completions would all be the same."),
    }
    if not args.use_vllm:
        uneven = "Ranks would gather weights module by module, while each generates from media of its own."
        refused |= {
            "--ds3_gather_for_generation false": (not args.ds3_gather_for_generation, uneven),
            "--fsdp without --use_vllm": (args.fsdp, f"{uneven} Use --deepspeed zero3."),
            "--structured_outputs_regex without --use_vllm": (args.structured_outputs_regex, "Only vLLM applies it."),
        }
    for name, (asked, reason) in refused.items():
        if asked:
            raise SetupError(f"{name} is not supported in GRPO. {reason}")
    known = [*metrics.names(), *orms]
    if unknown := [name for name in args.reward_funcs if isinstance(name, str) and name not in known]:
        raise SetupError(
            f"There is no reward {unknown[0]!r}. Choose from {', '.join(known)}, or add your own to "
            "swift.rewards.orms in a file given to --external_plugins."
        )
    narrowing = {
        "--top_k": (args.top_k or 0) > 0,
        "--top_p": args.top_p not in (None, 1),
        "--min_p": args.min_p,
        "--repetition_penalty": args.repetition_penalty not in (None, 1),
    }
    if given := [name for name, holds in narrowing.items() if holds]:
        logger.warning(
            "With %s, completions come from another distribution than the loss assumes.", " and ".join(given)
        )


def leave_room_beside_vllm(args: RLHFArguments) -> None:
    """By ms-swift's defaults a colocated vLLM keeps 90% of the card, and the trainer would run out of memory."""
    if not args.use_vllm or args.vllm_mode == "server" or not torch.cuda.is_available():
        return
    defaults: dict[str, float] = {"vllm_gpu_memory_utilization": 0.5, "sleep_level": 1}
    if args.max_length and not args.multi_turn_scheduler:
        # vLLM refuses to start unless it has room for one sequence of the model's whole context.
        defaults["vllm_max_model_len"] = args.max_length + args.max_completion_length
    for name, value in defaults.items():
        if not was_given(args, name):
            setattr(args, name, value)
            logger.info("--%s is %s, so that the trainer has room beside vLLM.", name, value)
