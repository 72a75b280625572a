# Nemotron Nano VL 8B: LoRA on images and video.
#   swift-ext sft nemotron_nano_vl --dataset yours.jsonl
# Smallest card: 24 GB
model: nvidia/Llama-3.1-Nemotron-Nano-VL-8B-V1
dataset: [examples/data/image.jsonl, examples/data/video.jsonl]
output_dir: output/nemotron_nano_vl

ENV:
  MAX_NUM: 12  # tiles an image; with the thumbnail, 3,328 tokens
  FPS_MAX_FRAMES: 12  # a tile of 256 tokens each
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

max_length: 8192  # two full-size images or clips, and 1,500 tokens of text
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
