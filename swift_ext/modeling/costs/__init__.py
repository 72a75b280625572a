"""What a training step costs in FLOPs and bytes, computed from a model's shapes and a batch's counts."""
