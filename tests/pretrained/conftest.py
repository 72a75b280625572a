import os
import subprocess
import sys

import pytest
import torch

from swift_ext.families.registry import FAMILIES
from tests.support import SMOL

ONLINE = {"HF_HUB_OFFLINE": "0", "OMP_NUM_THREADS": str(os.cpu_count())}


def give_up(reason):
    """What cannot be downloaded skips a test, and fails it in CI."""
    (pytest.fail if os.environ.get("REQUIRE_DOWNLOADS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def weights():
    code = "import sys, huggingface_hub as hub; print(hub.snapshot_download(sys.argv[1], ignore_patterns='onnx/*'))"
    command = [sys.executable, "-c", code, FAMILIES[SMOL].hub_id]
    done = subprocess.run(command, env={**os.environ, **ONLINE}, capture_output=True, text=True)
    if done.returncode:
        give_up(f"SmolVLM cannot be downloaded: {done.stderr.strip().splitlines()[-1]}")
    torch.set_num_threads(os.cpu_count())
    return done.stdout.strip()
