# Qwen2.5-VL 7B: LoRA on images.
#   swift-ext sft qwen2_5_vl_image --dataset yours.jsonl
# Smallest card: 24 GB
model: Qwen/Qwen2.5-VL-7B-Instruct
model_type: qwen2_5_vl_ext
dataset: examples/data/image.jsonl
output_dir: output/qwen2_5_vl_image

ENV:
  IMAGE_MAX_TOKEN_NUM: 1280
  SWIFT_EXT_SHARE_PREFIX: 32  # up to this many rows compute what they have in common once
  SWIFT_EXT_FEATURE_CACHE: output/feature_cache  # later epochs skip the frozen tower

tuner_type: lora
lora_rank: 16
lora_alpha: 32
lora_dropout: 0
freeze_vit: true
freeze_aligner: true
learning_rate: 1.0e-4
torch_dtype: bfloat16
attn_impl: sdpa

max_length: 4096  # two full-size images, and 1,500 tokens of text
strict: true  # stop at a broken row
truncation_strategy: delete  # drop and count an over-long one
packing: true  # a batch item is a pack of rows, up to max_length tokens

num_train_epochs: 3
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
gradient_checkpointing: true
warmup_ratio: 0.05
save_strategy: epoch
save_total_limit: 2
