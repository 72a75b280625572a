# InternVL3 2B: LoRA on images, through auto_ext.
#   swift-ext sft internvl_image --dataset yours.jsonl
# Smallest card: 16 GB
model: OpenGVLab/InternVL3-2B-hf
model_type: auto_ext
use_hf: true
check_model: false  # or ms-swift asks ModelScope about the model
dataset: examples/data/image.jsonl
output_dir: output/internvl_image

ENV:
  PROCESSOR_OPTIONS: '{"max_patches": 6}'  # tiles of 256 tokens, and a thumbnail on top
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

max_length: 4096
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
