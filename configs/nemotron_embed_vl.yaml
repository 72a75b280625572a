# Nemotron Embed VL 1B: LoRA for retrieval. A query's negatives are its own and the batch's, over all ranks.
#   swift-ext sft nemotron_embed_vl --dataset yours.jsonl
# Smallest card: 16 GB
model: nvidia/llama-nemotron-embed-vl-1b-v2
dataset: examples/data/embedding.jsonl
output_dir: output/nemotron_embed_vl

ENV:
  INFONCE_TEMPERATURE: 0.02
  MAX_NUM: 6  # tiles an image; with the thumbnail, 1,792 tokens
  SWIFT_EXT_FEATURE_CACHE: output/feature_cache  # later epochs skip the frozen tower

task_type: embedding
loss_type: infonce
tuner_type: lora
lora_rank: 16
lora_alpha: 32
lora_dropout: 0
freeze_vit: true
freeze_aligner: true
learning_rate: 1.0e-4
torch_dtype: bfloat16
attn_impl: sdpa

max_length: 4096  # for queries too, whose default of 512 has no room for an image
strict: true  # stop at a broken row
truncation_strategy: delete  # drop and count an over-long one
lazy_tokenize: false  # find both kinds before step 1
padding_free: true

num_train_epochs: 3
per_device_train_batch_size: 8
gradient_accumulation_steps: 1
gradient_checkpointing: true
warmup_ratio: 0.05
save_strategy: epoch
save_total_limit: 2
