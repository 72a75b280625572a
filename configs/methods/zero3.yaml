# Shards the weights too. Needs the `deepspeed` extra.
deepspeed: zero3
torch_dtype: bfloat16  # DeepSpeed keeps float32 copies of its own
gradient_accumulation_steps: 1
