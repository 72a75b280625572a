"""ms-swift's `swift` command, as `swift-ext` starts it. By itself it would print its command line, secrets and all."""

from __future__ import annotations

import io
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress

from swift_ext import redaction
from swift_ext.config import Config
from swift_ext.launch import PYTHON_MODULE, TRAINING_COMMANDS, remember_secrets

ENTRY = "swift_ext.bridge.entry"


class _RedactedOutput(io.TextIOBase):
    def write(self, text: str) -> int:
        with suppress(OSError):
            os.write(1, redaction.redact(text).encode(errors="backslashreplace"))
        return len(text)


def apply_config(words: Sequence[str]) -> list[str]:
    """Set the variables of the config that `words` start with, and return all the flags. ms-swift then parses none."""
    config = Config.of(words)
    environment = config.job_environment()
    os.environ.clear()
    os.environ.update(environment)
    return config.words


def main() -> None:
    """Run the command in `sys.argv`. The job is a child process, which writes to the real output."""
    remember_secrets(sys.argv[2:])
    redaction.redact_logs()
    sys.argv[2:] = apply_config(sys.argv[2:])
    # Otherwise torchrun would import from the working directory, which may be a downloaded checkpoint.
    os.environ["PYTHONSAFEPATH"] = "1"
    if not {"NPROC_PER_NODE", "NNODES"} & os.environ.keys() or sys.argv[1] in ("deploy", "export"):
        if sys.argv[1] in TRAINING_COMMANDS:
            _RedactedOutput().write(f"run sh: `swift {' '.join(sys.argv[1:])}`\n")  # For the run's log.
        # ms-swift's launcher would only start this one process too, but import torch first.
        sys.exit(subprocess.call([*PYTHON_MODULE, ENTRY, *sys.argv[1:]]))
    from swift.cli.main import cli_main

    # It takes the first word for itself.
    sys.argv.insert(1, command := sys.argv[1])
    with redirect_stdout(_RedactedOutput()):
        cli_main({command: ENTRY})


if __name__ == "__main__":
    main()
