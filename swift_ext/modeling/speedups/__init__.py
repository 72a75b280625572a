"""Ways to make a training step faster that leave its gradients as they are."""
