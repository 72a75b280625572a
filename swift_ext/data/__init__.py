"""Decides what happens to a row: its rules, its plan, its pack, and whether it is left out.

Training, inference and the checker call the same functions. Nothing here imports ms-swift.
"""
