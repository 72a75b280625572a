"""Additions to ms-swift's transformers engine, `swift infer` and `swift deploy`."""
