"""Jobs with the flags of ms-swift's examples for Qwen, and only the model type added.

Steps are few, and there is no `--attn_impl flash_attn`, which needs a GPU.
"""

import shlex

import pytest

from tests import jobs
from tests.qwen import QWEN2_5, QWEN3, QWEN3_5
from tests.support import checkpoint
from tests.training import some_rows, weights_in, write_rows

TOKENS = {"IMAGE_MAX_TOKEN_NUM": 16, "VIDEO_MIN_TOKEN_NUM": 4, "VIDEO_MAX_TOKEN_NUM": 8, "FPS_MAX_FRAMES": 4}
EVERY = (
    "--torch_dtype bfloat16 --per_device_train_batch_size 1 --per_device_eval_batch_size 1 --learning_rate 1e-3 "
    "--gradient_accumulation_steps 1 --max_steps 2 --save_total_limit 2 --logging_steps 1 --max_length 2048 "
    "--warmup_ratio 0.05 --load_from_cache_file true --dataloader_num_workers 0 --report_to none"
)
HELD_OUT = "--split_dataset_ratio 0.25 --eval_steps 2 --save_steps 2"
LORA = "--tuner_type lora --lora_rank 8 --lora_alpha 32 --target_modules all-linear"
FROZEN = "--freeze_vit true --freeze_aligner true"
EXAMPLES = {
    "packed mix of text, images and video": (
        QWEN3,
        f"sft {LORA} {FROZEN} {HELD_OUT} --padding_free true --packing true --gradient_checkpointing true "
        "--vit_gradient_checkpointing false",
    ),
    "LoRA on the decoder and the tower in full": (
        QWEN2_5,
        f"sft --tuner_type lora_llm --lora_rank 16 --lora_alpha 32 --vit_lr 1e-5 --aligner_lr 1e-5 {HELD_OUT} "
        "--save_only_model true --deepspeed zero2",
    ),
    "all weights, with a checkpointed tower": (
        QWEN2_5,
        f"sft --tuner_type full --freeze_vit false --freeze_aligner false {HELD_OUT} --gradient_checkpointing true "
        "--vit_gradient_checkpointing true --padding_free true --save_only_model true",
    ),
    "a packed stream": (
        QWEN2_5,
        f"sft {LORA} --streaming true --shuffle_buffer_size 4 --packing true --save_strategy epoch --max_epochs 5",
    ),
    "without thinking, grouped by length": (
        QWEN3_5,
        f"sft {LORA} {HELD_OUT} --add_non_thinking_prefix true --loss_scale ignore_empty_think --group_by_length true",
    ),
    "packed preferences": (
        QWEN2_5,
        f"rlhf --rlhf_type dpo --tuner_type full {FROZEN} {HELD_OUT} --rpo_alpha 0.1 --packing true "
        "--save_only_model true",
    ),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_trains_with_only_the_model_type_added(tmp_path, name):
    family, line = EXAMPLES[name]
    rows = [{**row, "rejected_response": "No."} if "dpo" in line else row for row in some_rows(family)]
    files = {"model": checkpoint(family), "dataset": write_rows(tmp_path / "rows.jsonl", rows), "output_dir": "out"}
    ranks = 2 if "--deepspeed" in line else 1
    jobs.job(*shlex.split(f"{line} {EVERY}"), folder=tmp_path, env=TOKENS, ranks=ranks, model_type=family, **files)
    last = max(tmp_path.glob("out/*/checkpoint-*"))
    start, trained = weights_in(checkpoint(family)), weights_in(last)
    assert all(tensor.isfinite().all() for tensor in trained.values())
    moved = [
        tensor - start[key].to(tensor) if key in start else tensor * ("lora_B" in key)
        for key, tensor in trained.items()
    ]
    assert any(tensor.any() for tensor in moved)
