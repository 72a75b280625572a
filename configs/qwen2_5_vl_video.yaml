# Qwen2.5-VL 7B: LoRA on video files or lists of frames.
#   swift-ext sft qwen2_5_vl_video --dataset yours.jsonl
# Smallest card: 24 GB
model: Qwen/Qwen2.5-VL-7B-Instruct
model_type: qwen2_5_vl_ext
dataset: examples/data/video.jsonl
output_dir: output/qwen2_5_vl_video

ENV:
  IMAGE_MAX_TOKEN_NUM: 1280
  VIDEO_MAX_TOKEN_NUM: 256  # for each pair of frames
  FPS_MAX_FRAMES: 32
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

max_length: 8192  # a full clip, two full-size images, and 1,500 tokens of text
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
