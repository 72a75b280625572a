# Keye-VL 8B Preview: full tuning of the decoder and projector under ZeRO-3. Needs the `deepspeed` extra.
#   NPROC_PER_NODE=8 swift-ext sft keye_vl_zero3 --dataset yours.jsonl
# Smallest card: 32 GB, for each of 8
model: Kwai-Keye/Keye-VL-8B-Preview
dataset: [examples/data/text.jsonl, examples/data/image.jsonl, examples/data/video.jsonl]
output_dir: output/keye_vl_zero3
system: You are a helpful assistant.  # what servers add, so train with it

ENV:
  MAX_PIXELS: 1003520  # 1,280 tokens an image
  VIDEO_MAX_PIXELS: 200704  # 256 tokens a frame
  FPS_MAX_FRAMES: 16
  SWIFT_EXT_SHARE_PREFIX: 32  # up to this many rows compute what they have in common once
  SWIFT_EXT_FEATURE_CACHE: output/feature_cache  # later epochs skip the frozen tower

deepspeed: zero3  # weights, gradients and optimiser states are all sharded
tuner_type: full
freeze_vit: true
freeze_aligner: false
learning_rate: 1.0e-5
torch_dtype: bfloat16
attn_impl: sdpa

max_length: 8192  # a full clip, two full-size images, and 1,500 tokens of text
strict: true  # stop at a broken row
truncation_strategy: delete  # drop and count an over-long one
packing: true  # a batch item is a pack of rows, up to max_length tokens

num_train_epochs: 3
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
gradient_checkpointing: true
warmup_ratio: 0.05
save_strategy: epoch
save_total_limit: 2
