"""Keye-VL 1.5's video, held to keye-vl-utils' own output."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keye_vl_utils import vision_process
from PIL import Image

from swift_ext.families.keye.slow_fast import SlowFastPreparer
from tests.samples import write_video
from tests.support import chat, template_for

LIMITS = [
    {},
    {"VIDEO_MIN_PIXELS": 3136, "VIDEO_MAX_PIXELS": 30000, "FPS": 3.0},
    {"VIDEO_MIN_PIXELS": 4000, "VIDEO_MAX_PIXELS": 40000, "VIDEO_TOTAL_PIXELS": 120000},
    {"VIDEO_MIN_PIXELS": 3136, "VIDEO_MAX_PIXELS": 40000, "VIDEO_TOTAL_PIXELS": 26000},
]


def scenes(seed, count):
    """Blocks of colour with a moving dot, cuts, and a black stretch."""
    rng = np.random.default_rng(seed)
    frames = []
    for index in range(count):
        if index % (count // 4) == 0:
            scene = (rng.random((5, 8, 3)) < 0.3).astype(np.uint8).repeat(32, 0).repeat(32, 1) * 230
        frames.append(scene.copy() * (not 0.55 < index / count < 0.75))
        frames[-1][40:48, 3 * index : 3 * index + 8] *= 0
    return frames


def video(tmp_path, seed, listed):
    if not listed:
        write_video(tmp_path / "clip.mp4", scenes(seed, 60), 12)
        return str(tmp_path / "clip.mp4")
    for index, frame in enumerate(scenes(seed, 12)):
        Image.fromarray(frame).save(tmp_path / f"{index:02}.png")
    return sorted(map(str, tmp_path.glob("*.png")))


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("seed", range(len(LIMITS)))
def test_frames_types_times_and_pixels_are_the_publishers(tmp_path, monkeypatch, seed, listed):
    if not listed:
        pytest.importorskip("decord", reason="keye-vl-utils reads files with decord")
    clip = video(tmp_path, seed, listed)
    for name, value in LIMITS[seed].items():
        monkeypatch.setattr(vision_process, name, value)
    frames, expected = vision_process.fetch_video({"video": clip})
    assert set(expected["frame_types"].tolist()) == {0, 1}

    template = template_for("keye_vl_1_5", LIMITS[seed], "transformers")
    plan = template.plan(chat("<video>", videos=[clip]))["spans"][0].media
    assert list(plan.fast) == expected["frame_types"].bool().tolist()
    assert list(plan.times) == ([] if listed else expected["timestamps"].tolist())
    for ours, frame, fast in zip(template.preparer.frames(plan), frames, expected["frame_types"], strict=True):
        size = [expected[("fast_" if fast else "") + side] for side in ("height", "width")]
        assert torch.equal(ours, F.interpolate(frame[None], size, mode="bilinear", antialias=True)[0])


def test_a_clip_is_probed_once_until_it_changes(tmp_path, monkeypatch):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    probed, find = [], SlowFastPreparer._find_fast
    monkeypatch.setattr(SlowFastPreparer, "_find_fast", lambda *given: probed.append(1) or find(*given))
    row = chat("<video>", "A", videos=[video(tmp_path, 0, listed=False)])

    def ids():
        return template_for("keye_vl_1_5").plan(row)["input_ids"]

    first = ids()
    assert (ids(), len(probed)) == (first, 1)
    (entry,) = (path for path in Path(tmp_path, "cache").rglob("*") if path.is_file())
    entry.write_text("1" + entry.read_text()[1:])
    assert (ids(), len(probed)) == (first, 2)
    video(tmp_path, 1, listed=False)
    ids()
    assert len(probed) == 3
