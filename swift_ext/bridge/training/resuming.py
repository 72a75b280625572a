"""Refuses a resume that would skip some rows and repeat others."""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace

from swift.arguments import SftArguments

from swift_ext.bridge.training.costs import accumulation
from swift_ext.errors import SetupError
from swift_ext.json_files import optional_json

FILLING_A_STEP = ("packing", "packing_length", "num_generations")


def require_same_steps(args: SftArguments, checkpoint: str) -> None:
    """For a run that finds its place in the data by its count of steps, each of which must hold what it held."""
    saved = optional_json(Path(checkpoint, "args.json"))
    if "global_world_size" not in saved:
        return
    now = _step(args)
    before = _step(SimpleNamespace(**saved))
    changes = [f"{name} from {was} to {now[name]}" for name, was in before.items() if was != now[name]]
    if changes:
        raise SetupError(
            f"{checkpoint} records only how many steps it has trained, and a step has changed: {', '.join(changes)}. "
            "Rows would be skipped or repeated. Restore that, or start the epoch again with --ignore_data_skip true."
        )


def _step(args: SftArguments) -> dict[str, object]:
    ranks = args.global_world_size
    size = ranks * args.per_device_train_batch_size * accumulation(args, ranks)
    step: dict[str, object] = {"ranks x batch size x accumulation": size}
    step.update({f"--{name}": getattr(args, name, None) for name in FILLING_A_STEP})
    return step
