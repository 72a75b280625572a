import io
import struct

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from swift_ext.media import VideoHeader, collect_warnings, limits, read_frames, resolve, video_header
from swift_ext.media.video import pool, read, sample
from tests.samples import (
    blank_packets,
    number_of,
    numbered_frames,
    picture,
    refused,
    truncate,
    write_image,
    write_silence,
    write_video,
)

SHORT_GOP = {"x264-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"}
OPEN_GOP = {"x264-params": SHORT_GOP["x264-params"] + ":open-gop=1"}


def frames_of(value, indices=None):
    source = resolve(value)
    header = video_header(source)
    frames = list(read_frames(source, range(header.frames) if indices is None else indices))
    for frame in frames:
        assert frame.shape == (header.height, header.width, 3) and frame.dtype == np.uint8 and frame.flags.writeable
    return np.stack(frames)


def numbers_of(value, indices=None):
    return [number_of(frame) for frame in frames_of(value, indices)]


def remux(sources, path, skip=0, shift=0):
    """Copy packets, as cutting and joining tools do: drop the first `skip`, and move time back by `shift` frames."""
    with av.open(str(path), "w") as output:
        stream, start = None, -shift
        for source in sources:
            with av.open(str(source)) as container:
                stream = stream or output.add_stream_from_template(container.streams.video[0])
                packets = [packet for packet in container.demux(video=0) if packet.size]
                for packet in packets[skip:]:
                    packet.pts += start * packet.duration
                    packet.dts += start * packet.duration
                    packet.stream = stream
                    output.mux(packet)
                start += len(packets)
    return path


@pytest.mark.parametrize("suffix", ["mp4", "MOV", "mkv", "webm", "gif", "avi", "flv", "ts", "wmv", "mpg"])
def test_containers(tmp_path, caplog, suffix):
    path = write_video(tmp_path / f"a.{suffix}", numbered_frames(30), 25).rename(tmp_path / "vidéo 1:a.jpg")
    assert video_header(resolve(path)) == VideoHeader(64, 48, 30, 25.0)
    assert numbers_of(path) == list(range(30))
    assert numbers_of(path.read_bytes(), [3, 3, 29]) == [3, 3, 29]
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("a.mp4", (64, 48), {"fps": 30000 / 1001}),
        ("a.mp4", (90, 54), {"audio": True}),
        ("a.mp4", (64, 48), {"colorspace": 1}),
        ("a.mp4", (64, 48), {"pix_fmt": "yuvj420p"}),
        ("a.mov", (64, 48), {"pix_fmt": "yuv444p"}),
        ("a.mkv", (64, 48), {"fps": 30000 / 1001}),
        ("a.webm", (64, 48), {"fps": 24}),
    ],
)
def test_agrees_with_decord(tmp_path, name, size, options):
    decord = pytest.importorskip("decord")
    path = write_video(tmp_path / name, [picture(*size, seed) for seed in range(12)], **options)
    reader, header = decord.VideoReader(str(path), num_threads=1), video_header(resolve(path))
    assert (header.frames, header.fps, header.times) == (len(reader), reader.get_avg_fps(), None)
    np.testing.assert_array_equal(frames_of(path), reader.get_batch(range(12)).asnumpy())


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm"])
def test_an_audio_track_changes_nothing(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", numbered_frames(30), audio=True, options={"g": "5"})
    assert video_header(resolve(path)) == VideoHeader(64, 48, 30, 10.0)
    assert numbers_of(path, [0, 17, 29]) == [0, 17, 29]


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_rotation(tmp_path, rotation, mirror):
    stored = frames_of(write_video(tmp_path / "plain.mov", numbered_frames(3)))
    upright = np.rot90(stored, rotation // 90, axes=(1, 2))
    path = write_video(tmp_path / "turned.mov", numbered_frames(3), rotation=rotation, mirror=mirror)
    np.testing.assert_array_equal(frames_of(path), upright[:, :, ::-1] if mirror else upright)


def test_a_phone_held_upright(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered_frames(3))
    stored, data = frames_of(path), bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)
    np.testing.assert_array_equal(frames_of(data), np.rot90(stored, -1, axes=(1, 2)))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "gif"])
def test_variable_frame_rate(tmp_path, suffix):
    times = [0, 0.1, 0.2, 0.7, 0.8, 2.0, 2.1, 2.2]
    path = write_video(tmp_path / f"a.{suffix}", numbered_frames(8), times=times, options={"bf": "0"})
    header = video_header(resolve(path))
    assert header.times == pytest.approx(times)
    assert header.frames / header.fps == pytest.approx(2.4, abs=0.21)
    assert numbers_of(path) == list(range(8))


@pytest.mark.parametrize("suffix", ["mp4", "webm", "gif"])
def test_one_frame(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", numbered_frames(6)[5:])
    header = video_header(resolve(path))
    assert (header.frames, header.times) == (1, None) and header.fps > 0
    assert numbers_of(path, [0, 0]) == [5, 5]


def test_a_gifs_transparency_goes_on_white():
    frames = [Image.frombytes("P", (2, 1), pixels) for pixels in (b"\0\1", b"\1\0")]
    for frame in frames:
        frame.putpalette([0, 0, 0, 200, 0, 0])
    file = io.BytesIO()
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], transparency=0, disposal=2, duration=100)
    white, red = [255, 255, 255], [200, 0, 0]
    assert frames_of(file).tolist() == [[[white, red]], [[red, white]]]


def test_alpha_goes_on_white(tmp_path):
    path = tmp_path / "a.mov"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("png", rate=10, width=2, height=1, pix_fmt="rgba")
        frame = av.VideoFrame.from_ndarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 51]]], np.uint8), format="rgba")
        container.mux(stream.encode(frame) + stream.encode())
    assert frames_of(path).tolist() == [[[[255] * 3, [204] * 3]]]


def test_a_size_that_changes_on_the_way(tmp_path):
    small = write_video(tmp_path / "a.webm", numbered_frames(4))
    large = write_video(tmp_path / "b.webm", numbered_frames(8, 128, 96)[4:])
    path = remux([small, large], tmp_path / "both.webm")
    assert video_header(resolve(path)) == VideoHeader(64, 48, 8, 10.0)
    assert numbers_of(path) == list(range(8))


def test_repeats_do_not_share_memory(tmp_path):
    source = resolve(write_video(tmp_path / "a.mp4", numbered_frames(6)))
    for frame in read_frames(source, np.array([5, 5, 5])):
        assert number_of(frame) == 5
        frame[:] = 0


def test_indices_are_checked_at_once(tmp_path):
    source = resolve(write_video(tmp_path / "a.mp4", numbered_frames(3)))
    assert list(read_frames(source, [])) == []
    for indices in [1, 0], [-1], [3]:
        with pytest.raises(ValueError, match="must ascend"):
            read_frames(source, indices)


@pytest.fixture(scope="module")
def seekable(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seekable")
    frames = numbered_frames(100)
    times = np.cumsum(np.random.default_rng(0).integers(1, 30, 100)) / 100
    hevc = {"x265-params": "keyint=12:log-level=none:pools=none", "preset": "ultrafast"}
    paths = [
        write_video(folder / "closed.mp4", frames, options=SHORT_GOP),
        write_video(folder / "open.mp4", frames, options=OPEN_GOP),
        write_video(folder / "open.mkv", frames, options=OPEN_GOP, audio=True),
        write_video(folder / "uneven.mp4", frames, options=SHORT_GOP, times=times),
        write_video(folder / "parts.mp4", frames, options=SHORT_GOP, muxer_options={"movflags": "frag_keyframe"}),
        write_video(folder / "hevc.mov", frames, codec="libx265", options=hevc),
        write_video(folder / "live.webm", frames, options={"g": "12"}, muxer_options={"live": "1"}),
    ]
    clips = []
    for path in paths:
        with av.open(str(path)) as container:
            clips.append((path, np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])))
    return clips


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 99), min_size=1, max_size=6).map(sorted))
def test_seeking_gives_the_sequential_frames(seekable, indices):
    for path, sequential in seekable:
        np.testing.assert_array_equal(frames_of(path, indices), sequential[indices], err_msg=path.name)


def test_seeking_skips_work(seekable, monkeypatch):
    packets, converted = [], []
    packets_of, to_rgb = sample.packets_of, sample._to_rgb
    monkeypatch.setattr(sample, "packets_of", lambda *args: (packets.append(1) or p for p in packets_of(*args)))
    monkeypatch.setattr(sample, "_to_rgb", lambda *args: converted.append(1) or to_rgb(*args))
    for path, _ in seekable:
        packets.clear()
        converted.clear()
        source = resolve(path)
        found = sample.sample(source, read._scan(source), [50, 99], limits.MAX_FRAME_PIXELS)
        assert [number_of(pixels) for _, pixels in found] == [50, 99]
        assert len(packets) < 50 and len(converted) == 2, path.name


@pytest.mark.parametrize("indices", [list(range(40)), [2, 38, 39]])
def test_frames_that_do_not_decode_at_the_end_repeat_the_last(tmp_path, caplog, indices):
    path = write_video(tmp_path / "a.mp4", numbered_frames(40), options={"bf": "0", "g": "12"})
    blank_packets(path, range(35, 40))
    assert video_header(resolve(path)).frames == 40
    assert numbers_of(path, indices) == [min(index, 34) for index in indices]
    (record,) = caplog.records
    assert record.name == "swift_ext" and f"{path} lists 40 frames, but only 35 decode" in record.getMessage()


def test_a_clip_cut_without_reencoding(tmp_path, caplog):
    whole = write_video(tmp_path / "whole.mp4", numbered_frames(40), options=SHORT_GOP)
    path = remux([whole], tmp_path / "cut.mp4", shift=3)
    assert numbers_of(path) == list(range(3, 40))
    assert numbers_of(path, [30, 36]) == [33, 39]
    assert not caplog.records


@pytest.mark.parametrize(("start", "frames"), [(0, 15), (14, 11), (26, 14)])
def test_an_edit_list_gives_the_frames_that_a_player_shows(tmp_path, caplog, start, frames):
    path = write_video(tmp_path / "a.mp4", numbered_frames(40), options=SHORT_GOP)
    data = bytearray(path.read_bytes())
    movie_scale, track_scale = (struct.unpack_from(">I", data, data.index(box) + 16)[0] for box in (b"mvhd", b"mdhd"))
    edit = data.index(b"elst") + 12
    _, delay = struct.unpack_from(">Ii", data, edit)
    struct.pack_into(">Ii", data, edit, frames * movie_scale // 10, delay + start * track_scale // 10)
    path.write_bytes(data)
    header = video_header(resolve(path))
    assert (header.frames, header.fps, header.times) == (frames, pytest.approx(10), None)
    assert numbers_of(path) == list(range(start, start + frames))
    assert numbers_of(resolve(path).between(0.5, 0.8)) == list(range(start + 5, start + 8))
    assert not caplog.records


def test_a_recording_that_starts_between_key_frames(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", numbered_frames(48), options=SHORT_GOP)
    path = remux([whole], tmp_path / "late.mkv", skip=9)
    assert numbers_of(path) == list(range(12, 48))
    assert numbers_of(path, [0, 30, 35]) == [12, 42, 47]


def test_no_more_than_a_second_of_missing_frames_is_made_up(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered_frames(40), options={"bf": "0", "g": "12"})
    with refused("damaged_file", blank_packets(path, range(29, 40)), "only 29 of its 40"):
        frames_of(path)


def test_a_count_above_the_packets_is_corrected(tmp_path, caplog):
    path = write_video(tmp_path / "a.avi", numbered_frames(10), codec="mpeg4")
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(b"strh") + 40, 14)
    path.write_bytes(data)
    assert numbers_of(path) == list(range(10))
    assert f"{path} lists 14 frames, but holds 10" in caplog.text
    for _ in range(2):
        with collect_warnings() as found:
            frames_of(path), frames_of(path)
        assert [(each.cause, each.detail) for each in found] == [("short_video", caplog.messages[0])]
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("blank", "mention"), [([5], "in the middle"), (range(4, 20), "only 4 of its 20"), (range(20), "cannot be decoded")]
)
def test_damage(tmp_path, blank, mention):
    path = blank_packets(write_video(tmp_path / "a.mp4", numbered_frames(20), options={"bf": "0"}), blank)
    with refused("damaged_file", path, mention):
        frames_of(path, [0, 19])


@pytest.mark.parametrize("share", [0.1, 0.6, 0.97])
@pytest.mark.parametrize(
    ("name", "muxer_options"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mkv", {}),
        ("a.webm", {"live": "1"}),
        ("a.gif", {}),
        ("a.avi", {}),
        ("a.flv", {}),
    ],
)
def test_truncation_is_an_error(tmp_path, name, muxer_options, share):
    path = write_video(tmp_path / name, [picture(seed=seed) for seed in range(8)], muxer_options=muxer_options)
    assert video_header(resolve(path)).frames == 8
    with refused("truncated_file", path):
        video_header(resolve(truncate(path, share)))


def test_truncation_of_data_that_runs_to_the_end_of_the_file(tmp_path):
    frames = [picture(seed=seed) for seed in range(8)]
    data = bytearray(write_video(tmp_path / "a.mp4", frames, muxer_options={"movflags": "faststart"}).read_bytes())
    struct.pack_into(">I", data, data.index(b"mdat") - 4, 0)
    assert video_header(resolve(data)).frames == 8
    with av.open(io.BytesIO(data)) as container:
        last = max(packet.pos for packet in container.demux(video=0) if packet.size)
    for end in last + 20, last:
        with refused("truncated_file"):
            video_header(resolve(data[:end]))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "gif"])
def test_bytes_after_the_end_are_harmless(tmp_path, suffix):
    data = write_video(tmp_path / f"a.{suffix}", numbered_frames(5)).read_bytes()
    assert numbers_of(data + b"some camera's trailer") == list(range(5))


def test_files_that_are_not_videos(tmp_path):
    with refused("image_as_video", tmp_path / "a.png", "`images`"):
        video_header(resolve(write_image(tmp_path / "a.png")))
    with av.open(str(tmp_path / "sound.mp4"), "w") as container:
        write_silence(container, 0.2)
    with refused("not_media", "sound.mp4", "no video track"):
        video_header(resolve(tmp_path / "sound.mp4"))
    with refused("empty_file"):
        video_header(resolve(b""))


@pytest.mark.parametrize(
    "text",
    ["ffconcat version 1.0\nfile a.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n"],
)
def test_playlists_are_not_followed(tmp_path, text):
    write_video(tmp_path / "a.ts", numbered_frames(3))
    (tmp_path / "list.m3u8").write_text(text)
    with refused("not_media", "list.m3u8"):
        video_header(resolve(tmp_path / "list.m3u8"))


@pytest.mark.parametrize("suffix", ["mp4", "webm", "gif", "ts"])
@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_VIDEO_FRAMES", 4), ("MAX_FRAME_PIXELS", 64 * 48 - 1), ("MAX_FRAME_PIXELS", 100)]
)
def test_limits(tmp_path, monkeypatch, suffix, limit, value):
    path = write_video(tmp_path / f"a.{suffix}", numbered_frames(5))
    monkeypatch.setattr(limits, limit, value)
    with refused("too_large", path, f"{value:,}"):
        video_header(resolve(path))


def test_a_header_is_kept_until_the_file_changes(tmp_path, monkeypatch):
    source = resolve(write_video(tmp_path / "a.mp4", numbered_frames(3)))
    header = video_header(source)
    with monkeypatch.context() as patch:
        patch.setattr(pool, "run", lambda *args: pytest.fail("scanned again"))
        assert video_header(source) == header
    write_video(source.path, numbered_frames(7))
    assert video_header(source).frames == 7


def test_ten_bit_video(tmp_path):
    frames = numbered_frames(4)
    decoded = frames_of(write_video(tmp_path / "a.mov", frames, pix_fmt="yuv420p10le"))
    assert np.abs(decoded.astype(int) - frames).mean() < 3
