# Learns from a chosen and a rejected reply.
dataset: examples/data/preference.jsonl

ENV:
  SWIFT_EXT_FEATURE_CACHE:

rlhf_type: dpo
beta: 0.1
learning_rate: 2.0e-5
packing:
packing_length:
padding_free: true
num_train_epochs: 1
per_device_train_batch_size: 1
gradient_accumulation_steps: 16
