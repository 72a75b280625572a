# SmolVLM-256M: LoRA on images, small enough for a laptop's CPU.
#   swift-ext sft configs/smolvlm_lora.yaml --dataset yours.jsonl
model: HuggingFaceTB/SmolVLM-256M-Instruct
use_hf: true
check_model: false  # or ms-swift asks ModelScope about the model
dataset: examples/data/image.jsonl
output_dir: output/smolvlm_lora

ENV:
  MAX_NUM: 1  # one tile of 64 tokens an image; 16 reads small print, at 13 to 17 times the work
  SWIFT_EXT_SHARE_PREFIX: 32  # up to this many rows compute what they have in common once
  SWIFT_EXT_FEATURE_CACHE: output/feature_cache  # later epochs skip the frozen tower

tuner_type: lora
lora_rank: 8
lora_alpha: 32
lora_dropout: 0
freeze_vit: true
freeze_aligner: true
learning_rate: 3.0e-4
lr_scheduler_type: linear
torch_dtype: float32  # most CPUs are slow in bfloat16
attn_impl: sdpa

max_length: 2048
strict: true  # stop at a broken row
truncation_strategy: delete  # drop and count an over-long one
packing: true  # a batch item is a pack of rows
packing_length: 192  # about one image with its questions, so that a small dataset still makes many steps

num_train_epochs: 3
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
gradient_checkpointing: false
dataloader_num_workers: 0
save_strategy: epoch
save_total_limit: 2
