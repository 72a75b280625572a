import multiprocessing
import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from swift_ext.errors import SetupError
from swift_ext.media import read_frames, resolve, video_header
from swift_ext.media.video import pool
from tests.samples import number_of, numbered_frames, refused, write_video

ROOT = Path(__file__).parents[3]


@pytest.fixture
def source(tmp_path):
    """Its frames overfill the socket, so a child that sends them cannot run far ahead."""
    source = resolve(write_video(tmp_path / "a.mp4", numbered_frames(12, 640, 360)))
    video_header(source)
    return source


def numbers(source, indices):
    return [number_of(frame) for frame in read_frames(source, indices)]


def next_child():
    return pool._idle[-1].process


def hang_and_recover(source, read):
    """A stopped process runs no Python and no signal handler, just like one that is stuck in FFmpeg."""
    assert numbers(source, [1]) == [1]
    child = next_child()
    child.send_signal(signal.SIGSTOP)
    with pytest.MonkeyPatch.context() as patch, refused("decode_timeout", source.name, "SWIFT_EXT_DECODE_TIMEOUT"):
        patch.setenv("SWIFT_EXT_DECODE_TIMEOUT", "0.1")
        read()
    assert child.returncode == -signal.SIGKILL
    assert numbers(source, [2]) == [2]


def test_the_deadline_covers_the_header(source):
    def read():
        os.utime(source.path, (1, 1))
        video_header(source)

    hang_and_recover(source, read)


def test_the_deadline_works_in_a_forked_daemon_and_spares_the_parents_child(source):
    ours = next_child()
    worker = multiprocessing.get_context("fork").Process(
        target=hang_and_recover, args=(source, lambda: numbers(source, [3])), daemon=True
    )
    worker.start()
    worker.join(120)
    assert worker.exitcode == 0
    assert numbers(source, [4]) == [4] and next_child() is ours


def test_the_callers_time_between_frames_is_not_counted(source, monkeypatch):
    frames = read_frames(source, [0, 1])
    next(frames)
    now = pool.time.monotonic
    monkeypatch.setattr(pool.time, "monotonic", lambda: now() + 10_000)
    assert number_of(next(frames)) == 1


def test_a_crash_costs_one_read(source):
    child, frames = next_child(), read_frames(source, range(12))
    next(frames)
    child.kill()
    with refused("decode_crashed", source.name):
        list(frames)
    assert numbers(source, [5]) == [5]


def test_a_child_that_died_while_idle_is_replaced(source):
    next_child().kill()
    next_child().wait()
    assert numbers(source, [5]) == [5]


def test_an_abandoned_read_kills_its_child_and_a_finished_one_keeps_it(source):
    child = next_child()
    assert number_of(next(read_frames(source, [7]))) == 7
    assert next_child() is child
    next(read_frames(source, range(12)))
    assert child.returncode == -signal.SIGKILL
    assert numbers(source, [5]) == [5]


def test_threads_get_their_own_frames(source):
    wanted = [[index, index + 1] for index in range(11)]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda indices: numbers(source, indices), wanted)) == wanted


def test_a_bad_timeout_is_a_setup_error(source, monkeypatch):
    monkeypatch.setenv("SWIFT_EXT_DECODE_TIMEOUT", "soon")
    with pytest.raises(SetupError, match="SWIFT_EXT_DECODE_TIMEOUT"):
        numbers(source, [0])
    monkeypatch.setenv("SWIFT_EXT_DECODE_TIMEOUT", "0")
    assert numbers(source, [1]) == [1]


def test_a_busy_child_dies_with_its_parent():
    program = """
import os, socket, subprocess, sys
ours, theirs = socket.socketpair()
busy = "from swift_ext.media.video import child; import sys, time; child._serve = lambda *_: time.sleep(90); "
start = f"child.main({theirs.fileno()}, {os.getpid()})"
subprocess.Popen([sys.executable, "-c", busy + start], pass_fds=[theirs.fileno()])
from swift_ext.media.video import wire
wire.receive(ours)
wire.send(ours, ())
os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, cwd=ROOT) as parent:
        assert parent.wait() == 0
        # The child holds the other end of the pipe, which becomes readable only when it exits.
        assert select.select([parent.stdout], [], [], 60)[0]


def test_imports_stay_light():
    program = """
import sys, swift_ext.media
assert "av" not in sys.modules
import swift_ext.media.video.child
assert not {"torch", "transformers", "swift", "requests"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
