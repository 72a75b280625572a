"""`deploy`, in a thread of this process."""

import socket
import threading
from contextlib import contextmanager

import openai
import uvicorn
from swift.pipelines.infer.deploy import SwiftDeploy

from tests import jobs
from tests.support import checkpoint, environment, opt_in


def pipeline(family, **flags):
    options = {"model": checkpoint(family), **opt_in(family), "torch_dtype": "float32", "device_map": "cpu"}
    options |= {"served_model_name": "base", "api_key": "key", "log_interval": -1, "verbose": False}
    return SwiftDeploy(jobs.flags({**options, **flags}))


@contextmanager
def client_of(family, env=None, **flags):
    with environment(env or {"SWIFT_EXT_MAX_REQUESTS": 3}):
        deploy = pipeline(family, **flags)
    deploy.jsonl_writer = None
    server = uvicorn.Server(uvicorn.Config(deploy.app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        url, http = f"http://127.0.0.1:{listener.getsockname()[1]}/v1", openai.DefaultHttpxClient(trust_env=False)
        try:
            with openai.OpenAI(base_url=url, api_key="key", max_retries=0, timeout=120, http_client=http) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
