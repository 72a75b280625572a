"""llama.cpp's own converter and quantiser, from the folder that the user names."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from swift_ext.errors import SetupError

CONVERTER = "convert_hf_to_gguf.py"
OF_CONVERTER = ("F32", "F16", "BF16", "Q8_0")
"""The types that it writes by itself."""
OF_QUANTISER = (
    *("Q2_K", "Q3_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_0", "Q4_1", "Q4_K", "Q4_K_S", "Q4_K_M"),
    *("Q5_0", "Q5_1", "Q5_K", "Q5_K_S", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS"),
)


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    weight_type: str
    quantiser: str | None

    @classmethod
    def find(cls, folder: Path, weight_type: str) -> LlamaCpp:
        """Raises a `SetupError` if a program that `weight_type` takes is missing."""
        weight_type = weight_type.upper()
        if weight_type not in (*OF_CONVERTER, *OF_QUANTISER):
            raise SetupError(f"--quantize {weight_type} is none of {', '.join((*OF_CONVERTER, *OF_QUANTISER))}.")
        if not (folder / CONVERTER).is_file():
            raise SetupError(
                f"{folder.absolute()} has no {CONVERTER}. Give --llama_cpp a folder with llama.cpp's source, such as a "
                "clone of https://github.com/ggml-org/llama.cpp. Its packages of programs come without the converter."
            )
        quantiser = None
        if weight_type in OF_QUANTISER:
            places = [folder / "build" / "bin", folder / "bin", folder, *os.get_exec_path()]
            if not (quantiser := shutil.which("llama-quantize", path=os.pathsep.join(map(str, places)))):
                raise SetupError(
                    f"{weight_type} takes llama-quantize, which is neither built in {folder} nor on the PATH. "
                    "Install llama.cpp's programs, or use --quantize Q8_0."
                )
        return cls(folder.absolute() / CONVERTER, weight_type, quantiser)

    def convert(self, checkpoint: Path, model: Path, projector: Path) -> None:
        """Write the decoder to `model`, and the tower with its projector, never quantised, to `projector`."""
        unquantised = checkpoint / "f16.gguf"
        converter = [sys.executable, str(self.converter), str(checkpoint), "--outtype"]
        if self.quantiser:
            run("llama.cpp's converter", [*converter, "f16", "--outfile", str(unquantised)])
            run("llama-quantize", [self.quantiser, str(unquantised), str(model), self.weight_type])
        else:
            run("llama.cpp's converter", [*converter, self.weight_type.lower(), "--outfile", str(model)])
        tower_type = "f32" if self.weight_type == "F32" else "f16"
        run("llama.cpp's converter", [*converter, tower_type, "--mmproj", "--outfile", str(projector)])
        if missing := [path.name for path in (model, projector) if not path.is_file()]:
            raise SetupError(f"{self.converter} has ended without writing {missing[0]}. Try a newer llama.cpp.")


def run(name: str, command: Sequence[str]) -> None:
    """Run one step. Its output is shown only if it fails."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        last_lines = "\n".join(done.stdout.strip().splitlines()[-8:])
        remedy = "If it does not know the model or its tokenizer, try a newer llama.cpp. " * ("llama" in name)
        raise SetupError(f"{name} has failed, and nothing is written. {remedy}It ended with:\n{last_lines}")
