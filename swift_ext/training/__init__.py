"""The plain objects that the trainer calls. None of them needs ms-swift."""
