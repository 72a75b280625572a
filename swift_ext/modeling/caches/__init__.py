"""Keeps results for later: a frozen tower's outputs on disk, and a conversation's prefix in memory."""
