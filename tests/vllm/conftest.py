"""These tests run under the Python of install.py's environment. Elsewhere they are not collected."""

import os
import sys
from importlib.util import find_spec

import pytest

pytest.register_assert_rewrite("tests.vllm.support")
collect_ignore_glob = [] if find_spec("vllm") else ["test_*.py"]

if find_spec("vllm"):
    # The install compiles nothing, so the first process to import a module does it for the others.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_PLUGINS="swift_ext,cpu_kernels",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        # vLLM's LoRA operations for a CPU would be compiled.
        TORCHDYNAMO_DISABLE="1",
    )
