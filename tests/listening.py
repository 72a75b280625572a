"""Starts an OpenAI-compatible server on loopback, and stops it again."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

from tests import jobs

DEADLINE = 900
ROOT = Path(__file__).parent.parent


@contextmanager
def listening(command, log):
    """Start the server, and give a function that posts to it."""
    port = jobs.rendezvous()["MASTER_PORT"]
    with log.open("w") as file:
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", port],
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    url, end = f"http://127.0.0.1:{port}/v1", time.monotonic() + DEADLINE
    try:
        while True:
            assert server.poll() is None and time.monotonic() < end, log.read_text()[-6000:]
            with suppress(requests.ConnectionError):
                # llama-server listens while it still loads the model.
                if requests.get(f"{url}/models", timeout=DEADLINE).status_code != 503:
                    break
            time.sleep(0.5)

        def post(path, **body):
            return requests.post(f"{url}/{path}", json=body, timeout=DEADLINE)

        post.url = url
        yield post
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
