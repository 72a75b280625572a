"""Miniature checkpoints, and the demo that trains one."""
