"""The README's commands, as they are written, from a wheel outside the checkout.

A miniature stands in for the 8B, in a folder that has the real model's name.
"""

import base64
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import requests
import yaml
from PIL import Image

import swift_ext
from swift_ext.cli import recipes
from swift_ext.families.registry import FAMILIES
from tests import jobs
from tests.integration.test_demo import install_from_git
from tests.support import ROOT

README = (ROOT / "README.md").read_text()
LINES = [
    line.partition(" #")[0].strip()
    for block in re.findall(r"```sh\n(.*?)```", README, re.DOTALL)
    for line in block.replace("\\\n", " ").splitlines()
    if line.startswith("swift-ext ")
]
ROW = json.loads(re.search(r"```json\n(.*?)```", README, re.DOTALL)[1])


def test_the_readme_takes_a_new_user_from_rows_to_a_server(tmp_path):
    site, folder = install_from_git(tmp_path), tmp_path / "my project"
    lines = {line.split()[1]: line for line in LINES}
    assert list(lines) == ["check", "sft", "score", "export", "deploy"] and len(lines) == len(LINES)
    name = lines["sft"].split()[2]
    recipe = yaml.safe_load(recipes.find(name).read_text())
    family = next(family for family in FAMILIES.values() if family.hub_id == recipe["model"])
    swift_ext.build_miniature(family.name, folder / recipe["model"])
    Image.new("RGB", (96, 64), "teal").save(folder / ROW["images"][0])
    for split, rows in (("train", 8), ("val", 1)):
        (folder / f"{split}.jsonl").write_text(f"{json.dumps(ROW)}\n" * rows)
    path = os.pathsep.join(map(str, (site / "bin", Path(sys.executable).parent, os.defpath)))
    env = {"PYTHONPATH": str(site), "PATH": path, "SWIFT_EXT_VERBOSE": "0"}

    def shell(line):
        return jobs.cli("-c", line, program="sh", cwd=folder, env=env).log

    assert set(shell("swift-ext recipes").split()) >= {path.stem for path in ROOT.glob("configs/*.yaml")}
    shell(lines["check"])
    assert "12.50" in (folder / "check.html").read_text()

    # Without the flag, ms-swift would ask the hub about the model.
    shown = shell(f"{lines['sft']} --check_model false")
    assert any(re.match(r"step 1/\d+  loss \d", line) for line in shown.splitlines()[:40])
    assert len(shown.splitlines()) < 40 and "too few to learn" in shown and "not active" not in shown
    (run,) = (folder / "output" / name).iterdir()
    assert len((run / "swift-ext.log").read_text().splitlines()) > 300
    assert json.loads((run / "args.json").read_text())["external_plugins"][0].startswith(str(site))
    assert (folder / re.search(r"swift-ext score --adapters (\S+)", shown)[1] / "adapter_config.json").is_file()

    assert "exact" in shell(lines["score"]) and "12.50" in (folder / "score.html").read_text()
    shell(lines["export"])
    assert_serves_until_stopped(lines["deploy"], folder, {**os.environ, **env})


def assert_serves_until_stopped(line, folder, env):
    port, log = jobs.rendezvous()["MASTER_PORT"], folder / "deploy.log"
    with log.open("w") as output:
        options = {"cwd": folder, "env": env, "stdout": output, "stderr": output}
        server = subprocess.Popen(f"exec {line} --port {port}", shell=True, **options)
    try:
        end = time.monotonic() + jobs.DEADLINE
        while f"running on http://127.0.0.1:{port}" not in log.read_text():
            assert server.poll() is None and time.monotonic() < end, log.read_text()[-6000:]
            time.sleep(0.2)
        with requests.Session() as session:
            session.trust_env = False
            image = "data:image/jpeg;base64," + base64.b64encode((folder / ROW["images"][0]).read_bytes()).decode()
            request = {"model": "merged", "messages": ROW["messages"][:1], "images": [image], "max_tokens": 2}
            reply = session.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=request, timeout=120)
        assert reply.ok and reply.json()["usage"]["completion_tokens"] > 0, reply.text
        job = psutil.Process(server.pid).children(recursive=True)
    finally:
        server.terminate()
    assert server.wait(90) == -signal.SIGTERM
    assert len(job) >= 2 and not any(process.is_running() for process in job[:2])
