"""The flags about rows whose defaults differ from ms-swift's, so that no row is lost or cut unasked."""

from __future__ import annotations

import math

from swift.arguments import BaseArguments, RLHFArguments, SftArguments

from swift_ext.bridge.given import was_given
from swift_ext.errors import SetupError


def set_row_defaults(args: BaseArguments) -> None:
    """Give our default to each of these flags that the user has left out."""
    # `--load_data_args` has just brought back a checkpoint's own choices.
    restored = args.load_data_args and args.ckpt_dir
    trains = isinstance(args, SftArguments)
    if (trains or getattr(args, "to_cached_dataset", False)) and not (restored or was_given(args, "strict")):
        args.strict = True
    if trains and args.strict and args.lazy_tokenize is None:
        # A row that would stop the job then does so before the first step, and not hours into the run.
        args.lazy_tokenize = False
    if isinstance(args, RLHFArguments) and args.rlhf_type == "grpo" and not was_given(args, "truncation_strategy"):
        args.truncation_strategy = "delete"
    if args.interleave_prob is not None:
        _check_probabilities(args.interleave_prob, len(args.dataset))
        if not (restored or was_given(args, "stopping_strategy")):
            args.stopping_strategy = "all_exhausted"


def _check_probabilities(given: list[float], datasets: int) -> None:
    """A dataset that is never drawn would never be exhausted either."""
    if len(given) != datasets or not all(each > 0 for each in given) or not math.isclose(sum(given), 1, abs_tol=1e-8):
        raise SetupError(
            f"--interleave_prob is {' '.join(map(str, given))}. "
            f"Give a number above 0 for each of the {datasets} in --dataset, so that they add up to 1."
        )
