"""The files that `--json` and `--report` name."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass

from swift_ext.errors import SetupError
from swift_ext.outputs import Inputs, OutputFile


@dataclass(frozen=True)
class ReportFiles:
    json: OutputFile | None
    page: OutputFile | None

    @classmethod
    def claim(cls, options: argparse.Namespace, inputs: Sequence[str]) -> ReportFiles:
        """Check the command's `--json` and `--report` before its work starts."""
        if options.json and options.report and os.path.realpath(options.json) == os.path.realpath(options.report):
            raise SetupError("--json and --report name the same file.")
        json = page = None
        if options.json:
            json = OutputFile.claim(options.json, inputs, overwrite=options.overwrite, is_report=True)
        if options.report:
            page = OutputFile.claim(options.report, inputs, overwrite=options.overwrite, is_report=True)
        return cls(json, page)

    def spare(self, inputs: Inputs) -> None:
        """Refuse the inputs that only the rows name. Without `--overwrite` none is in danger, so none is looked at."""
        replacing = [file for file in (self.json, self.page) if file and file.overwrite and file.path.exists()]
        names = set(inputs) if replacing else set()
        for file in replacing:
            file.spare(names)
