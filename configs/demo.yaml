# The first job of `swift-ext demo`: every weight of a random miniature learns to read digits.
# Paths are relative to the demo's DIR/work, where it writes the model and the data.
model: miniature
dataset: digits.jsonl
output_dir: full
add_version: false

tuner_type: full
freeze_vit: false
freeze_aligner: false
torch_dtype: float32
attn_impl: sdpa

strict: true
lazy_tokenize: false
dataloader_num_workers: 0
per_device_train_batch_size: 16
gradient_accumulation_steps: 1
gradient_checkpointing: false

max_steps: 400
learning_rate: 1.0e-3
warmup_steps: 20
logging_steps: 50
save_only_model: true
disable_tqdm: true
report_to: none
