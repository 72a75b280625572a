# Every weight, tower included. With the optimiser's state, each takes 16 bytes.
ENV:
  SWIFT_EXT_FEATURE_CACHE:

tuner_type: full
lora_rank:
lora_alpha:
lora_dropout:
target_modules:
target_parameters:
freeze_vit: false
freeze_aligner: false
learning_rate: 1.0e-5
vit_lr: 2.0e-6
torch_dtype: float32
bf16: true  # the matrix multiplications still run in bfloat16
fp16: false
num_train_epochs: 1
