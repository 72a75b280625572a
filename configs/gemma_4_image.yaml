# Gemma 4 E2B: LoRA on images, through auto_ext.
#   swift-ext sft gemma_4_image --dataset yours.jsonl
# Smallest card: 24 GB
model: google/gemma-4-E2B-it
model_type: auto_ext
use_hf: true
check_model: false  # or ms-swift asks ModelScope about the model
dataset: examples/data/image.jsonl
output_dir: output/gemma_4_image

ENV:
  PROCESSOR_OPTIONS: '{"max_soft_tokens": 280}'  # for each image: 70, 140, 280, 560 or 1120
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
