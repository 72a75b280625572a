"""The model type `auto_ext`, whose tokens and pixels come from the checkpoint's own processor and chat template."""
