"""Runs `swift` commands, each in new processes and under a deadline.

`cli` starts the real `swift-ext`, and torchrun under it. That takes half a minute of imports, so `job` forks
its processes from a server that has imported ms-swift already, and calls the same entry point with the same
command line. Its ranks are real ranks too.
"""

import json
import multiprocessing
import multiprocessing.forkserver
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

from swift_ext.launch import swift_command

DEADLINE = 300
SWIFT_EXT = str(Path(sys.executable).with_name("swift-ext"))

# CUDA does not survive a fork, and an import may have started it.
_server = multiprocessing.get_context("spawn" if shutil.which("nvidia-smi") else "forkserver")
_server.set_forkserver_preload(["tests.preload"])


@dataclass
class Result:
    codes: list
    log: str

    @property
    def ok(self):
        return not any(self.codes)

    def checked(self, check):
        assert self.ok or not check, f"exit {self.codes}\n{self.log[-6000:]}"
        return self


def flags(options):
    """`{"a": 1, "b": [2, 3]}` as `--a 1 --b 2 3`. None leaves a flag out."""
    words = []
    for name, value in options.items():
        values = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
        words += [f"--{name}", *map(str, values)] if value is not None else []
    return words


def rendezvous():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}


def cli(*words, env=None, ranks=1, check=True, cwd=None, stdin=None, program=SWIFT_EXT, deadline=DEADLINE, **options):
    launch = {"NPROC_PER_NODE": str(ranks), **rendezvous()} if ranks > 1 else {}
    process = subprocess.Popen(
        [program, *map(str, words), *flags(options)],
        env=_environment({"SWIFT_EXT_VERBOSE": 1, **launch, **(env or {})}),
        cwd=cwd,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        log = process.communicate(stdin, timeout=deadline)[0]
    finally:
        # torchrun passes the signal on to its ranks.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
    return Result([process.returncode], log).checked(check)


def job(command, *words, folder, env=None, ranks=1, check=True, cwd=None, deadline=DEADLINE, **options):
    """Logs go to `folder`. Nothing ends the other ranks when one fails: each must stop by itself."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    if _server.get_start_method() == "forkserver":
        _start_server()
    line = swift_command(command, [*map(str, words), *flags(options)])[4:]
    meeting = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, **rendezvous()}
    logs = [Path(folder, f"{command}-{rank}.log") for rank in range(ranks)]
    processes = []
    for rank, log in enumerate(logs):
        launch = {"RANK": rank, "LOCAL_RANK": rank, **meeting} if ranks > 1 else {}
        arguments = command, line, _environment({**launch, **(env or {})}), str(cwd or folder), str(log)
        processes.append(_server.Process(target=_run, args=arguments))
        processes[-1].start()
    end = time.monotonic() + deadline
    while (running := [each for each in processes if each.is_alive()]) and time.monotonic() < end:
        wait([each.sentinel for each in running], timeout=end - time.monotonic())
    for process in running:
        process.kill()
    text = "\n".join(log.read_text() for log in logs)
    assert not running, f"Still running after {deadline} s:\n{text[-6000:]}"
    return Result([process.exitcode for process in processes], text).checked(check)


def _start_server():
    """The server looks for `tests.preload` in its working folder, and silently goes without if a test has left that."""
    here = os.getcwd()
    os.chdir(Path(__file__).parents[1])
    multiprocessing.forkserver.ensure_running()
    os.chdir(here)


def _environment(extra):
    return {**os.environ, **{name: str(value) for name, value in extra.items()}}


def _run(command, line, env, cwd, log):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    multiprocessing.set_start_method("fork", force=True)
    import swift.pipelines

    from swift_ext.bridge.launcher import apply_config

    try:
        line = apply_config(line)
        sys.argv = [command, *line]
        getattr(swift.pipelines, f"{'pretrain' if command == 'pt' else command}_main")(line)
    except BaseException:
        traceback.print_exc()
        sys.exit(1)
