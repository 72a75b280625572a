# Keye-VL 1.5 8B: LoRA on video, with slow and fast frames.
#   swift-ext sft keye_vl_1_5_video --dataset yours.jsonl
# Smallest card: 24 GB
model: Kwai-Keye/Keye-VL-1_5-8B
dataset: examples/data/video.jsonl
output_dir: output/keye_vl_1_5_video
system: You are a helpful assistant.  # what servers add, so train with it

ENV:
  MAX_PIXELS: 1003520  # 1,280 tokens an image
  VIDEO_TOTAL_PIXELS: 3612672  # 4,608 tokens a clip, shared by its slow and fast frames
  FPS_MAX_FRAMES: 64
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

max_length: 8192  # a full clip with its timestamps, a full-size image, and 1,500 tokens of text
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
