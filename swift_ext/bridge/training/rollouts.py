"""Samples GRPO's completions with transformers, from exactly the distribution that the flags describe.

ms-swift's engine would fill in the checkpoint's own sampling settings, such as a top-k, and drop sampled pad tokens.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from swift.infer_engine import RequestConfig, TransformersEngine
from swift.infer_engine.protocol import (
    ChatCompletionResponse,
    ChatCompletionResponseChoice,
    ChatMessage,
    RolloutOutput,
    UsageInfo,
)
from swift.template.utils import StopWordsCriteria
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from swift_ext.bridge.training.prompts import Prompt
from swift_ext.bridge.training.sharing import Batch, swapped
from swift_ext.modeling.model import GenerativeModel


class _Ends(StoppingCriteria):
    """Counts each completion's tokens up to its end token or stop word. Padding cannot be told from them later."""

    def __init__(self, stop_words: StopWordsCriteria, end_ids: Sequence[int], rows: int, device: torch.device) -> None:
        self.stop_words, self.end_ids = stop_words, torch.tensor(end_ids, device=device)
        self.lengths = torch.zeros(rows, dtype=torch.long, device=device)
        self.ended = torch.zeros(rows, dtype=torch.bool, device=device)

    def __call__(self, input_ids: Tensor, scores: Tensor | None, **_: object) -> Tensor:
        self.lengths += ~self.ended
        self.ended = self.ended | torch.isin(input_ids[:, -1], self.end_ids) | self.stop_words(input_ids, scores)
        return self.ended


def roll_out(
    engine: TransformersEngine,
    model: GenerativeModel,
    batch: Batch,
    prompts: Sequence[Prompt],
    counts: Sequence[int],
    request: RequestConfig,
) -> list[RolloutOutput]:
    """`counts` completions of each of `prompts`, which `batch` holds once each, padded on the left."""
    tokenizer, request = engine.tokenizer, copy.copy(request)
    engine.set_default_max_tokens(request, batch)
    ends = model.generation_config.eos_token_id
    end_ids = [
        each for each in (tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])) if each is not None
    ]
    words = engine._get_stop_words([*(request.stop or ()), *engine.template.template_meta.stop_words])
    criteria = _Ends(StopWordsCriteria(tokenizer, words), end_ids, sum(counts), batch["input_ids"].device)
    config = _sampling(request, end_ids, tokenizer.pad_token_id)
    with torch.no_grad(), swapped(model, "generation_config", config):
        inputs = _after_prefill(model, batch, counts) if max(counts) > 1 else batch
        sequences = model.generate(
            **inputs, generation_config=config, stopping_criteria=StoppingCriteriaList([criteria])
        )
    sampled = sequences[:, batch["input_ids"].shape[1] :].tolist()
    repeated = [prompt for prompt, count in zip(prompts, counts, strict=True) for _ in range(count)]
    completions = zip(repeated, sampled, criteria.lengths.tolist(), criteria.ended.tolist(), strict=True)
    return [_output(engine, prompt, ids[:length], ended, end_ids) for prompt, ids, length, ended in completions]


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


def _after_prefill(model: GenerativeModel, batch: Batch, counts: Sequence[int]) -> Batch:
    """The inputs of `generate` for `counts` copies of each row, with all but its last token computed once."""
    ids, mask, positions = batch["input_ids"], batch["attention_mask"], batch["position_ids"]
    start = {"input_ids": ids[:, :-1], "attention_mask": mask[:, :-1], "position_ids": positions[..., :-1]}
    cache = model(**{**batch, **start}, use_cache=True, logits_to_keep=1).past_key_values
    rows = torch.repeat_interleave(torch.tensor(counts, device=ids.device))
    # Unlike `batch_repeat_interleave`, this also copies the state of linear-attention layers.
    cache.reorder_cache(rows)
    return {
        "input_ids": ids[rows],
        "attention_mask": mask[rows],
        "position_ids": positions[..., rows, :],
        "past_key_values": cache,
        "media": batch["media"],
    }


def _output(
    engine: TransformersEngine, prompt: Prompt, ids: list[int], ended: bool, end_ids: list[int]
) -> RolloutOutput:
    """The end token is one of the sampled ids, and no part of the text."""
    text = engine.template.decode_generate_ids(ids[:-1] if ids[-1] in end_ids else ids, template_inputs=prompt.inputs)
    message = ChatMessage("assistant", text, tool_calls=engine._get_toolcall(text, template_inputs=prompt.inputs))
    choice = ChatCompletionResponseChoice(0, message, "stop" if ended else "length", token_ids=ids)
    usage = UsageInfo(len(prompt.plan), len(ids), len(prompt.plan) + len(ids))
    return RolloutOutput(
        response=ChatCompletionResponse(engine.model_name, [choice], usage, prompt_token_ids=prompt.plan.ids)
    )
