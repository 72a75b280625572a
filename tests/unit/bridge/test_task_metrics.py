"""What `--eval_metric` turns on, and what it refuses."""

import pytest
from swift.arguments import SftArguments

from swift_ext import SetupError
from tests.support import checkpoint


@pytest.fixture
def parse(tmp_path):
    given = {"model": checkpoint("keye_vl"), "dataset": ["a.jsonl"], "val_dataset": ["b.jsonl"], "report_to": ["none"]}
    return lambda **flags: SftArguments(**{**given, "output_dir": str(tmp_path), "torch_dtype": "float32", **flags})


def test_our_metrics_generate_and_ms_swifts_are_left_alone(parse):
    for name, wanted in {
        "wer,json": (True, "wer", False),
        "iou": (True, "iou", True),
        "acc": (False, "loss", False),
    }.items():
        args = parse(eval_metric=name)
        assert (args.predict_with_generate, args.metric_for_best_model, args.greater_is_better) == wanted


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"eval_metric": "retrieval"}, "exact, anls.*nlg"),
        ({"val_dataset": []}, "needs rows"),
        ({"metric_for_best_model": "loss"}, "reports only exact"),
    ],
)
def test_what_cannot_be_scored_is_refused(parse, flags, message):
    with pytest.raises(SetupError, match=message):
        parse(**{"eval_metric": "exact", **flags})
