"""Torch code that every family shares."""
