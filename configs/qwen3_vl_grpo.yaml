# Qwen3-VL 8B: GRPO with LoRA, rewarded for boxes that overlap those in each row's `objects`.
#   swift-ext rlhf qwen3_vl_grpo --dataset yours.jsonl
# Smallest card: 40 GB
model: Qwen/Qwen3-VL-8B-Instruct
model_type: qwen3_vl_ext
dataset: examples/data/grounding.jsonl
output_dir: output/qwen3_vl_grpo

ENV:
  IMAGE_MAX_TOKEN_NUM: 1280
  SWIFT_EXT_SHARE_PREFIX: 8  # compute each prompt once for its completions

rlhf_type: grpo
reward_funcs: iou  # or exact, anls, cer, wer, json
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
gradient_accumulation_steps: 2  # prompts for each device and step; raise it with a real dataset
gradient_checkpointing: true
warmup_ratio: 0.05
save_strategy: epoch
save_total_limit: 2
