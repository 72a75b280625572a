"""Samples GRPO's completions with transformers, from exactly the distribution that the flags describe.

ms-swift's engine would fill in the checkpoint's own sampling settings, such as a top-k, and drop sampled pad tokens.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

from swift.infer_engine import RequestConfig, TransformersEngine
from swift.infer_engine.protocol import (
    ChatCompletionResponse,
    ChatCompletionResponseChoice,
    ChatMessage,
    RolloutOutput,
    UsageInfo,
)
from swift.template.utils import StopWordsCriteria
from transformers import GenerationConfig

from swift_ext.bridge.templates.question import Question
from swift_ext.modeling.model import GenerativeModel
from swift_ext.runner.generate import Decoding, Reply, generate
from swift_ext.runner.media import MediaStore
from swift_ext.swapping import swapped


def roll_out(
    engine: TransformersEngine,
    model: GenerativeModel,
    prompts: Sequence[Question],
    request: RequestConfig,
    media: MediaStore,
    share: bool,
) -> list[RolloutOutput]:
    """A completion of each of `prompts`. With `share`, what they have in common is computed once."""
    tokenizer, request = engine.tokenizer, copy.copy(request)
    engine.set_default_max_tokens(request, {"input_ids": max((prompt.plan.ids for prompt in prompts), key=len)})
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    end_ids = [each for each in (tokenizer.eos_token_id, *ends) if each is not None]
    words = engine._get_stop_words([*(request.stop or ()), *engine.template.template_meta.stop_words])
    decoding = Decoding(_sampling(request, end_ids, tokenizer.pad_token_id), [StopWordsCriteria(tokenizer, words)])
    with swapped(model, "generation_config", decoding.config):
        replies = generate(model, engine.template, prompts, decoding, media, share=share)
    return [_output(engine, prompt, reply, end_ids) for prompt, reply in zip(prompts, replies, strict=True)]


def _sampling(request: RequestConfig, end_ids: list[int], pad_id: int) -> GenerationConfig:
    return GenerationConfig(
        do_sample=True,
        max_new_tokens=request.max_tokens,
        temperature=request.temperature,
        top_k=max(request.top_k or 0, 0),
        top_p=request.top_p,
        min_p=request.min_p or None,
        repetition_penalty=request.repetition_penalty,
        eos_token_id=end_ids,
        pad_token_id=pad_id,
        use_cache=True,
    )


def _output(engine: TransformersEngine, prompt: Question, reply: Reply, end_ids: list[int]) -> RolloutOutput:
    """The end token is one of the sampled ids, and no part of the text."""
    ids = reply.ids
    text = engine.template.decode_generate_ids(ids[:-1] if ids[-1] in end_ids else ids, template_inputs=prompt.inputs)
    message = ChatMessage("assistant", text, tool_calls=engine._get_toolcall(text, template_inputs=prompt.inputs))
    choice = ChatCompletionResponseChoice(0, message, "stop" if reply.ended else "length", token_ids=ids)
    usage = UsageInfo(len(prompt.plan), len(ids), len(prompt.plan) + len(ids))
    return RolloutOutput(
        response=ChatCompletionResponse(engine.model_name, [choice], usage, prompt_token_ids=prompt.plan.ids)
    )
