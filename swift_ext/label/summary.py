"""What the terminal and the page say of a labelling."""

from __future__ import annotations

from swift_ext.label.run import Labelling
from swift_ext.metrics.threshold import RISK, Calibration

SURE = f"{1 - RISK:.0%} confidence"


def sentences(result: Labelling) -> list[str]:
    found = [f"{result.lines - result.failed:,} of {result.lines:,} rows are labelled, by {result.checkpoint}."]
    if result.failed:
        found.append(f"{result.failed:,} failed. They come first, with no answer, and the column error says why.")
    calibration = result.calibration
    if calibration is None:
        return [*found, "The column review is empty. --calibrate val.jsonl --accuracy 0.98 would fill it."]
    if calibration.chosen is None:
        return [*found, _why_no_promise(calibration), "So all are marked for review."]
    chosen = calibration.chosen
    return [
        *found,
        f"{result.to_review:,} ({result.to_review / result.lines:.1%}) need review: those with a confidence below "
        f"{chosen.threshold:g}{', and those that failed' if result.failed else ''}.",
        f"With {SURE}, at least {_percent(calibration)} of the rest are right, if the files are like the rows of "
        f"--calibrate. Of those {calibration.rows:,}, {chosen.rows:,} would pass, with {chosen.accuracy:.1%} right.",
    ]


def _why_no_promise(calibration: Calibration) -> str:
    goal = f"{_percent(calibration)} with {SURE}"
    least = f"With every answer right, it takes {calibration.fewest_draws:,} rows about different files."
    if needed := calibration.rows_needed():
        return f"{calibration.rows:,} rows are too few to promise {goal}. About {needed:,} like them would do. {least}"
    best = max((each.accuracy for each in calibration.candidates), default=0)
    return f"No threshold can promise {goal}: the best has {best:.1%} right. Train on, or lower --accuracy. {least}"


def _percent(calibration: Calibration) -> str:
    return f"{100 * calibration.accuracy:g}%"
