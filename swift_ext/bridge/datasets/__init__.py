"""Loads and prepares datasets inside ms-swift's pipelines, by the rules in `swift_ext.data`."""
