"""Integers in, integers out: no pixels, torch or ms-swift."""
