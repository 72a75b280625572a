"""Additions to ms-swift's trainers and to its training pipeline."""
