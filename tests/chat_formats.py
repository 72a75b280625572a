"""Miniatures with the publishers' chat templates, and conversations as both they and swift_ext take them."""

import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support import QWEN, ROOT, checkpoint, load

OFFICIAL = ROOT.parent / "shared" / "official"
PUBLISHED = {
    "qwen2.5-vl-7b-instruct": QWEN[0],
    "qwen3-vl-8b-instruct": QWEN[1],
    "qwen3-vl-8b-thinking": QWEN[1],
    "qwen3.5-0.8b": QWEN[2],
    "qwen3.5-9b": QWEN[2],
}
needs_templates = pytest.mark.skipif(not OFFICIAL.is_dir(), reason="The publishers' files are not in the repository.")
_built = tempfile.TemporaryDirectory(prefix="swift-ext-formats-")


def published(name):
    """The source of a publisher's chat template."""
    (file,) = (OFFICIAL / name).glob("chat_template.*")
    return file.read_text() if file.suffix == ".jinja" else json.loads(file.read_text())["chat_template"]


def with_template(family, source):
    """A new copy of the family's miniature, with `source` as its chat template."""
    folder = Path(tempfile.mkdtemp(dir=_built.name))
    shutil.copytree(checkpoint(family), folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(source)
    return folder


@cache
def tokenizer_with(family, source):
    return load(family, with_template(family, source), load_model=False)[1]


def rendered(source, messages, tools=None, **options):
    """What a server makes of the conversation. After a reply, that is up to its end-of-turn token."""
    asks = messages[-1]["role"] != "assistant"
    text = render_jinja_template([messages], tools, chat_template=source, add_generation_prompt=asks, **options)[0][0]
    return text if asks else text.removesuffix("\n")
