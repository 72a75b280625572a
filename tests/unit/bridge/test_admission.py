"""The server's guard on media, where a real server cannot show it. tests/integration/test_deploy.py has the rest."""

import ipaddress

import pytest
from swift.infer_engine import InferRequest
from swift.utils import SafeUrlFetcher

from swift_ext import media
from swift_ext.bridge.patches import extend
from swift_ext.bridge.serving.admission import ServerGuard
from swift_ext.bridge.serving.served import ServedTemplate
from swift_ext.media import download
from swift_ext.media.errors import without_content
from tests.samples import numbered_frames, refused, serving, write_image, write_video
from tests.support import EMBED, WIDE, template_for


def guarded(pixels=10**6):
    return ServerGuard(pixels, 10**7, 0).enforced()


@pytest.fixture
def host(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    with serving(write_image(tmp_path / "served.png").read_bytes()) as server:
        yield server


def test_internal_addresses_are_refused_unless_the_operator_allows_them(host, monkeypatch):
    with guarded(), refused("forbidden_url", "SWIFT_ALLOW_INTERNAL_URL"):
        media.resolve(host.url)
    assert not host.requests
    assert media.resolve(host.url).data == host.content
    monkeypatch.setenv("SWIFT_ALLOW_INTERNAL_URL", "1")
    with guarded():
        assert media.resolve(host.url).data == host.content


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_name_that_resolves_anew_after_its_check_gets_no_request(host, monkeypatch, scheme):
    """Only the check is told of a public address. The connection resolves the name itself, to loopback."""
    monkeypatch.setattr(SafeUrlFetcher, "_resolve", lambda name: [ipaddress.ip_address("93.184.216.34")])
    with guarded(), refused("forbidden_url", "127.0.0.1"):
        media.resolve(f"{scheme}://localhost:{host.server_port}/a.png")
    assert not host.requests


def test_what_a_host_sends_in_place_of_http_stays_from_the_client(host, monkeypatch):
    monkeypatch.setattr(download, "_MOST_RETRIES", 0)
    host.content = b"hunter2\r\n"
    with pytest.raises(ValueError, match="hunter2") as caught:
        media.resolve(f"{host.url}/not-http")
    assert without_content(caught.value).detail == f"The download of {host.url}/not-http failed."


@pytest.mark.parametrize("swapped", ["allowed/inner/a.png", "allowed/inner"])
def test_a_link_made_after_the_check_leads_nowhere(tmp_path, monkeypatch, swapped):
    for folder in "allowed", "private":
        (tmp_path / folder / "inner").mkdir(parents=True)
        write_image(tmp_path / folder / "inner" / "a.png")
    monkeypatch.setenv("SWIFT_MEDIA_ALLOWED_DIRS", str(tmp_path / "allowed"))
    with guarded():
        source = media.resolve("inner/a.png", str(tmp_path / "allowed"))
    assert media.read_image(source).size == (48, 32)
    (tmp_path / swapped).rename(tmp_path / "aside")
    (tmp_path / swapped).symlink_to(tmp_path / swapped.replace("allowed", "private"))
    with refused("unreadable_file"):
        media.read_image(source)


def test_a_videos_frames_have_the_limit_of_an_image(tmp_path):
    source = media.resolve(write_video(tmp_path / "a.mp4", numbered_frames(2)))
    with guarded(64 * 48):
        media.video_header(source)
    with guarded(64 * 48 - 1), refused("too_large", "64 x 48", "SWIFT_EXT_MAX_IMAGE_PIXELS"):
        media.video_header(source)


@pytest.mark.parametrize(
    ("family", "mode"), [*(("keye_vl", mode) for mode in ("transformers", "vllm")), (EMBED, "transformers")]
)
def test_every_backend_is_guarded_but_only_in_a_server(tmp_path, monkeypatch, family, mode):
    monkeypatch.setenv("SWIFT_MEDIA_ALLOWED_DIRS", str(tmp_path))
    template = template_for(family, mode=mode)
    request = InferRequest([{"role": "user", "content": "<image>What?"}], images=[str(WIDE)])
    assert template.encode(request, True)["input_ids"]
    extend(template, ServedTemplate)
    with refused("forbidden_path", WIDE):
        template.encode(request, True)


def test_no_file_is_opened_unless_the_operator_lists_folders():
    with guarded(), refused("forbidden_path", "SWIFT_MEDIA_ALLOWED_DIRS"):
        media.resolve(str(WIDE))
