"""Names and keys that users have on disk. A change here would orphan their caches, datasets and checkpoints."""

from pathlib import Path

import pytest

import swift_ext
from swift_ext.data.arrow_column import Verbatim
from swift_ext.errors import ORIGIN_KEY
from swift_ext.families.spec import media_key
from tests.support import CLIP, FRAMES, WIDE, chat, template_for

ROWS = {"image": {"images": [WIDE]}, "file": {"videos": [CLIP]}, "frames": {"videos": [FRAMES]}}
RELEASED_KEYS = {
    ("keye_vl", "image"): "f1ad569b65c8829db1ae4a18c16879a0a4b1e4a4e9983e20f1ab1afa55e7c904",
    ("keye_vl", "file"): "543d752f99c69f44a02e3f6efd272c0788791c08d2bcbdedffe612768728ff1f",
    ("keye_vl", "frames"): "f5079cab3a1c70f2150b6b4de8b55942b7d71bb4fa24741f450f52b4750f74b1",
    ("keye_vl_1_5", "image"): "f1ad569b65c8829db1ae4a18c16879a0a4b1e4a4e9983e20f1ab1afa55e7c904",
    ("keye_vl_1_5", "file"): "631cac7971b4f1422fc711247d290a48b432cb03665dffe0cc23e37491b8b9b5",
    ("keye_vl_1_5", "frames"): "0fa9e24300f1438fd5c838396052475293b56028c17301378626e3acf02e0dc2",
    ("nemotron_nano_vl", "image"): "fe32503d7f6682b41fdc611559e1a32663c8fdce8da355af27bfd43da48ca750",
    ("nemotron_nano_vl", "file"): "c0a08aa263cf121e038797ff149a5d5e2ff10bb15e26de27c17f0262afec8fc3",
    ("nemotron_nano_vl", "frames"): "5bff99bebdef28b867968d3261617d3bef229caa620acc541452d205822bd79a",
}
"""Computed by commit 903c198."""


@pytest.mark.parametrize(("family", "kind"), RELEASED_KEYS)
def test_cache_keys_are_those_of_the_first_release(family, kind):
    (span,) = template_for(family, mode="transformers").plan(chat("What?", **ROWS[kind]))["spans"]
    assert media_key(span.media) == RELEASED_KEYS[family, kind]


def test_stored_names():
    assert Verbatim()._type == "SwiftExtVerbatim"
    assert ORIGIN_KEY == "swift_ext_origin"
    assert Path(swift_ext.plugin_path()).name == "swift_ext_plugin.py"
