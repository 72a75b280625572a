import math
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_ext.families.spec import media_key
from swift_ext.media import VideoHeader, collect_warnings, digest, read_frames, resolve, video_header
from swift_ext.media.video import pool, sample, span
from tests.samples import number_of, numbered_frames, refused, write_video
from tests.support import template_for

LOSSLESS = {"crf": "0", "x264-params": "keyint=10:min-keyint=10:scenecut=0"}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Ten seconds, at ten frames a second."""
    return resolve(write_video(tmp_path_factory.mktemp("spans") / "a.mp4", numbered_frames(100), options=LOSSLESS))


def numbers(source):
    return [number_of(frame) for frame in read_frames(source, range(video_header(source).frames))]


@pytest.mark.parametrize(
    ("start", "end", "frames"),
    [
        (2, 4, range(20, 40)),
        ("2.05", "2.31", range(21, 24)),
        (None, 0.3, range(3)),
        (9.7, None, range(97, 100)),
        (9.9, 10.5, [99]),
    ],
)
def test_a_span_holds_the_frames_from_its_start_to_before_its_end(video, start, end, frames):
    with collect_warnings() as warnings:
        assert video_header(video.between(start, end)) == VideoHeader(64, 48, len(frames), 10.0)
    assert numbers(video.between(start, end)) == list(frames) and not warnings
    with pytest.raises(ValueError, match="must ascend"):
        read_frames(video.between(start, end), [len(frames)])


@pytest.mark.parametrize("suffix", ["webm", "avi", "ts", "gif"])
def test_other_containers_and_bytes(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", numbered_frames(30), 25)
    assert numbers(resolve(path.read_bytes()).between(0.8, 1)) == list(range(20, 25))


def test_an_uneven_span_opens_with_the_frame_on_show(tmp_path):
    times = [0, 0.1, 0.2, 0.7, 0.8, 2.0, 2.1, 2.2]
    source = resolve(write_video(tmp_path / "a.mp4", numbered_frames(8), times=times, options={"bf": "0"}))
    header = video_header(source.between(0.5, 2.1))
    assert header.times == pytest.approx([0, 0.2, 0.3, 1.5]) and header.frames / header.fps == pytest.approx(1.6)
    assert numbers(source.between(0.5, 2.1)) == [2, 3, 4, 5]
    assert numbers(source.between(1, 1.5)) == [4]
    assert numbers(source.between(2.2, None)) == [7]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([10, 24, 30000 / 1001, 240]), st.integers(1, 100_000), st.integers(1, 1000))
def test_spans_that_meet_at_a_frames_time_share_out_the_frames(fps, before, after):
    whole, source, time = VideoHeader(8, 8, before + after, fps), resolve(b"video"), round(before / fps, 3)
    assert span.cut(whole, source.between(None, time)) == (0, VideoHeader(8, 8, before, fps))
    assert span.cut(whole, source.between(time, None)) == (before, VideoHeader(8, 8, after, fps))


def test_only_the_span_is_decoded_and_the_file_is_scanned_once(video, monkeypatch):
    video_header(video)
    packets, packets_of = [], sample.packets_of
    monkeypatch.setattr(sample, "packets_of", lambda *args: (packets.append(p) or p for p in packets_of(*args)))
    monkeypatch.setattr(pool, "run", lambda job, source, arguments, _: getattr(sample, job)(source, *arguments))
    assert numbers(video.between(7, 8)) == list(range(70, 80))
    assert len(packets) < 20


def test_the_span_is_part_of_what_a_source_is(video):
    spans = [video, video.between(2, 4), video.between(2, 5), video.between(2, None), video.between(None, 2)]
    assert len(set(spans)) == len(set(map(digest, spans))) == 5
    for one, other in (video, video.between(0, None)), (spans[1], video.between("2", 4.0)):
        assert one == other == pickle.loads(pickle.dumps(other))
        assert (hash(one), digest(one)) == (hash(other), digest(other))


@pytest.mark.parametrize("family", ["keye_vl", "keye_vl_1_5", "nemotron_nano_vl"])
def test_a_model_sees_a_span_as_it_sees_a_file_cut_there(video, tmp_path, family):
    preparer = template_for(family).preparer
    cut = resolve(write_video(tmp_path / "cut.mp4", numbered_frames(40)[20:], options=LOSSLESS))
    plan, later, expected = map(preparer.plan_video, (video.between(2, 4), video.between(4, 6), cut))
    assert preparer.tokens(plan) == preparer.tokens(expected)
    assert preparer.pixels(plan).equal(preparer.pixels(expected))
    assert media_key(plan) != media_key(later)


@pytest.mark.parametrize(
    ("start", "end", "mention"),
    [
        (4, 2, "is empty"),
        (None, 0, "is empty"),
        (-1, 2, "start -1"),
        ("0:02", None, "start '0:02'"),
        (0, True, "end True"),
        (0, math.nan, "end nan"),
        (10, None, "lasts 10"),
        (2000, 4000, "lasts 10"),
        (2.01, 2.09, "holds no frame"),
    ],
)
def test_bad_spans(video, start, end, mention):
    with refused("bad_time_span", video.name, mention):
        video_header(video.between(start, end))


def test_an_end_far_past_the_videos_gives_a_warning(video):
    with collect_warnings() as warnings:
        assert video_header(video.between(9, 4000)).frames == 10
    with refused("span_past_end", video.name, "4000", "lasts 10"):
        raise warnings[0]
