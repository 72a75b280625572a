"""Nemotron Nano VL 8B and Nemotron Embed VL 1B."""
