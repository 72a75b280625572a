"""What the tests compare: vLLM's log-probabilities of a prompt and its reply, and those of the training pass."""

import base64
import json
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from swift.arguments import InferArguments
from swift.pipelines.infer.infer import SwiftInfer
from vllm import LLM
from vllm.distributed import cleanup_dist_env_and_memory

from swift_ext.limits import write_saved
from tests.support import assert_same, checkpoint, environment, forward, load, opt_in, template_for

TOLERANCE = 1e-4
TOOL = {"type": "function", "function": {"name": "zoom", "description": "Größer.", "parameters": {"type": "object"}}}
ENGINE = {
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 2**26,
    # Spans are then split between steps.
    "max_num_batched_tokens": 96,
    "kernel_config": {"enable_jit_warmup": False},
}


@contextmanager
def swift_infer(family, env, **flags):
    """The pipeline of `swift-ext infer --infer_backend vllm`, with its engine in this process."""
    with environment(env):
        pipeline = SwiftInfer(
            InferArguments(
                model=checkpoint(family),
                **opt_in(family),
                infer_backend="vllm",
                vllm_enforce_eager=True,
                vllm_use_async_engine=False,
                vllm_max_model_len=2048,
                vllm_max_num_seqs=4,
                vllm_engine_kwargs=dict(ENGINE),
                **{"torch_dtype": "float32", **flags},
            )
        )
    try:
        yield pipeline
    finally:
        cleanup_dist_env_and_memory()


@contextmanager
def vllm_alone(folder, **flags):
    options = {"dtype": "float32", "enforce_eager": True, "max_model_len": 2048, "max_num_seqs": 4, **ENGINE, **flags}
    try:
        yield LLM(str(folder), **options)
    finally:
        cleanup_dist_env_and_memory()


def adapted(family, folder, limits=None, parts=("decoder_name",)):
    """The family's model under a random LoRA on `parts`, which is saved in `folder`."""
    model = load(family)[0]
    inside = tuple(getattr(model, part) for part in parts)
    names = [n for n, module in model.named_modules() if isinstance(module, torch.nn.Linear) and n.startswith(inside)]
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=4, target_modules=names, init_lora_weights=False))
    model.peft_config["default"].init_lora_weights = True
    model.peft_config["default"].base_model_name_or_path = checkpoint(family)
    model.save_pretrained(folder)
    if limits:
        write_saved(folder, limits)
    return model.eval()


def other_limits(family):
    """Limits under which the test media has other tokens than by default."""
    limits = template_for(family).preparer.limits
    if limits.max_pixels:
        return replace(limits, min_pixels=4 * 32 * 32, max_pixels=6 * 32 * 32)
    return replace(limits, max_num=1)


def template_under(family, folder, **options):
    """The family's template under the limits saved in `folder`."""
    return template_for(family, {}, **options).for_checkpoint(folder)


def exported(family, folder, system=None):
    """A checkpoint that remembers its limits and its `--system`."""
    shutil.copytree(checkpoint(family), folder)
    write_saved(folder, other_limits(family))
    (folder / "args.json").write_text(json.dumps({"system": system}))
    return folder


def question(row):
    """The row without its last reply."""
    return {**row, "messages": row["messages"][:-1]}


def openai_messages(row):
    """The question as a client of OpenAI's protocol sends it, each file as a data URI."""
    files = {f"<{kind}>": iter(row.get(f"{kind}s", ())) for kind in ("image", "video")}

    def part(piece):
        if piece not in files:
            return {"type": "text", "text": piece}
        kind, data = piece[1:-1], base64.b64encode(Path(next(files[piece])).read_bytes()).decode()
        return {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:{kind}/any;base64,{data}"}}

    return [
        {**turn, "content": [part(piece) for piece in re.split("(<image>|<video>)", turn["content"]) if piece]}
        for turn in question(row)["messages"]
    ]


def table(places):
    """`[places, vocabulary]`, from vLLM's dict for each place. The first place has none."""
    return torch.tensor(
        [
            [each["logprob"] if isinstance(each, dict) else each.logprob for _, each in ordered]
            for ordered in (sorted((int(token), each) for token, each in place.items()) for place in places[1:])
        ]
    )


@torch.no_grad()
def trained(model, template, row, reply=()):
    """The ids of the row's prompt, and the training pass's log-probabilities after each of them and of `reply`."""
    template.set_mode("transformers")
    prompt = template.encode(question(row))["input_ids"]
    template.set_mode("train")
    encoded = template.encode(row)
    assert encoded["input_ids"][: len(prompt)] == prompt
    ids = [*prompt, *reply]
    batch = template.data_collator([{**encoded, "input_ids": ids, "labels": None, "loss_scale": None}])
    return prompt, forward(model, template, batch).logits[0].log_softmax(-1)


def assert_as_trained(model, template, row, ids, prompt_logprobs, reply=(), reply_logprobs=()):
    """The same ids, and the same log-probabilities: of the whole vocabulary in the prompt, and of the reply."""
    # A miniature may write a pad token, which the training pass refuses.
    reply = list(takewhile(lambda token: token not in template.preparer.pad_ids, reply))
    prompt, expected = trained(model, template, row, reply)
    assert list(ids) == prompt
    found = table(prompt_logprobs)
    print(f"{template.family.name}: {len(ids)} tokens, off by {(found - expected[: len(ids) - 1]).abs().max():.1e}")
    assert_same(found, expected[: len(ids) - 1], TOLERANCE)
    of_reply = expected[torch.arange(len(reply)) + len(ids) - 1, reply]
    assert_same(torch.tensor(reply_logprobs[: len(reply)]), of_reply, TOLERANCE)
