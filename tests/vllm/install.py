"""Builds the environment for tests/vllm: `python tests/vllm/install.py FOLDER`, run by the main environment's Python.

It sees the main environment's packages and changes none of them. On top come vLLM's own wheel, without its torch and
GPU requirements, and an entry point for the stand-in kernels in kernels.py.
"""

import re
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

VLLM = "vllm==0.36.0"
TESTED = ("torch", "torchvision", "transformers", "tokenizers", "huggingface_hub", "numpy")
"""These stay the main environment's, whatever vLLM asks for."""
UNUSED = re.compile(
    r"torch|nvidia|nvtx|flashinfer|tilelang|pynvvideo|.*-kernels|tokenspeed|fastsafetensors|instanttensor|numba"
    r"|opentelemetry-(sdk|exporter)",
    re.IGNORECASE,
)
WITHOUT_REQUIREMENTS = "mistral_common"
"""vLLM imports it for every model, and it asks for an older numpy."""
OF_EXTRAS = ["python-multipart", "uvloop", "pydantic-extra-types[pycountry]"]
"""What vLLM needs of the extras and requirements that are left out."""


def main(folder: Path) -> None:
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    checkout = Path(__file__).resolve().parents[2]
    (packages / "main.pth").write_text(f"{checkout}\nimport site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")

    def pip(*arguments: str) -> None:
        flags = ["--quiet", "--no-compile", "--no-warn-conflicts", "--disable-pip-version-check"]
        subprocess.run([folder / "bin" / "python", "-m", "pip", "install", *flags, *arguments], check=True)

    pip("--no-deps", VLLM)
    declared = map(Requirement, next(iter(metadata.distributions(name="vllm", path=[str(packages)]))).requires)
    wanted = {
        each.name: f"{each.name}{each.specifier}"
        for each in declared
        if (not each.marker or each.marker.evaluate({"extra": ""}))
        and each.name not in TESTED
        and not UNUSED.match(each.name)
    }
    pip("--no-deps", wanted.pop(WITHOUT_REQUIREMENTS))
    pip(*wanted.values(), *OF_EXTRAS, *(f"{name}=={metadata.version(name)}" for name in TESTED))

    kernels = packages / "cpu_kernels-0.dist-info"
    kernels.mkdir(exist_ok=True)
    (kernels / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu_kernels\nVersion: 0\n")
    (kernels / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu_kernels = tests.vllm.kernels:install\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
