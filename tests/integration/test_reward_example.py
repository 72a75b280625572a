"""The example that learns by GRPO, run whole as a user runs it."""

from tests.integration.test_examples import results_of


def test_digits_are_learnt_from_the_reward_alone(tmp_path):
    results = results_of("examples/reward.py", tmp_path)
    assert results["before_accuracy"] < 0.2
    assert results["accuracy"] >= 0.6
