"""SmolVLM, on transformers' own Idefics3 classes. Start with `family.py`."""
