"""ms-swift's `swift` command, as `swift-ext` starts it. By itself it would print its command line, secrets and all."""

from __future__ import annotations

import io
import os
import sys
from contextlib import redirect_stdout

from swift.cli.main import cli_main

from swift_ext import redaction
from swift_ext.launch import remember_secrets


class _RedactedOutput(io.TextIOBase):
    def write(self, text: str) -> int:
        os.write(1, redaction.redact(text).encode(errors="backslashreplace"))
        return len(text)


def main() -> None:
    """Run the command in `sys.argv`. The job is a child process, which writes to the real output."""
    remember_secrets(sys.argv[2:])
    redaction.redact_logs()
    # Otherwise torchrun would import from the working directory, which may be a downloaded checkpoint.
    os.environ["PYTHONSAFEPATH"] = "1"
    with redirect_stdout(_RedactedOutput()):  # type: ignore[type-var]
        cli_main()


if __name__ == "__main__":
    main()
