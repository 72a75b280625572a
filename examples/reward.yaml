# GRPO for examples/reward.py: a miniature learns to read digits from a reward of 1 for the right one.
# Paths are relative to the example's DIR/work.
dataset: prompts.jsonl
add_version: false
check_model: false

ENV:
  SWIFT_EXT_SHARE_PREFIX: 8  # compute each prompt once for its completions

rlhf_type: grpo
reward_funcs: exact  # against each row's solution
num_generations: 8
per_device_train_batch_size: 128  # completions, so 16 prompts a step
max_completion_length: 2  # a digit and the end token
temperature: 1
beta: 0.2  # staying near the even guesses at the start keeps it trying every digit

tuner_type: full
freeze_vit: false
freeze_aligner: false
torch_dtype: float32
attn_impl: sdpa

strict: true
dataloader_num_workers: 0
gradient_checkpointing: false

max_steps: 160
learning_rate: 5.0e-4
warmup_steps: 10
lr_scheduler_type: warmup_stable_decay
lr_scheduler_kwargs: {num_decay_steps: 40}
logging_steps: 20
save_only_model: true
disable_tqdm: true
report_to: none
