# Learns from a reward for answers close to each row's `solution` or last reply.
ENV:
  SWIFT_EXT_FEATURE_CACHE:

rlhf_type: grpo
reward_funcs: anls
num_generations: 8
max_completion_length: 512
temperature: 1.0
beta: 0.04
log_completions: true
learning_rate: 1.0e-5
packing:
packing_length:
num_train_epochs: 1
per_device_train_batch_size: 8  # completions, so one group
gradient_accumulation_steps: 4  # prompts for each device and step
