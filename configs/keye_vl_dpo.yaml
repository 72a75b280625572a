# Keye-VL 8B Preview: DPO with LoRA. The reference is the same model with the adapter off.
#   swift-ext rlhf keye_vl_dpo --dataset yours.jsonl
# Smallest card: 24 GB
model: Kwai-Keye/Keye-VL-8B-Preview
dataset: examples/data/preference.jsonl
output_dir: output/keye_vl_dpo
system: You are a helpful assistant.  # what servers add, so train with it

ENV:
  MAX_PIXELS: 1003520  # 1,280 tokens an image
  SWIFT_EXT_SHARE_PREFIX: 2  # compute each prompt once for both replies

rlhf_type: dpo
beta: 0.1
tuner_type: lora
lora_rank: 16
lora_alpha: 32
lora_dropout: 0
freeze_vit: true
freeze_aligner: true
learning_rate: 2.0e-5
torch_dtype: bfloat16
attn_impl: sdpa

max_length: 4096  # two full-size images, and 1,500 tokens of text
strict: true  # stop at a broken row
truncation_strategy: delete  # drop and count an over-long one
lazy_tokenize: false  # find both kinds before step 1
padding_free: true

num_train_epochs: 1
per_device_train_batch_size: 1
gradient_accumulation_steps: 16
gradient_checkpointing: true
warmup_ratio: 0.05
save_strategy: epoch
save_total_limit: 2
