"""A version of vLLM that was not tested serves only after a trial."""

import os

import pytest
import vllm
from vllm.config import ModelConfig
from vllm.plugins import load_general_plugins

from swift_ext import SetupError
from swift_ext.vllm import trust
from tests.support import ROOT, checkpoint


@pytest.fixture(autouse=True)
def newer(monkeypatch, tmp_path):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    monkeypatch.setattr(trust, "_passed", set())
    os.environ.update(XDG_CACHE_HOME=str(tmp_path), PYTHONPATH=str(ROOT))


def test_one_that_serves_as_trained_is_kept_and_remembered(monkeypatch, tmp_path):
    load_general_plugins()
    assert ModelConfig(checkpoint("keye_vl")).architecture == "KeyeForConditionalGeneration"
    assert len(list(tmp_path.glob("swift_ext/vllm/keye_vl-0.99.0-*"))) == 1
    trust._passed.clear()
    monkeypatch.setattr(trust, "_trial", None)
    trust.require_trust("keye_vl")


def test_one_that_turns_positions_otherwise_stops_the_job(tmp_path):
    os.environ["STAND_IN_FAULT"] = "positions"
    with pytest.raises(
        SetupError, match=r"vLLM 0.99.0 does not serve keye_vl as trained: .*where training has.*vllm==0"
    ):
        trust.require_trust("keye_vl")
    assert not list(tmp_path.glob("swift_ext/vllm/*"))
