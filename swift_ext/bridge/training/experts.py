"""The flags of a job on a mixture of experts."""

from __future__ import annotations

from swift.arguments import BaseArguments, RLHFArguments, SftArguments
from swift.utils import json_parse_to_dict

from swift_ext.bridge.job import needs_full_logits
from swift_ext.errors import SetupError


def use_non_reentrant_checkpoints(args: SftArguments, reason: str) -> None:
    """ms-swift would choose the reentrant kind, except under plain DDP. `reason` says what that would lose."""
    options = json_parse_to_dict(args.gradient_checkpointing_kwargs) or {}
    if options.get("use_reentrant"):
        raise SetupError(f"use_reentrant in --gradient_checkpointing_kwargs is not supported {reason}. Leave it out.")
    args.gradient_checkpointing_kwargs = {**options, "use_reentrant": False}


def check_experts(args: BaseArguments) -> None:
    """Refuse what would be ignored or has never been run, and let the routers' loss have a gradient."""
    if getattr(args, "use_vllm", False) or getattr(args, "infer_backend", None) == "vllm":
        raise SetupError(
            f"vLLM is not supported for {args.model_type}. Run the job without it, or merge with "
            "`swift-ext export --merge_lora true` and serve the result with vLLM itself."
        )
    if not isinstance(args, SftArguments):
        return
    if args.target_parameters and args.lora_dropout:
        raise SetupError("peft puts LoRA on experts only without dropout. Add --lora_dropout 0.")
    if not args.router_aux_loss_coef:
        return
    if isinstance(args, RLHFArguments) or needs_full_logits(args):
        raise SetupError(
            f"--router_aux_loss_coef works for {args.model_type} only in `sft` and `pt`, with their usual loss. "
            "Run the job without it."
        )
    use_non_reentrant_checkpoints(args, "with --router_aux_loss_coef, whose gradient it loses")
