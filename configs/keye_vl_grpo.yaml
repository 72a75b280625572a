# Keye-VL 8B Preview: GRPO with LoRA, rewarded for answers close to each row's `solution` or last reply.
#   swift-ext rlhf keye_vl_grpo --dataset yours.jsonl
# Smallest card: 48 GB
model: Kwai-Keye/Keye-VL-8B-Preview
dataset: examples/data/image.jsonl
output_dir: output/keye_vl_grpo
system: You are a helpful assistant.  # what servers add, so train with it

ENV:
  MAX_PIXELS: 1003520  # 1,280 tokens an image
  SWIFT_EXT_SHARE_PREFIX: 8  # compute each prompt once for its completions

rlhf_type: grpo
reward_funcs: anls  # or exact, cer, wer, json, iou
num_generations: 8
max_completion_length: 512
temperature: 1.0
beta: 0.04  # the reference is the same model with the adapter off
log_completions: true

tuner_type: lora
lora_rank: 16
lora_alpha: 32
lora_dropout: 0
freeze_vit: true
freeze_aligner: true
learning_rate: 1.0e-5
torch_dtype: bfloat16
attn_impl: sdpa

max_length: 4096  # of the prompt: two full-size images, and 1,500 tokens of text
strict: true  # stop at a broken row
truncation_strategy: delete  # drop and count an over-long one

num_train_epochs: 1
per_device_train_batch_size: 8  # completions, so one group
gradient_accumulation_steps: 4  # prompts for each device and step
gradient_checkpointing: true
warmup_ratio: 0.05
save_strategy: epoch
save_total_limit: 2
