"""Lets a version of vLLM that was not tested serve a family only once a trial has shown that it serves as trained."""

from __future__ import annotations

import logging
import os
import subprocess
from contextlib import suppress
from importlib import metadata

from swift_ext import settings
from swift_ext.errors import SetupError
from swift_ext.launch import PYTHON_MODULE
from swift_ext.vllm import TESTED_VERSION, untested_version

logger = logging.getLogger("swift_ext")

TRIAL_SECONDS = 900
OF_RANKS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NPROC_PER_NODE")

_passed: set[str] = set()


def require_trust(family: str) -> None:
    """Raise a `SetupError` unless this vLLM was tested, or has passed the trial for `family`. A pass is remembered."""
    version = untested_version()
    if version is None or family in _passed or settings.is_vllm_trial():
        return
    versions = "-".join([version, *map(metadata.version, ("swift-ext", "torch", "transformers"))])
    record = settings.Settings.current().cache_home / "vllm" / f"{family}-{versions}"
    if not record.exists():
        logger.warning(
            "swift_ext was tested on vLLM %s, so it first tries vLLM %s on a miniature.", TESTED_VERSION, version
        )
        if fault := _trial(family):
            raise SetupError(
                f"vLLM {version} does not serve {family} as trained: {fault} "
                f"Install vllm=={TESTED_VERSION}, or use `swift-ext deploy --infer_backend transformers`."
            )
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    _passed.add(family)


def _trial(family: str) -> str:
    """What went wrong, if anything. It runs in a process of its own, which gives back all the memory that it took."""
    left_out = (*OF_RANKS, *settings.LIMIT_VARIABLES, "LLAMA_CPP_LAYOUT")
    environment = {name: value for name, value in os.environ.items() if name not in left_out}
    environment.update(SWIFT_EXT_VLLM_TRIAL="1")
    command = [*PYTHON_MODULE, "swift_ext.demo.vllm_trial", family]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it has not answered one prompt in {TRIAL_SECONDS} seconds."
    if not done.returncode:
        return ""
    lines = done.stderr.strip().splitlines() or [f"The trial ended with status {done.returncode}."]
    return next((line for line in reversed(lines) if "Error" in line), lines[-1])[:500]
