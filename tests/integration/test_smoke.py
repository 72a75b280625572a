"""The one real `swift sft` run in `make test`."""

import json
import sys
from pathlib import Path

from tests import jobs
from tests.support import (
    SMALL_VIDEO,
    checkpoint,
)
from tests.training import (
    PLAIN,
    some_rows,
    write_rows,
)


def test_plain_swift_takes_the_printed_plugin_and_a_yaml(tmp_path):
    plugin = jobs.cli("plugin").log.strip()
    config = {"model": checkpoint("keye_vl"), "dataset": str(write_rows(tmp_path / "r.jsonl", some_rows("keye_vl", 2)))}
    config.update(PLAIN, template="keye_vl", output_dir=str(tmp_path / "out"), ENV={**SMALL_VIDEO, "MAX_PIXELS": 6272})
    (tmp_path / "job.yaml").write_text(json.dumps(config))
    swift = str(Path(sys.executable).with_name("swift"))
    log = jobs.cli("sft", tmp_path / "job.yaml", program=swift, external_plugins=plugin).log
    assert log.index("MAX_PIXELS=6272") < log.index("'loss'")
    assert (
        json.loads((tmp_path / "out" / "checkpoint-2" / "swift_ext.json").read_text())["limits"]["max_pixels"] == 6272
    )
