"""The benchmarks measure what they say."""

from pathlib import Path

from benchmarks import chat
from benchmarks.launches import launches
from benchmarks.models import SMALL
from tests.support import SMALL_VIDEO, checkpoint, environment


def test_launches_do_not_grow_with_the_segments(tmp_path):
    few, many = (launches(SMALL, tmp_path / f"{photos}", photos, 3) for photos in (2, 6))
    assert few["one launch a layer"] == many["one launch a layer"]
    assert many["a launch for each segment"] > few["a launch for each segment"] > few["one launch a layer"]


def test_the_chat_benchmark_times_a_real_eighth_turn(tmp_path):
    with environment(SMALL_VIDEO):
        result = chat.measure(Path(checkpoint("keye_vl")), tmp_path, repeats=1)
    assert result["frames"] == 16
    assert 1 < result["reuse"]["computed_tokens"] < 150 < result["fresh"]["computed_tokens"]
    assert result["same_first_token"]
