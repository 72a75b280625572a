import base64
import hashlib
import io
import os
import pickle
import socket

import numpy as np
import pytest
from PIL import Image

from swift_ext.media import (
    ambiguity,
    change_stamp,
    digest,
    download,
    files,
    image_header,
    limits,
    read_image,
    resolve,
    video_header,
)
from tests.samples import picture, png_bytes, refused, serving, write_image

PNG = png_bytes(48, 32, 8, 2, [row.tobytes() for row in picture()])
BASE64 = base64.b64encode(PNG).decode()
TINY = png_bytes(1, 1, 8, 2, [b"abc"])


@pytest.mark.parametrize(
    "value",
    [
        PNG,
        bytearray(PNG),
        io.BytesIO(PNG),
        BASE64,
        base64.encodebytes(PNG).decode(),
        base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        "data:image/png;base64," + BASE64,
        {"bytes": PNG, "path": "gone.png"},
        {"bytes": PNG, "path": None},
    ],
    ids=range(9),
)
def test_media_held_in_the_row(value):
    source = resolve(value)
    assert source == resolve(PNG) == pickle.loads(pickle.dumps(source)) != resolve(TINY)
    assert hash(source) == hash(resolve(PNG))
    assert source.path is None and len(repr(source)) < 60
    assert resolve(source) is source
    np.testing.assert_array_equal(read_image(source), picture())


def test_short_base64_is_media_only_if_it_decodes_to_media():
    assert resolve(base64.b64encode(TINY).decode()).data == TINY
    with refused("missing_file", "images/photo"):
        resolve("images/photo")


def test_spellings_of_a_path(tmp_path, monkeypatch):
    path = write_image(tmp_path / "http é 1.png")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for value in path, f" {path}\r", path.name, f"~/{path.name}", path.as_uri(), {"bytes": None, "path": path.name}:
        source = resolve(value, root="/elsewhere")
        assert source.path == source.name == str(path)


def test_a_name_that_is_not_utf8_is_printable(tmp_path):
    source = resolve(write_image(tmp_path / os.fsdecode(b"caf\xe9.png")))
    assert source.name.isprintable() and image_header(source).width == 48


def test_the_working_directory_comes_before_the_root(tmp_path, monkeypatch):
    root = tmp_path / "root"
    root.mkdir()
    monkeypatch.chdir(tmp_path)
    with refused("missing_file", tmp_path / "a.png", "ROOT_IMAGE_DIR", "not set"):
        resolve("a.png")
    with refused("missing_file", tmp_path / "a.png", root / "a.png"):
        resolve("a.png", str(root))
    for path in root / "a.png", tmp_path / "a.png":
        write_image(path)
        assert resolve("a.png", str(root)).path == str(path)


def test_the_datasets_folder_comes_last_and_a_different_file_there_is_named(tmp_path, monkeypatch):
    root, beside = tmp_path / "root", tmp_path / "data"
    root.mkdir(), beside.mkdir()
    monkeypatch.chdir(tmp_path)

    def found():
        return resolve({"path": "a.png"}, str(root), beside=str(beside))

    with refused("missing_file", tmp_path / "a.png", root / "a.png", beside / "a.png"):
        found()
    write_image(beside / "a.png")
    assert found().path == str(beside / "a.png") and ambiguity(found()) is None
    write_image(root / "a.png")
    assert found().path == str(root / "a.png") and ambiguity(found()) is None
    write_image(tmp_path / "a.png", picture(seed=1))
    assert found() == resolve(tmp_path / "a.png")
    with refused("ambiguous_path", tmp_path / "a.png", root / "a.png"):
        raise ambiguity(found())


def test_the_change_stamp_follows_the_file(tmp_path):
    source = resolve(write_image(tmp_path / "a.bmp"))
    stamp, before = change_stamp(source), os.stat(source.path)
    assert stamp == change_stamp(resolve(source.path)) == np.int64(stamp)
    while os.stat(source.path).st_ctime_ns == before.st_ctime_ns:
        write_image(source.path, picture(seed=1))
        os.utime(source.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert change_stamp(source) != stamp
    assert change_stamp(resolve(PNG)) == change_stamp(resolve(BASE64)) != change_stamp(resolve(TINY))


@pytest.mark.parametrize(
    "value",
    [None, 3, " ", ["a.png"], {"bytes": None, "path": None}, "data:image/png;base64,???", "no. " * 600],
    ids=str,
)
def test_values_that_are_not_media(value):
    with refused("bad_media_value"):
        resolve(value)


@pytest.mark.parametrize("read", [image_header, read_image, video_header, digest])
def test_only_regular_files_are_opened(tmp_path, read):
    os.mkfifo(tmp_path / "pipe")
    for path in tmp_path / "pipe", tmp_path:
        with refused("not_a_file", path):
            read(resolve(path))
    source = resolve(write_image(tmp_path / "a.png"))
    os.remove(source.path)
    with refused("missing_file", source.path):
        read(source)


def test_a_pil_source_does_not_follow_later_edits():
    image = Image.fromarray(picture())
    before = resolve(image)
    assert before == resolve(image.copy())
    image.paste(0, (0, 0, 4, 4))
    assert before != resolve(image) and digest(before) != digest(resolve(image))
    np.testing.assert_array_equal(read_image(before), picture())


def test_digest_is_of_the_content_and_read_once(tmp_path, monkeypatch):
    path = tmp_path / "a"
    path.write_bytes(PNG)
    source = resolve(path)
    assert digest(source) == digest(resolve(PNG)) == hashlib.sha256(PNG).hexdigest()
    with monkeypatch.context() as patch:
        patch.setattr(files, "open_source", lambda source: pytest.fail("read again"))
        assert digest(source) == digest(resolve(PNG))
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(PNG[::-1])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest(source) == hashlib.sha256(PNG[::-1]).hexdigest()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "_FIRST_PAUSE", 0.001)
    with serving(PNG) as server:
        yield server


def test_a_redirect_is_followed_without_reading_its_body(server):
    assert resolve(f"{server.url}/endless?/a.png").data == PNG


def test_a_url_is_fetched_once(server):
    source = resolve(f"{server.url}/a.png")
    assert source.name == f"{server.url}/a.png" and image_header(source).width == 48
    np.testing.assert_array_equal(read_image(source), picture())
    assert server.requests == ["/a.png"]


def test_a_password_stays_out_of_the_name(server):
    assert resolve(server.url.replace("//", "//me:secret@") + "/a.png").name == f"{server.url}/a.png"


@pytest.mark.parametrize(("route", "mention"), [("missing", "404"), ("cut", "IncompleteRead")])
def test_failed_downloads(server, route, mention):
    with refused("download_failed", f"{server.url}/{route}", mention):
        resolve(f"{server.url}/{route}")


@pytest.mark.parametrize("route", ["sized", "unsized"])
def test_the_download_cap(server, monkeypatch, route):
    monkeypatch.setattr(limits, "MAX_DOWNLOAD_BYTES", 1000)
    with refused("too_large", route, "1,000 bytes"):
        resolve(f"{server.url}/{route}")


def test_a_body_that_takes_too_long(server, monkeypatch):
    monkeypatch.setattr(download, "_TIMEOUTS_PER_BODY", 0)
    with refused("download_failed", "took over"):
        resolve(f"{server.url}/a.png")


def test_a_silent_server_times_out(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SWIFT_TIMEOUT", "0.05")
    with socket.create_server(("127.0.0.1", 0)) as silent, refused("download_failed", "timed out", "SWIFT_TIMEOUT"):
        resolve(f"http://127.0.0.1:{silent.getsockname()[1]}/a.png")
