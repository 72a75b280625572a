"""Each way of doing less work gives the plain path's loss and gradients."""

import math
import re
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from transformers import Gemma3TextConfig, Gemma3TextModel, modeling_flash_attention_utils
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from swift_ext import SetupError
from swift_ext.bridge.templates.encoded import row_plan
from swift_ext.modeling import loss as chunked
from swift_ext.modeling.speedups.fused_lora import FusedLora
from swift_ext.modeling.speedups.selective_recompute import SelectiveRecompute
from swift_ext.modeling.speedups.tower import Buckets, CompiledTower
from swift_ext.runner.logprobs import supervised_loss
from swift_ext.runner.prefixes import Tokens
from swift_ext.runner.trees import find_groups
from swift_ext.settings import Settings
from tests.support import (
    ANSWERING,
    CLIP,
    EMBED,
    EVERY,
    FAMILIES,
    NO_VIDEO,
    ONE_SEQUENCE,
    QWEN,
    SMOL,
    TALL,
    WIDE,
    assert_same,
    chat,
    collate,
    forward,
    gradients,
    load,
    mixed_rows,
    template_for,
)
from tests.training import some_rows

loaded = cache(load)


class Shapes(TorchDispatchMode):
    """The shape of every tensor that an operator returns, forward and backward."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen.update(tuple(leaf.shape) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def noise(seed, width, height):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (height, width, 3), dtype=np.uint8))


def plain_loss(model, template, rows):
    """Each row alone, over full logits: the mean weighted loss, and which tokens were predicted."""
    total, correct = 0, []
    for row in rows:
        batch = collate(template, [row])
        logits, labels = forward(model, template, batch).logits[0, :-1], batch["labels"][0, 1:]
        weights = batch["loss_scale"][0, 1:] if "loss_scale" in batch else 1
        total += (F.cross_entropy(logits, labels, reduction="none") * weights).sum()
        correct += (logits.argmax(-1) == labels)[labels != -100].tolist()
    return total / len(correct), correct


def fast_loss(model, template, batch):
    total, correct = supervised_loss(lambda **inputs: forward(model, template, inputs), batch)
    return total / len(correct), correct.tolist()


def assert_same_step(model, found, expected):
    assert found[1] == expected[1]
    assert_same(found[0], expected[0])
    assert_same(gradients(model, found[0]), gradients(model, expected[0]))


def shared_batch(template, rows, most=4):
    """The rows grouped as training groups them, and their order in the batch."""
    planned = [template.plan(row) for row in rows]
    plans = [row_plan(each) for each in planned]
    groups = find_groups([Tokens.of(plan).shareable() for plan in plans], [*map(len, plans)], most, 10**6, seed=0)
    for group in groups:
        for index, shared in zip(group.rows, (0, *group.shared), strict=True):
            planned[index]["shared"] = shared
            template.load(planned[index])
    order = [index for group in groups for index in group.rows]
    return template.data_collator([planned[index] for index in order]), order


OPENINGS = [
    (("<image>",), {"images": [WIDE]}),
    (("<image>",), {"images": [noise(0, 56, 56)]}),
    (("<image>",), {"images": [noise(1, 56, 56)]}),
    (("<image>First?", "A supervised turn.", ""), {"images": [WIDE]}),
    (("<image><video>",), {"images": [WIDE], "videos": [CLIP]}),
    (("Text that many rows begin with. " * 3,), {}),
]
words = st.text("ab ?", min_size=1, max_size=5).map(lambda text: f"{text}.")


@st.composite
def related_rows(draw, family):
    rows, openings = [], [each for each in OPENINGS if family not in NO_VIDEO or "videos" not in each[1]]
    for _ in range(draw(st.integers(2, 6))):
        (*earlier, opening), given_media = draw(st.sampled_from(openings))
        question = draw(words) + opening if draw(st.integers(0, 4)) == 4 else opening + draw(words)
        rows.append(chat(*earlier, question, draw(words), **given_media, **ONE_SEQUENCE))
        for message in rows[-1]["messages"][1::2]:
            message["loss_scale"] = draw(st.sampled_from([0.5, 1.0, 2.0]))
    return rows


@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_shared_prefixes_give_the_same_loss_and_gradients(family):
    saved = []

    @settings(max_examples=15)
    @given(related_rows(family), st.sampled_from(["sdpa", "eager"]), st.integers(2, 4))
    def check(rows, kernel, most):
        model, processor = loaded(family, attn_impl=kernel)
        plain, packed = (template_for(processor, is_binary_loss_scale=False, padding_free=on) for on in (False, True))
        batch, order = shared_batch(packed, rows, most)
        saved.append(batch["layout"].tokens - batch["layout"].slots)
        expected = plain_loss(model, plain, [rows[index] for index in order])
        assert_same_step(model, fast_loss(model, packed, batch), expected)

    check()
    assert sum(map(bool, saved)) > 5


@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_a_row_cannot_see_its_siblings_and_the_image_runs_once(family):
    model, processor = loaded(family)
    template = template_for(processor, padding_free=True)

    def reply_logits(changed):
        rows = [chat(f"<image>{text}", "Reply.", images=[WIDE]) for text in ("One?", changed, "Three?")]
        batch, order = shared_batch(template, rows)
        assert len(batch["media"].items) == 1
        logits, targets = forward(model, template, batch).logits[0], batch["targets"]
        return [logits[targets["index"][targets["rows"] == order.index(row)]] for row in range(3)]

    before, after = reply_logits("Two?"), reply_logits("Quite another question?")
    assert_same(before[::2], after[::2], 1e-6)
    assert (before[1] - after[1]).abs().max() > 1e-2


def test_media_is_shared_by_content_and_only_where_rows_agree():
    template = template_for("keye_vl", padding_free=True)

    def computed(*rows):
        return len(shared_batch(template, [chat(text, "A", images=[image]) for text, image in rows])[0]["media"].items)

    assert computed(("<image>A", WIDE), ("<image>B", Image.open(TALL)), ("<image>C", WIDE)) == 2
    assert computed(("<image>A", noise(0, 56, 56)), ("<image>B", noise(0, 56, 56))) == 1
    assert computed(("<image>A", noise(0, 56, 56)), ("<image>B", noise(1, 56, 56))) == 2
    assert computed(("A<image>", WIDE), ("B<image>", WIDE)) == 2


@pytest.mark.parametrize("head", ["plain", "lora", "saved"])
@pytest.mark.parametrize("options", [{}, {"padding_side": "left"}, {"padding_free": True}], ids=str)
def test_the_chunked_loss_is_the_plain_one(monkeypatch, options, head):
    monkeypatch.setitem(chunked.CHUNK_LOGITS, "cpu", 288 * 7)
    model, processor = load("keye_vl")
    if head != "plain":
        wrapped = {"target_modules": ["lm_head"]} if head == "lora" else {"modules_to_save": ["lm_head"]}
        model = get_peft_model(model, LoraConfig(**{"target_modules": ["o_proj"], **wrapped}, init_lora_weights=False))
    template = template_for(processor, **options)
    found = fast_loss(model, template, collate(template, mixed_rows()))
    assert_same_step(model, found, plain_loss(model, template_for(processor), mixed_rows()))


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_no_tensor_spans_the_pack_twice_or_the_vocabulary_and_the_length(monkeypatch, kernel):
    monkeypatch.setitem(chunked.CHUNK_LOGITS, "cpu", 288 * 7)
    model, processor = loaded("keye_vl", attn_impl=kernel)
    template = template_for(processor, padding_free=True)
    batch = shared_batch(template, mixed_rows() * 2 + some_rows("keye_vl"))[0]
    length, patches = batch["input_ids"].shape[1], len(batch["pixel_values"])

    def wasteful(loss):
        with Shapes() as shapes:
            loss().backward()
        assert not any(shape.count(length) > 1 or shape.count(patches) > 1 for shape in shapes.seen)
        return [shape for shape in shapes.seen if shape[-1:] == (288,) and math.prod(shape[:-1]) > 64]

    assert not wasteful(lambda: fast_loss(model, template, batch)[0])
    assert wasteful(lambda: forward(model, template, batch).loss)


def lean_layers(decoder):
    speedups = [FusedLora(decoder), SelectiveRecompute(decoder)]
    assert [speedup.switch_on() for speedup in speedups] == ["", ""]
    return speedups


def rewritten(model):
    """Each module that has a `forward` of its own, with it."""
    return {module: module.forward for module in model.modules() if "forward" in vars(module)}


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("tuning", ["full", "lora", "dora"])
@pytest.mark.parametrize("family", ["keye_vl", "nemotron_nano_vl", *QWEN])
def test_lean_layers_give_the_same_gradients_with_less_work(family, tuning, reentrant):
    model, processor = load(family)
    decoder = model.get_decoder()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if tuning != "full":
        options = {"lora_alpha": 4, "lora_dropout": 0.2, "init_lora_weights": False, "use_dora": tuning == "dora"}
        model = get_peft_model(model, LoraConfig(target_modules=["o_proj", "up_proj", "down_proj"], **options))
    template = template_for(processor)
    batch = collate(template, mixed_rows())

    def step():
        torch.manual_seed(0)
        with FlopCounterMode(display=False) as counter:
            loss = forward(model.train(), template, batch).loss
            return loss, gradients(model, loss), counter.get_total_flops()

    *expected, plain_flops = step()
    own_forwards = rewritten(decoder)
    speedups = lean_layers(decoder)
    *found, lean_flops = step()
    assert_same(found, expected)
    skipped = 2 * batch["input_ids"].numel() * decoder.config.intermediate_size * 64 * len(decoder.layers)
    if reentrant or tuning != "full":
        assert plain_flops - lean_flops == (0 if tuning == "dora" else skipped)
    if tuning == "lora":
        with model.disable_adapter():
            assert_same(forward(model, template, batch).loss, forward(load(family)[0], template, batch).loss)
    for speedup in speedups:
        speedup.switch_off()
    *found, flops = step()
    assert_same(found, expected, 0)
    assert flops == plain_flops and rewritten(decoder) == own_forwards


def test_lean_layers_leave_an_untested_class_alone():
    """Gemma normalises the output of `down_proj`, so the recomputation needs it."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 2, "vocab_size": 8}
    decoder = Gemma3TextModel(Gemma3TextConfig(**sizes)).train()
    decoder.gradient_checkpointing_enable({"use_reentrant": True})

    def step():
        return gradients(decoder, decoder(torch.tensor([[3, 4, 5]]), use_cache=False)[0].sin().sum())

    expected = step()
    assert "not tested" in SelectiveRecompute(decoder).switch_on()
    assert_same(step(), expected, 0)


def emulated_flash(query, key, value, mask, *, is_causal, softmax_scale, cu_seq_lens_q=None, cu_seq_lens_k=None, **_):
    """flash-attn's documented behaviour: heads last but one, and a causal mask aligned with the last key."""
    if cu_seq_lens_q is not None:
        sizes = cu_seq_lens_q.diff().tolist(), *[cu_seq_lens_k.diff().tolist()] * 2
        parts = zip(*(each.split(size, 1) for each, size in zip((query, key, value), sizes, strict=True)), strict=True)
        return torch.cat([emulated_flash(*p, None, is_causal=is_causal, softmax_scale=softmax_scale) for p in parts], 1)
    seen = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool)
    seen = seen.tril(key.shape[1] - query.shape[1]) if is_causal else seen
    seen = seen if mask is None else seen & mask.bool()[:, None, None]
    heads_first = (each.transpose(1, 2) for each in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, seen, scale=softmax_scale, enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_flash_attention_is_given_the_right_borders(monkeypatch, family, shared):
    model, processor = load(family)
    template, rows = template_for(processor, padding_free=shared), mixed_rows(family) * 2
    batch, order = shared_batch(template, rows) if shared else (collate(template, rows), range(len(rows)))
    expected = plain_loss(model, template_for(processor), [rows[index] for index in order])
    monkeypatch.setattr(modeling_flash_attention_utils, "_flash_attention_forward", emulated_flash)
    monkeypatch.setattr("transformers.integrations.flash_attention._flash_attention_forward", emulated_flash)
    monkeypatch.setattr("swift_ext.modeling.attention._dense", None)
    # As transformers does when it loads a kernel from the hub.
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "kernels-community/flash-attn2", flash_attention_forward)
    model.config._attn_implementation = "kernels-community/flash-attn2" if shared else "flash_attention_2"
    assert_same_step(model, fast_loss(model, template, batch), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kernel", ["sdpa", "flash_attn"])
@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_shared_packs_in_bfloat16_on_a_gpu(family, kernel):
    if kernel == "flash_attn":
        pytest.importorskip("flash_attn")
    exact, processor = load(family)
    expected = plain_loss(exact, template_for(processor), mixed_rows(family) * 2)[0]
    model = load(family, torch_dtype=torch.bfloat16, device_map="cuda:0", attn_impl=kernel)[0]
    template = template_for(processor, padding_free=True)
    found = fast_loss(model, template, shared_batch(template, mixed_rows(family) * 2)[0])[0]
    assert found.item() == pytest.approx(expected.item(), rel=0.02)
    ours, theirs = (
        torch.cat([*map(torch.flatten, gradients(*pair).values())]) for pair in ((model, found), (exact, expected))
    )
    assert F.cosine_similarity(ours.float().cpu(), theirs, dim=0) > 0.98


def embeds(model, template, rows):
    return template._post_encode(model, collate(template, rows))["inputs_embeds"]


@pytest.mark.parametrize("family", [*EVERY, *QWEN])
def test_buckets_change_no_feature_or_gradient(family):
    model, processor = loaded(family)
    template, stage = template_for(processor), model.vision_stage
    buckets, before = Buckets(stage, (50, 1001) if "keye" in family or family in QWEN else (11, 64)), stage.padding
    buckets.switch_on()
    found, padding = embeds(model, template, some_rows(family)), stage.padding
    buckets.switch_off()
    expected = embeds(model, template, some_rows(family))
    assert stage.padding == padding > before
    assert_same(found, expected)
    assert_same(gradients(model, found.sin().mean()), gradients(model, expected.sin().mean()))


@pytest.mark.parametrize(
    ("family", "buckets"),
    [
        ("keye_vl", "32,96,200"),
        ("nemotron_nano_vl", "auto"),
        (EMBED, "auto"),
        (SMOL, "1,2"),
        (QWEN[0], "64,200"),
        (QWEN[1], "64,150"),
    ],
)
def test_a_compiled_tower_makes_one_graph_for_each_bucket(family, buckets):
    torch.compiler.reset()
    (model, processor), reference = load(family), loaded(family)[0]
    graphs = []
    template, stage = template_for(processor, {}, "transformers"), model.vision_stage
    compiled = CompiledTower(stage, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    assert "without buckets" in compiled.switch_on() and not compiled.is_on
    sizes = Settings((("SWIFT_EXT_VISION_BUCKETS", buckets),)).vision_buckets(template.preparer.auto_buckets)
    assert Buckets(stage, sizes).switch_on() == compiled.switch_on() == ""
    rng, patches = np.random.default_rng(0), []
    for seed in range(100):
        images = [noise(seed, *rng.integers(20, 190, 2)) for _ in range(rng.integers(1, 3))]
        batch = collate(template, [chat("Hi", images=images)])
        patches.append(len(batch["pixel_values"]))
        with torch.no_grad():
            assert_same(model(**batch)[0], reference(**batch)[0], 2e-5)
    assert 1 < len(graphs) <= len(sizes) < len(set(patches))
    assert max(patches) > max(sizes)
    compiled.switch_off()
    torch.compiler.reset()
    graphs.clear()
    model(**collate(template, [chat("Hi", images=[noise(0, 30, 30)])]))
    assert not graphs


def test_bucket_settings():
    def buckets(**env):
        return Settings(tuple(env.items())).vision_buckets((1, 2, 4, 8))

    assert buckets() == buckets(SWIFT_EXT_VISION_BUCKETS="None", VLLM_MULTIMODAL_BUCKETS="3") == ()
    assert buckets(SWIFT_EXT_VISION_BUCKETS="auto") == (1, 2, 4, 8)
    assert buckets(VLLM_MULTIMODAL_BUCKETS="6, 2") == (2, 6)
    with pytest.raises(SetupError, match="SWIFT_EXT_VISION_BUCKETS"):
        buckets(SWIFT_EXT_VISION_BUCKETS="2,x")


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", [*ANSWERING, *QWEN])
def test_a_dummy_that_overflows_changes_nothing(family, checkpointing):
    model, processor = load(family, torch_dtype=torch.float16)
    if checkpointing:
        model.train().gradient_checkpointing_enable({"use_reentrant": True})
    template = template_for(processor)
    batch = collate(template, [chat("Hi", "There.")])
    expected = model(input_ids=batch["input_ids"], labels=batch["labels"]).loss
    wanted = gradients(model, expected)
    for name, parameter in model.tower.named_parameters():
        if re.search(r"mlp\.(fc|linear_fc|up|down)", name):
            parameter.data.fill_(6e4)
    seen = []
    model.projectors[0].register_forward_hook(lambda _, __, output: seen.append(output.isfinite().all().item()))
    found = forward(model, template, batch).loss
    assert seen == [False]
    assert found == expected
    for name, gradient in gradients(model, found).items():
        assert torch.equal(gradient, wanted.pop(name, torch.zeros_like(gradient))), name
    assert not wanted
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    # A real image that overflows must still show.
    real = gradients(model, forward(model, template, collate(template, mixed_rows()[1:2])).loss)
    assert not all(g.isfinite().all() for name, g in real.items() if name.startswith(model.projector_names))


def test_a_frozen_tower_on_one_process_skips_the_dummy_and_keeps_no_graph():
    model, processor = load("keye_vl")
    model.tower.requires_grad_(False)
    model.projectors[0].requires_grad_(False)
    template, seen = template_for(processor), []
    model.tower.register_forward_hook(lambda _, __, output: seen.append(output.requires_grad))
    forward(model, template, collate(template, [chat("Hi", "There.")]))
    assert seen == []
    forward(model, template, collate(template, mixed_rows()))
    assert seen == [False]


@pytest.mark.parametrize("fault", ["fewer pads", "more pads", "fewer pixels"])
@pytest.mark.parametrize("family", ANSWERING)
def test_pad_tokens_are_counted_against_features(family, fault):
    model, processor = loaded(family)
    template = template_for(processor)
    batch = collate(template, mixed_rows()[1:2])
    span = batch["media"].items[0].span
    if fault == "fewer pixels":
        batch["pixel_values"] = batch["pixel_values"][:-1]
    else:
        ids = batch["input_ids"][0]
        pad = span.runs()[0][0]
        ids[pad if fault == "fewer pads" else -2] = 65 if fault == "fewer pads" else ids[pad]
    with pytest.raises(ValueError, match="pad tokens"):
        forward(model, template, batch)


@pytest.mark.parametrize("family", FAMILIES)
def test_pixels_without_their_media_are_refused(family):
    model, processor = loaded(family)
    batch = collate(template_for(processor), some_rows(family)[1:2])
    with pytest.raises(ValueError, match="`media`"):
        model(input_ids=batch["input_ids"], pixel_values=batch["pixel_values"])


def test_a_step_reads_from_the_device_once_however_many_images():
    """Reading a value is what makes the host wait for a GPU."""
    model, processor = loaded("keye_vl")
    template = template_for(processor, padding_free=True)

    def reads(count):
        batch = collate(template, [chat("<image>", "A", images=[noise(n, 56, 28 + 28 * n)]) for n in range(count)])
        seen = []

        class Reads(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                seen.append(function.__name__)
                return function(*args, **(kwargs or {}))

        with Reads():
            fast_loss(model, template, batch)
        return sum(name in ("item", "tolist", "__bool__", "__int__", "__index__", "nonzero", "cpu") for name in seen)

    assert 0 < reads(1) == reads(6)
