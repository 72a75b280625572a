"""A download outlasts a passing fault, and a run fetches each URL once."""

import multiprocessing
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from swift_ext.media import download, keeping_downloads, resolve
from tests.samples import refused
from tests.unit.media.test_sources import PNG


class Flaky(BaseHTTPRequestHandler):
    """Plays the server's `faults` in turn, and then answers well."""

    def do_GET(self):
        self.server.requests += 1
        fault = self.server.faults.pop(0) if self.server.faults else 200
        if fault == "hang up":
            return
        self.send_response(200 if fault == "cut" else fault)
        self.send_header("Content-Length", str(len(PNG)))
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        self.wfile.write(PNG[: 100 if fault == "cut" else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/a.png?signature=secret"
        server.faults, server.requests, server.retry_after, server.pauses = [], 0, None, []
        monkeypatch.setattr(download, "time", SimpleNamespace(sleep=server.pauses.append, monotonic=time.monotonic))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("fault", [429, 500, 502, 503, "cut", "hang up"])
def test_a_passing_fault_is_outlasted(host, fault):
    host.faults = [fault] * 3
    assert resolve(host.url).data == PNG
    assert (host.requests, host.pauses) == (4, [0.25, 0.5, 1])


@pytest.mark.parametrize(("status", "requests"), [(403, 1), (404, 1), (500, 7)])
def test_a_lasting_fault_is_the_rows_error(host, status, requests):
    host.faults = [status] * 20
    with refused("download_failed", status):
        resolve(host.url)
    assert host.requests == requests


@pytest.mark.parametrize(("asked", "pauses"), [("3", [3]), ("soon", [0.25])])
def test_the_servers_own_pause_is_kept(host, asked, pauses):
    host.faults, host.retry_after = [429], asked
    assert (resolve(host.url).data, host.pauses) == (PNG, pauses)


def test_no_pause_outlasts_the_timeout(host, monkeypatch):
    monkeypatch.setenv("SWIFT_TIMEOUT", "5")
    host.faults, host.retry_after = [503], "6"
    with refused("download_failed", 503, "SWIFT_TIMEOUT"):
        resolve(host.url)
    assert host.pauses == []


def size_of(url):
    return len(resolve(url).data)


def test_a_runs_processes_share_one_fetch_and_leave_nothing(host, tmp_path):
    with keeping_downloads(tmp_path / "kept"):
        with multiprocessing.get_context("fork").Pool(3) as pool:
            assert pool.map(size_of, [host.url] * 6) == [len(PNG)] * 6
        assert resolve(host.url).data == PNG and host.requests == 1
        assert [each.read_bytes() for each in (tmp_path / "kept").iterdir()] == [PNG]
    assert not list(tmp_path.iterdir())
    assert resolve(host.url).data == PNG and host.requests == 2


def test_downloads_leave_half_of_the_free_disk(host, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    with keeping_downloads(tmp_path / "kept"):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=usage.free // 3))
        assert resolve(host.url).data == resolve(host.url).data == PNG and host.requests == 2
