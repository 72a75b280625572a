"""A step at real sizes, on hollow tensors. `python -m experiments recipe_memory` takes one of every recipe."""

from experiments import recipe_memory
from experiments.recipe_memory import CONFIGS, GB, emulate, estimate_of, named_card, unequal_replies


def test_one_long_reply_beside_short_ones_fits_an_h100_without_the_scan_kernel(tmp_path):
    """Padded to the longest, these replies took Qwen3.5 9B 203 GB."""
    estimate = estimate_of("qwen3_5_image", unequal_replies, tmp_path)
    assert (estimate.largest.continuations, estimate.largest.tokens > 3800) == (16, True)
    recomputing, auto = emulate(estimate, 80, scan_kernel=False)
    assert recomputing.is_predicted and auto.is_predicted
    assert 18 * GB < recomputing.emulated < 23 * GB and 50 * GB < auto.emulated < 70 * GB


def test_every_recipe_for_a_gpu_names_its_smallest_card():
    for_a_cpu = {recipe.stem for recipe in CONFIGS.glob("*.yaml") if named_card(recipe) not in recipe_memory.CARDS}
    assert all(name.startswith(("demo", "smolvlm")) for name in for_a_cpu), for_a_cpu
