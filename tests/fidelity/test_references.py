"""What the publishers' own code computes, reached through ms-swift's own calls."""

import json

import pytest
import torch
from swift.infer_engine import InferRequest, RequestConfig, TransformersEngine
from swift.loss import loss_map

from swift_ext.families.keye.slow_fast import slow_and_fast_sizes
from swift_ext.families.nemotron.tiling import tile_grid
from swift_ext.geometry import sizes
from tests.support import (
    ANSWERING,
    EMBED,
    FOLDERS,
    GENERATIVE,
    KEYE,
    REFERENCE,
    assert_same,
    cases,
    collate,
    environment,
    forward,
    gradients,
    load,
    mixed_rows,
    template_for,
)

CASES = [pytest.param(family, case, id=f"{family}-{case['name']}") for family in GENERATIVE for case in cases(family)]


def assert_reference_gradients(model, loss, expected):
    found = gradients(model, loss)
    names = [key.removeprefix("grad.") for key in expected if key.startswith("grad.")]
    assert names
    for name in names:
        wanted = expected[f"grad.{name}"]
        assert_same(found[name], wanted, 1e-4 * max(1.0, float(wanted.abs().max())))


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize(("family", "case"), CASES)
def test_training_matches(family, case, kernel):
    model, processor = load(family, attn_impl=kernel)
    template, expected = template_for(processor, case["env"]), case["expected"]
    encoded = template.encode(case["row"])
    assert encoded["input_ids"] == expected["input_ids"].tolist()
    assert encoded["labels"] == expected["labels"].tolist()
    for kind in ("image", "video"):
        pairs = zip(encoded["spans"], encoded["loaded"], strict=True)
        pixels = [loaded.data for span, loaded in pairs if span.media.kind == kind]
        if pixels:
            assert torch.equal(torch.cat(pixels), expected.get("tiles_uint8", expected.get(f"{kind}_patches_uint8")))
    batch = template.data_collator([encoded])
    if family in KEYE:
        assert torch.equal(batch["position_ids"][:, 0], expected["position_ids"])
    output = forward(model, template, batch)
    assert_same(output.logits[0], expected["logits"], 1e-4)
    assert_same(output.loss, expected["loss"], 1e-4)
    assert_reference_gradients(model, output.loss, expected)


@pytest.mark.parametrize(("family", "case"), CASES)
def test_greedy_reply_matches(family, case):
    model, processor = load(family)
    engine = TransformersEngine(model, template=template_for(processor, case["env"], "transformers"))
    request = InferRequest(**{**case["row"], "messages": case["row"]["messages"][:-1]})
    reply = engine.infer([request], RequestConfig(max_tokens=12, temperature=0, return_details=True))[0]
    expected = case["expected"]["greedy"].tolist()
    assert reply.choices[0].token_ids[: len(expected)] == expected


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("options", [{}, {"padding_side": "left"}, {"padding_free": True}], ids=str)
@pytest.mark.parametrize("case", list(cases(EMBED)), ids=lambda case: case["name"])
def test_embedder_matches(case, options, kernel):
    model, processor = load(EMBED, attn_impl=kernel)
    template, expected = template_for(processor, **options), case["expected"]
    encoded = template.encode(case["row"])
    for side in ("anchor", "positive"):
        assert encoded[f"{side}_input_ids"] == expected[f"{side}.input_ids"].tolist()
    for index, ids in enumerate(encoded["negative_input_ids"]):
        assert ids == expected[f"negative{index}.input_ids"].tolist()
        for loaded in encoded["negative_loaded"][index]:
            assert torch.equal(loaded.data, expected[f"negative{index}.tiles_uint8"])
    batch = template.data_collator([encoded])
    labels = batch.pop("labels")
    assert torch.equal(labels, expected["labels"])
    output = forward(model, template, batch)
    assert_same(output.last_hidden_state, expected["embedding"], 1e-4)
    with environment(case["env"]):
        loss = loss_map["infonce"](None, None)(output, labels)
    assert_same(loss, expected["loss"], 1e-4)
    assert_reference_gradients(model, loss, expected)


@pytest.mark.parametrize("options", [{}, {"padding_side": "left"}, {"padding_free": True}], ids=str)
@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ANSWERING)
def test_a_row_gives_the_same_logits_alone_as_in_a_mixed_batch(family, kernel, options):
    model, processor = load(family, attn_impl=kernel)
    template, plain = template_for(processor, **options), template_for(processor)
    batch = collate(template, mixed_rows(family))
    together = forward(model, template, batch).logits
    together = together[batch["attention_mask"].bool()] if "attention_mask" in batch else together[0]
    alone = [forward(model, plain, collate(plain, [row])).logits[0] for row in mixed_rows(family)]
    assert_same(together, torch.cat(alone), 2e-5)


@pytest.mark.parametrize("family", ANSWERING)
def test_generation_is_the_same_in_a_batch_with_samples_and_with_beams(family):
    model, processor = load(family)
    template = template_for(processor, mode="transformers")
    requests = [InferRequest(**{**row, "messages": row["messages"][:-1]}) for row in mixed_rows(family)]

    def replies(batch_size, **options):
        engine = TransformersEngine(model, template=template, max_batch_size=batch_size)
        results = engine.infer(requests, RequestConfig(max_tokens=6, return_details=True, **options), use_tqdm=False)
        return [[choice.token_ids for choice in result.choices] for result in results]

    greedy = replies(1, temperature=0)
    assert replies(4, temperature=0) == greedy
    assert replies(4, temperature=1, top_k=1, n=2) == [choices * 2 for choices in greedy]
    assert replies(4, temperature=0, num_beams=2) == replies(1, temperature=0, num_beams=2)


def geometry(family):
    return json.loads((FOLDERS[family] / "geometry.json").read_text())


@pytest.mark.parametrize("family", KEYE)
def test_image_sizes(family):
    for width, height, most, *resized in geometry(family)["images"]:
        assert list(sizes.fit((width, height), 28, 3136, most)) == resized


def test_preview_frame_counts():
    limits = template_for("keye_vl", {}).preparer.limits
    for total, rate, count in geometry("keye_vl")["videos"]:
        assert sizes.paired_frame_count(total, rate, limits.fps, limits.fps_min_frames, limits.fps_max_frames) == count


def test_slow_and_fast_counts_and_budgets():
    limits = template_for("keye_vl_1_5", {}).preparer.limits
    least, most, budget = limits.video_min_pixels, limits.video_max_pixels, limits.video_total_pixels
    for total, rate, count in geometry("keye_vl_1_5")["videos"]:
        assert sizes.frame_count(total, rate, limits.fps, limits.fps_min_frames, budget // least) == max(count, 1)
    for width, height, slow, fast, *expected in geometry("keye_vl_1_5")["budgets"]:
        slow_size, fast_size = slow_and_fast_sizes((width, height), slow, fast, 28, least, most, budget)
        assert [*slow_size, *fast_size] == expected


def test_tile_grids():
    table = json.loads((REFERENCE / "nemotron-vl" / "tiling.json").read_text())
    for width, height, most, _, columns, rows, *_ in table["rows"]:
        assert tile_grid((width, height), table["tile_size"], table["min_tiles"], most) == (columns, rows)
