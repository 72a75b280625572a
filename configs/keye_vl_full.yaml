# Keye-VL 8B Preview: every weight, tower included.
#   swift-ext sft keye_vl_full --dataset yours.jsonl
# Weights, gradients and Adam take 16 bytes a weight, about 140 GB. To shard them over several GPUs, add
# `--deepspeed zero3 --torch_dtype bfloat16`: DeepSpeed keeps float32 copies of its own.
# Smallest card: 180 GB
model: Kwai-Keye/Keye-VL-8B-Preview
dataset: examples/data/image.jsonl
output_dir: output/keye_vl_full
system: You are a helpful assistant.  # what servers add, so train with it

ENV:
  MAX_PIXELS: 1003520  # 1,280 tokens an image
  SWIFT_EXT_SHARE_PREFIX: 32  # up to this many rows compute what they have in common once

tuner_type: full
freeze_vit: false
freeze_aligner: false
learning_rate: 1.0e-5
vit_lr: 2.0e-6
torch_dtype: float32  # in bfloat16, most updates would be too small to change a weight
bf16: true  # the products still run in bfloat16
fp16: false
attn_impl: sdpa

max_length: 4096  # two full-size images, and 1,500 tokens of text
strict: true  # stop at a broken row
truncation_strategy: delete  # drop and count an over-long one
packing: true  # a batch item is a pack of rows, up to max_length tokens

num_train_epochs: 1
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
gradient_checkpointing: true
warmup_ratio: 0.05
save_strategy: epoch
save_total_limit: 2
