"""A plugin that writes down what each training step's model is given, on all ranks."""

import json
import os

from transformers import Trainer

_original = Trainer.training_step


def _replies(tokenizer, targets):
    """Each sequence's supervised text. A filler of supervised training has none."""
    rows = targets["rows"]
    return [tokenizer.decode(targets["ids"][rows == row], skip_special_tokens=True).strip() for row in rows.unique()]


def _training_step(self, model, inputs, *arguments, **keywords):
    tokenizer = self.template.tokenizer
    step = {name: _replies(tokenizer, value) for name, value in inputs.items() if name.endswith("targets")}
    if "input_ids" in inputs:
        ids, labels = inputs["input_ids"], inputs["labels"]
        step["total"] = int((ids != tokenizer.pad_token_id).sum())
        step["supervised"] = int((labels[:, 1:] != -100).sum()) if labels.shape == ids.shape else 0
    loss = _original(self, model, inputs, *arguments, **keywords)
    step.update(step=self.state.global_step + 1, loss=float(loss), label=inputs.get("label"))
    with open(os.environ["RECORDED_STEPS"], "a") as file:
        file.write(json.dumps(step) + "\n")
    return loss


Trainer.training_step = _training_step
