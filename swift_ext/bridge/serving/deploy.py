"""`swift deploy` with OpenAI's API, safe to leave running: a client reaches only what the operator allows."""

from __future__ import annotations

import asyncio
import copy
import json
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import asdict, fields, replace
from functools import cached_property
from http import HTTPStatus
from typing import Any

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse
from swift.arguments import DeployArguments
from swift.infer_engine import AdapterRequest, InferEngine, RequestConfig
from swift.infer_engine.protocol import Model
from swift.pipelines.infer.deploy import SwiftDeploy

from swift_ext.bridge.serving.sampling import Sampling, form_of
from swift_ext.bridge.serving.served import ServedModel, ServedRequest, prepare_engine, served_template
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.entries import as_list
from swift_ext.data.records import Record
from swift_ext.job import Job
from swift_ext.redaction import redact_urls
from swift_ext.server import replies
from swift_ext.server.errors import ApiError
from swift_ext.server.middleware import BoundedRequests
from swift_ext.server.requests import BatchRequest, ChatRequest, CompletionRequest, EmbeddingRequest, Generation, parse

PROMPTS_AT_ONCE = 16
"""Of one request's list, so that it cannot fill the memory or the queue."""
ONLY_ON = {"transformers": ("num_beams", "length_penalty"), "vllm": ("prompt_logprobs",)}
"""The fields that one backend alone obeys."""
ROLLOUT_KEYS = ("data_dict", "uuid", "add_eos")
"""What ms-swift's client adds to each conversation of a batch, for its own books."""


class DeployPipeline(SwiftDeploy):
    """Serves the base model and each adapter as it was trained. It keeps ms-swift's flags, log and health routes."""

    job: Job

    @cached_property
    def models(self) -> dict[str, ServedModel]:
        """By the name that a request gives. The base model comes first, under any adapters that have no name."""
        args, tokenizer = self.args, self.template.processor
        base = self._get_model_list()[0]
        folder = next(iter(args.adapters), tokenizer.model_info.model_dir)
        adapter = self.infer_kwargs.get("adapter_request")
        models = {base: ServedModel(base, served_template(self.job, tokenizer, folder), adapter)}
        for name, folder in args.adapter_mapping.items():
            models[name] = ServedModel(name, served_template(self.job, tokenizer, folder), AdapterRequest(name, folder))
        return models

    def get_infer_engine(self, args: DeployArguments, template: MediaTemplate, **keywords: object) -> InferEngine:
        """vLLM reserves memory by its template's media limits, so that one gets the largest of each."""
        every = [model.template.preparer.limits.in_force() for model in self.models.values()]
        largest: dict[str, Any] = {name: max(limits[name] for limits in every) for name in every[0]}
        widest = copy.copy(template)
        widest.preparer = template.preparer.with_limits(replace(template.preparer.limits, **largest))
        return super().get_infer_engine(args, widest, **keywords)

    def _register_app(self) -> None:
        args, settings = self.args, self.template.settings
        if args.infer_backend == "transformers":
            prepare_engine(self.infer_engine, list(self.models.values()))
        most = settings.max_requests(64 if args.infer_backend == "transformers" else 2 * args.vllm_max_num_seqs)
        self.app.add_middleware(
            BoundedRequests, args.api_key, most, settings.max_request_bytes, settings.max_text_bytes
        )
        self.app.add_exception_handler(HTTPException, _refuse_route)
        self.app.get("/v1/models/{name:path}", response_model=None)(self.describe_model)
        super()._register_app()

    def _install_auth_middleware(self) -> None:
        """`BoundedRequests` checks the key, before it reads a body."""

    async def describe_model(self, name: str) -> Response:
        async def describe() -> Record:
            return asdict(Model(self._model(name).name, owned_by=self.args.owned_by))

        return await _respond(describe())

    async def create_chat_completion(self, raw_request: Request) -> Response:
        return await _respond(self._chat(await raw_request.body()))

    async def create_completion(self, raw_request: Request) -> Response:
        return await _respond(self._complete(await raw_request.body()))

    async def create_embedding(self, raw_request: Request) -> Response:
        return await _respond(self._embed(await raw_request.body()))

    async def infer_handler(self, raw_request: Request) -> Response:
        return await _respond(self._batch(await raw_request.body()))

    async def _chat(self, body: bytes) -> Record | Response:
        request = parse(ChatRequest, body)
        model = self._model(request.model)
        most_calls: int | None = 0
        if request.tools:
            most_calls = None if request.parallel_tool_calls else 1
        if request.stream:
            return await _events(self._stream(model, [request.row()], request, "chat.completion.chunk", most_calls))
        return await self._whole(model, request.row(), request, most_calls)

    async def _complete(self, body: bytes) -> Record | Response:
        request = parse(CompletionRequest, body)
        model = self._model(request.model)
        if self.job.embeds:
            raise ApiError(f"{model.name} only embeds. Use /v1/embeddings.", param="model")
        if request.stream:
            return await _events(self._stream(model, request.rows(), request, "text_completion", most_calls=0))
        responses = await _for_each(request.rows(), lambda row: self._whole(model, row, request, most_calls=0))
        choices: list[Record] = []
        for response in responses:
            for choice in response["choices"]:
                choices.append(replies.text_choice({**choice, "index": len(choices)}))
        usage = replies.total_usage(response["usage"] for response in responses)
        return {**responses[0], **replies.envelope("text_completion", model.name), "choices": choices, "usage": usage}

    async def _embed(self, body: bytes) -> Record:
        request = parse(EmbeddingRequest, body)
        model = self._model(request.model)
        if not self.job.embeds:
            raise ApiError(f"{model.name} is no embedding model. Use /v1/chat/completions.", param="model")
        size = model.template.config.get_text_config().hidden_size
        if request.dimensions not in (None, size):
            raise ApiError(f"This model's vectors have {size} dimensions, and no fewer.", param="dimensions")
        responses = await _for_each(request.rows(), lambda row: self._whole(model, row, Generation(), most_calls=0))
        return replies.embeddings(model.name, responses, request.encoding_format)

    async def _batch(self, body: bytes) -> list[Record]:
        request = parse(BatchRequest, body)
        model, asked = self._model(request.model or next(iter(self.models))), request.request_config
        if asked.stream:
            raise ApiError("/infer/ does not stream.", param="request_config.stream")

        async def answer(given: Record) -> Record:
            row = {name: value for name, value in given.items() if name not in ROLLOUT_KEYS}
            return await self._whole(model, row, asked, most_calls=None if row.get("tools") else 0)

        return await _for_each(request.infer_requests, answer)

    def _model(self, name: str) -> ServedModel:
        if name not in self.models:
            message = f"There is no model {name!r}. This server has {', '.join(self.models)}."
            raise ApiError(message, HTTPStatus.NOT_FOUND, "model", "model_not_found")
        return self.models[name]

    def _sampling(self, model: ServedModel, asked: Generation) -> Sampling:
        """The request's settings over the server's, or an `ApiError` for one that this server cannot obey."""
        for backend, names in ONLY_ON.items():
            for name in names:
                if backend != self.args.infer_backend and getattr(asked, name) != Generation.model_fields[name].default:
                    raise ApiError(f"{name} needs a server with --infer_backend {backend}.", param=name)
        if 0 <= self.args.max_logprobs < (asked.top_logprobs or 0):
            raise ApiError(f"top_logprobs may be at most {self.args.max_logprobs}.", param="top_logprobs")
        vocabulary = self.template.config.get_text_config().vocab_size
        if not all(0 <= token < vocabulary for token in asked.logit_bias):
            raise ApiError(f"logit_bias takes token ids from 0 to {vocabulary - 1}.", param="logit_bias")

        config = RequestConfig(**asked.model_dump(include={field.name for field in fields(RequestConfig)}))
        self._set_request_config(config)
        if config.temperature == 0 and config.n > 1 and config.num_beams == 1:
            config.temperature, config.top_k = 1.0, 1  # Greedy, in the only way that gives several replies.
        own_batch = "" if config.seed is None else uuid.uuid4().hex
        form = asked.form(model.template.agent_notation)
        sampling = Sampling(**asdict(config), logit_bias=asked.logit_bias, own_batch=own_batch, form=form)
        if form_of(sampling) and (config.num_beams > 1 or self.job.embeds):
            raise ApiError("A reply in a given form cannot come from beams or from an embedder.", param="num_beams")
        return sampling

    async def _whole(self, model: ServedModel, row: Record, asked: Generation, most_calls: int | None) -> Record:
        """The response to one conversation."""
        request, sampling = _request(row), await asyncio.to_thread(self._sampling, model, asked)
        record = _record(model, request, sampling)
        response = await model.answer(self.infer_engine, request, sampling)
        if self.job.embeds:
            return replies.embeddings(model.name, [asdict(response)])
        body = asdict(self._post_process(record, response))
        choices = []
        for index, choice in enumerate(body["choices"]):
            choices.append(_reply(model, row, sampling, most_calls).choice(choice, index))
        return {**body, "model": model.name, "choices": choices}

    async def _stream(
        self, model: ServedModel, rows: list[Record], asked: Generation, kind: str, most_calls: int | None
    ) -> AsyncGenerator[Record | None]:
        """None once the first conversation has been accepted, and then the chunks of each reply in turn."""
        if self.job.embeds:
            raise ApiError("Embeddings cannot be streamed.", param="stream")
        settings = await asyncio.to_thread(self._sampling, model, asked)
        head, usage = replies.envelope(kind, model.name), replies.total_usage([])
        for index in range(len(rows) * asked.n):
            number, repeat = divmod(index, asked.n)
            request, sampling = _request(rows[number]), copy.copy(settings)
            sampling.n, sampling.best_of = 1, None
            if settings.seed is not None:
                sampling.seed = (settings.seed + repeat) % 2**63
            record, reply = _record(model, request, sampling), _reply(model, rows[number], sampling, most_calls)
            earlier, length = usage, 0
            async with aclosing(await model.answer(self.infer_engine, request, sampling)) as chunks:
                if index == 0:
                    yield None
                async for generated in chunks:
                    chunk = asdict(self._post_process(record, generated))
                    choice = reply.choice(chunk["choices"][0], index)
                    if kind == "text_completion":
                        choice = replies.text_choice(choice, length)
                        length += len(choice["text"])
                    own = {**chunk["usage"], "prompt_tokens": 0} if repeat else chunk["usage"]
                    usage = replies.total_usage([earlier, own])
                    # ms-swift's clients read the usage so far from every chunk.
                    yield {**head, "choices": [choice], "usage": None if asked.stream_options else usage}
                    if choice["finish_reason"]:
                        break
        if asked.stream_options and asked.stream_options.include_usage:
            yield {**head, "choices": [], "usage": usage}


def _request(row: Record) -> ServedRequest:
    try:
        return ServedRequest(**copy.deepcopy(row))
    except (AssertionError, TypeError) as error:
        raise ApiError(f"A conversation is malformed: {error}") from None


def _reply(model: ServedModel, row: Record, sampling: Sampling, most_calls: int | None) -> replies.Reply:
    tools = [tool for tool in as_list(row.get("tools")) if isinstance(tool, dict)]
    return replies.Reply(sampling.stop, most_calls, tools, model.template.agent_notation)


def _record(model: ServedModel, request: ServedRequest, sampling: Sampling) -> Record:
    """What ms-swift writes of a request to its log and to `--result_path`."""
    printable = redact_urls(request.to_printable())
    return {"model": model.name, "response": "", "infer_request": printable, "generation_config": asdict(sampling)}


async def _for_each(rows: Sequence[Record], answer: Callable[[Record], Awaitable[Record]]) -> list[Record]:
    responses: list[Record] = []
    for start in range(0, len(rows), PROMPTS_AT_ONCE):
        tasks = [asyncio.ensure_future(answer(row)) for row in rows[start : start + PROMPTS_AT_ONCE]]
        try:
            responses += await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
    return responses


async def _respond(answering: Awaitable[Record | list[Record] | Response]) -> Response:
    try:
        answer = await answering
    except Exception as error:
        return ApiError.of(error).response()
    return answer if isinstance(answer, Response) else Response(json.dumps(answer), media_type="application/json")


async def _events(chunks: AsyncGenerator[Record | None]) -> Response:
    """Server-sent events. A fault before the first is raised, and a later one ends them with an error event."""
    await anext(chunks)

    async def lines() -> AsyncIterator[str]:
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield f"data: {json.dumps(chunk)}\n\n"
            yield "data: [DONE]\n\n"
        except Exception as error:
            yield f"data: {json.dumps(ApiError.of(error).body())}\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")


def _refuse_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return ApiError(f"{request.method} {request.url.path}: {error.detail}.", error.status_code).response()
