# Shards the gradients and the optimiser's state over several GPUs. Needs the `deepspeed` extra.
deepspeed: zero2
torch_dtype: bfloat16  # DeepSpeed keeps float32 copies of its own
gradient_accumulation_steps: 1
