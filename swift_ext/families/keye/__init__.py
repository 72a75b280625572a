"""Keye-VL Preview and 1.5."""
