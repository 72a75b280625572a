"""A plugin that writes down what each training step's model is given."""

import json
import os

from transformers import Trainer

_original = Trainer.training_step


def _training_step(self, model, inputs, *arguments, **keywords):
    ids, labels = inputs["input_ids"], inputs["labels"]
    step = {
        "total": int((ids != self.template.tokenizer.pad_token_id).sum()),
        "supervised": int((labels[:, 1:] != -100).sum()) if labels.shape == ids.shape else 0,
    }
    with open(os.environ["RECORDED_STEPS"], "a") as file:
        file.write(json.dumps(step) + "\n")
    return _original(self, model, inputs, *arguments, **keywords)


Trainer.training_step = _training_step
