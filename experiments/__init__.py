"""Experiments with real weights, which are too slow for the tests. `make experiments` runs them."""
