"""Engines on the reference checkpoints, with a record of what they compute."""

from functools import wraps

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from swift.infer_engine import AdapterRequest, RequestConfig, TransformersEngine

from swift_ext.runner.adapters import exclusive
from tests.support import EMBED, SMALL_VIDEO, assert_same, load, template_for

NO_REUSE = {"SWIFT_EXT_CHAT_REUSE": 0}


def write_picture(path, seed):
    """All have one size, and so the same tokens."""
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (56, 84, 3), dtype=np.uint8)).save(path)
    return str(path)


def write_undecodable(path):
    """Its header is sound, so it is planned like any other, and fails only when it is decoded."""
    write_picture(path, 99)
    content = path.read_bytes()
    path.write_bytes(content[:200] + bytes(2000) + content[2200:])
    return str(path)


def write_adapter(folder, family, seed):
    """A LoRA far from zero, on the tower, the projector and the decoder."""
    model = load(family)[0]
    linear = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    targets = [name for name in linear if not name.startswith(model.unused_names)]
    torch.manual_seed(seed)
    task = None if family == EMBED else "CAUSAL_LM"
    config = LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False, task_type=task)
    get_peft_model(model, config).save_pretrained(folder)
    return AdapterRequest(folder.name, str(folder))


def greedy(**options):
    return RequestConfig(**{"max_tokens": 6, "temperature": 0, "logprobs": True, "return_details": True, **options})


def assert_same_answer(found, wanted):
    """A miniature's tokens can survive a wrong cache, but their probabilities cannot."""
    assert found.usage == wanted.usage
    for choice, other in zip(found.choices, wanted.choices, strict=True):
        assert (choice.token_ids, choice.finish_reason) == (other.token_ids, other.finish_reason)
        assert_same(logprobs(choice), logprobs(other), 1e-4)


def logprobs(choice):
    return [each["logprob"] for each in choice.logprobs["content"]] if choice.logprobs else []


class Rig:
    """`fed` holds the ids of each call of the model, and `decoded` each plan whose pixels were read."""

    def __init__(self, family, env=None, **options):
        self.model, processor = load(family)
        self.template = template_for(processor, {**SMALL_VIDEO, **(env or {})}, mode="transformers")
        self.engine = TransformersEngine(self.model, template=self.template, **options)
        self.fed, self.decoded, self._in_pieces = [], [], False
        forward = self.model.forward
        # peft calls `forward` itself, which no hook would see.
        self.model.forward = wraps(forward)(lambda **keywords: self._record(keywords) or forward(**keywords))
        pixels = self.template.preparer.pixels
        self.template.preparer.pixels = lambda plan: self.decoded.append(plan) or pixels(plan)

    def _record(self, keywords):
        """A prompt that is fed in pieces counts as one call. Only the last piece comes from `generate`."""
        earlier = self.fed.pop() if self._in_pieces else []
        self.fed.append(earlier + keywords["input_ids"][0].tolist())
        self._in_pieces = "past_key_values" in keywords and not keywords.get("return_dict")

    def start_counting(self):
        with exclusive(self.model):
            self.fed.clear()
            self.decoded.clear()
            self.model.vision_stage.patches = 0

    @property
    def patches(self):
        return self.model.vision_stage.patches

    def ask(self, row, adapter=None, **options):
        self.start_counting()
        return self.engine.infer([row], greedy(**options), adapter_request=adapter)[0]

    def reused(self, response):
        return response.usage.prompt_tokens - len(self.fed[0])

    def steer(self, choose):
        """Make the model say `choose(tokens so far)`, unless that is None."""

        def boost(module, arguments, output):
            if (token := choose(output.past_key_values.get_seq_length())) is not None:
                output.logits[:, -1, token] += 100

        return self.model.register_forward_hook(boost)
