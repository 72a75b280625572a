# The second job of `swift-ext demo`: an adapter teaches a new question, "Is it odd or even?".
# Paths are relative to the demo's DIR/work.
model: full/checkpoint-400
dataset: digits-and-parity.jsonl
output_dir: lora
add_version: false

tuner_type: lora
lora_rank: 8
lora_dropout: 0
modules_to_save: lm_head  # this model has never said "odd" or "even"
torch_dtype: float32
attn_impl: sdpa

strict: true
lazy_tokenize: false
dataloader_num_workers: 0
per_device_train_batch_size: 16
gradient_accumulation_steps: 1
gradient_checkpointing: false

max_steps: 200
learning_rate: 2.0e-3
warmup_steps: 10
logging_steps: 50
save_only_model: true
disable_tqdm: true
report_to: none
