"""What programs written against a released version may use. Add to these lists, and never take from them."""

import inspect
import pkgutil
from importlib import import_module

import pytest

EXPORTED = {
    "swift_ext": "Chat RowError SetupError plugin_path register",
    "swift_ext.media": "MAX_LISTED_FRAMES MAX_MEDIA_PER_ROW ImageHeader Source VideoHeader digest image_header "
    "read_frames read_image resolve video_header",
}
SIGNATURES = {
    "swift_ext:Chat": "model adapters",
    "swift_ext:Chat.ask": "self text images videos",
    "swift_ext.cli:main": "argv",
    "swift_ext.media:resolve": "value root",
    "swift_ext.media:read_frames": "source indices",
    # What the examples import.
    "swift_ext.demo.digits:load": "",
    "swift_ext.demo.miniature:build": "family folder text vision init_std seed phrases",
    "swift_ext.demo.workspace:Workspace": "output",
    "swift_ext.demo.workspace:Workspace.infer": "self name model datasets",
    "swift_ext.demo.workspace:Workspace.train": "self name config",
    "swift_ext.demo.workspace:accuracy": "responses rows",
    "swift_ext.demo.workspace:chat": "question answer",
    "swift_ext.demo.workspace:output_parser": "name description program",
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


def test_the_constants_that_the_examples_import_stay():
    assert pkgutil.resolve_name("swift_ext.demo.workspace:FULL_TUNING").is_file()
    assert pkgutil.resolve_name("swift_ext.families.keye.family:SYSTEM") == "You are a helpful assistant."
