"""The Python names that the manual shows. Take one away only with an upgrade step in CHANGELOG.md."""

import inspect
import pkgutil
from importlib import import_module

import pytest

EXPORTED = {
    "swift_ext": "Chat RowError SetupError build_miniature plugin_path register",
    "swift_ext.api": "Labels Report Run audit check convert export infer label pt rlhf score sft split",
    "swift_ext.media": "ImageHeader digest image_header read_frames read_image resolve video_header",
}
SIGNATURES = {
    "swift_ext:Chat": "model adapters",
    "swift_ext:Chat.ask": "self text images videos",
    "swift_ext.media:resolve": "value root",
    "swift_ext.media:read_frames": "source indices",
}


@pytest.mark.parametrize("module", EXPORTED)
def test_exported_names_stay(module):
    names = import_module(module).__all__
    assert set(EXPORTED[module].split()) <= set(names)
    assert all(hasattr(import_module(module), name) for name in names)


@pytest.mark.parametrize("name", SIGNATURES)
def test_parameters_keep_their_names_and_order(name):
    released = SIGNATURES[name].split()
    assert list(inspect.signature(pkgutil.resolve_name(name)).parameters)[: len(released)] == released
