"""Runs any image-text model of transformers through its own `forward`, with no code for that model."""
