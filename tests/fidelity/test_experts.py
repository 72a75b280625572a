"""The Qwen mixtures of experts against plain transformers."""

import shutil

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from swift.arguments import SftArguments

from swift_ext.bridge.templates.encoded import loaded_row
from swift_ext.errors import SetupError
from swift_ext.families.registry import FAMILIES
from swift_ext.geometry.load import Load
from swift_ext.geometry.plan import IGNORE
from swift_ext.modeling.costs.sizes import ModelSizes
from swift_ext.runner.collate import collate, share_start
from swift_ext.runner.logprobs import supervised_loss
from tests.qwen import VIDEO_TOKENS, their_inputs, theirs
from tests.support import CLIP, MOE, ROOT, WIDE, assert_same, chat, checkpoint, forward, gradients, load, template_for

ROWS = [chat(f"<image>Question {number}?", "ab, cd and " * number + ".", images=[WIDE]) for number in (1, 2, 3)]


def plain_loss(family, rows, router_weight, **options):
    """transformers' model, and its loss on the rows as one padded batch."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint(family))
    images = transformers.AutoImageProcessor.from_pretrained(checkpoint(family), backend="pil")
    template = template_for(family, **options)
    batch = template.data_collator([template.encode(row) for row in rows])
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
    inputs.update(images([Image.open(path) for row in rows for path in row.get("images", ())], return_tensors="pt"))
    inputs["mm_token_type_ids"] = (batch["input_ids"] == model.config.image_token_id).long()
    model.config.text_config.router_aux_loss_coef = router_weight
    return model, model(**inputs, output_router_logits=True, use_cache=False).loss


@pytest.mark.parametrize("shared", [False, True], ids=["padded", "shared"])
@pytest.mark.parametrize("family", MOE)
def test_the_loss_with_its_routers_part_is_transformers(family, shared):
    model, tokenizer = load(family)
    template = template_for(tokenizer)
    rows = [loaded_row(template.encode(row)) for row in ROWS]
    batch = collate(share_start(rows) if shared else rows, template.preparer, template.pad_id, packed=shared)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    loss = supervised_loss(model.train(), batch, router_weight=0.5)[0] / (batch["targets"]["ids"] != IGNORE).sum()
    plain, expected = plain_loss(family, ROWS, 0.5)
    assert expected - plain_loss(family, ROWS, 0.0)[1] > 0.5
    assert_same(loss, expected, 1e-4)
    assert_same(gradients(model, loss), gradients(plain, expected), 1e-4)


def test_a_clip_gives_transformers_logits():
    model, tokenizer = load(MOE[0])
    template, row = template_for(tokenizer, VIDEO_TOKENS), chat("<video>What moves?", "Boxes do.", videos=[CLIP])
    logits = forward(model, template, template.data_collator([template.encode(row)])).logits
    assert_same(logits, theirs(MOE[0])[0](**their_inputs(MOE[0], row)).logits, 1e-4)


def test_experts_load_from_the_publishers_transposed_layout(tmp_path):
    folder = shutil.copytree(checkpoint(MOE[0]), tmp_path / "model")
    stored = load_file(folder / "model.safetensors")
    transposed = {name: each.mT.contiguous() for name, each in stored.items() if ".experts." in name}
    save_file({**stored, **transposed}, folder / "model.safetensors", {"format": "pt"})
    assert_same(load(MOE[0], folder)[0].state_dict(), stored, 0)


@pytest.mark.parametrize(
    ("family", "folder", "active"), [(MOE[0], "qwen3-vl-30b-a3b-instruct", 2.7e9), (MOE[1], "qwen3.5-35b-a3b", 2.4e9)]
)
def test_the_plan_counts_the_experts_that_a_token_uses(family, folder, active):
    if not (path := ROOT.parent / "shared" / "official" / folder).is_dir():
        pytest.skip("needs the published configuration")
    with torch.device("meta"):
        model = FAMILIES[family].model(transformers.AutoConfig.from_pretrained(path))
    sizes = ModelSizes.of(model, 4)
    assert sizes.weights.total > 30e9
    assert sizes.forward_flops(Load(tokens=1)) == pytest.approx(2 * active, rel=0.03)
    assert sizes.flops(Load(tokens=1)) == pytest.approx(6 * active, rel=0.03)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"target_parameters": ["mlp.experts.down_proj"]}, "--lora_dropout 0"),
        ({"router_aux_loss_coef": 0.1, "enable_dft_loss": True}, "usual loss"),
        ({"router_aux_loss_coef": 0.1, "gradient_checkpointing_kwargs": '{"use_reentrant": true}'}, "use_reentrant"),
        ({"model_type": "qwen3_vl_ext"}, "--model_type qwen3_vl_moe_ext"),
    ],
)
def test_flags_that_cannot_be_obeyed_are_refused(flags, message, tmp_path):
    common = {"model": checkpoint(MOE[0]), "model_type": MOE[0], "dataset": ["rows.jsonl"], "output_dir": str(tmp_path)}
    with pytest.raises(SetupError, match=message):
        SftArguments(**{**common, **flags})
