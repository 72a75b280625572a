import gc
import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# Where models are kept, for the tests that download one. It would otherwise follow XDG_CACHE_HOME.
os.environ.setdefault(
    "HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "huggingface")
)

# Before anything imports ms-swift or datasets, which read these once.
_scratch = tempfile.TemporaryDirectory(prefix="swift-ext-tests-", ignore_cleanup_errors=True)
os.environ.update(
    USE_HF="1",
    HF_HUB_OFFLINE="1",
    TOKENIZERS_PARALLELISM="false",
    MODELSCOPE_CACHE=os.path.join(_scratch.name, "modelscope"),
    XDG_CACHE_HOME=os.path.join(_scratch.name, "cache"),
    HF_DATASETS_CACHE=os.path.join(_scratch.name, "datasets"),
    HF_MODULES_CACHE=os.path.join(_scratch.name, "modules"),
    OMP_NUM_THREADS="1",
)

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_finish():
    """Otherwise each full collection walks every module that torch and transformers have imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _environment_is_restored():
    """ms-swift writes to the environment."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
