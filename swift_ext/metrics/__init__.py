"""Metrics of replies against references. They serve `swift-ext score`, `--eval_metric` and rewards.

>>> score("cer", ["kitten"], ["sitting"]).value
0.42857142857142855

Importing this package loads nothing heavy.
"""

from swift_ext.metrics.intervals import Score
from swift_ext.metrics.places import Box
from swift_ext.metrics.reference import Reference
from swift_ext.metrics.registry import Metric, get, names, register, reward, score
from swift_ext.metrics.tally import Share

__all__ = ["Box", "Metric", "Reference", "Score", "Share", "get", "names", "register", "reward", "score"]
