"""The bodies that the server takes. A field that is not here is refused by name, and a null is no field at all."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from swift_ext.data.records import Record
from swift_ext.errors import SetupError
from swift_ext.forms import ReplyForm
from swift_ext.nesting import parse_nested
from swift_ext.server.call_forms import form_of_calls
from swift_ext.server.errors import ApiError

MOST_SEQUENCES = 128
"""The most replies or beams for one prompt, as in OpenAI's API. Each takes a copy of the prompt's memory."""
MOST_PROMPTS = 2048
"""The most texts or conversations in one request, as in OpenAI's API."""


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


OneOrMore = BeforeValidator(_listed)
Count = Annotated[int, Field(ge=1, le=MOST_SEQUENCES)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=200)]
Texts = Annotated[list[str], OneOrMore, Field(min_length=1, max_length=MOST_PROMPTS)]
Files = Annotated[list[object], OneOrMore]


class Body(BaseModel):
    """A JSON object in a request."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generation(Body):
    """How to generate. What is None is left to the server's flags, and then to the model."""

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Share | None = None
    n: Count = 1
    best_of: Count | None = None
    stop: Annotated[list[Stop], OneOrMore, Field(max_length=64)] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None

    # ms-swift's additions
    top_k: int | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    num_beams: Count = 1
    length_penalty: float = 1.0
    prompt_logprobs: int | None = None
    return_details: bool = False
    structured_outputs_regex: str | None = None

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Generation:
        if self.best_of not in (None, self.n):
            raise ApiError("This server does not choose among replies. Leave out best_of.", param="best_of")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if self.num_beams > 1 and (self.stream or self.n > self.num_beams):
            raise ApiError("Beams cannot be streamed, and give at most num_beams replies.", param="num_beams")
        return self

    def form(self, notation: str | None) -> ReplyForm | None:
        """The form that the reply must have, bar `structured_outputs_regex`."""
        return None


class Prompts(Body):
    """What every OpenAI route takes: the model's name, and ms-swift's lists of media."""

    model: str
    images: Files = []
    videos: Files = []
    audios: Files = []
    objects: Record = {}
    user: str | None = None

    def _row(self, messages: list[Record]) -> Record:
        media = {"images": self.images, "videos": self.videos, "audios": self.audios, "objects": self.objects}
        return {"messages": messages, **media}

    def _rows_of(self, texts: list[str], field: str) -> list[Record]:
        if len(texts) > 1 and (self.images or self.videos or self.audios):
            raise ApiError("Media belongs to one text. Send a request for each.", param=field)
        return [self._row([{"role": "user", "content": text}]) for text in texts]


class Function(Body):
    model_config = ConfigDict(extra="allow")

    name: str
    parameters: Record | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    definition: Record = Field({"type": "object"}, alias="schema")
    strict: bool = False
    """The schema is obeyed either way."""


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def form(self) -> ReplyForm | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise SetupError('response_format needs a json_schema for the type "json_schema", and for no other.')
        if self.type == "text":
            return None
        return ReplyForm.of_schema(
            self.json_schema.definition if self.json_schema else {"type": "object"}, "response_format"
        )


class ChatRequest(Generation, Prompts):
    messages: Annotated[list[Record], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: list[Record] = []
    """As the client wrote them, since even the order of their keys reaches the prompt."""
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    response_format: ResponseFormat = ResponseFormat()
    parallel_tool_calls: bool = True
    chat_template_kwargs: Record = {}

    # Only the value that asks for nothing
    modalities: list[Literal["text"]] = []
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False

    # Labels, which change no reply
    metadata: dict[str, str] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @model_validator(mode="after")
    def _settle(self) -> ChatRequest:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        if self.tool_choice == "none":
            self.tools = []
        return self

    def form(self, notation: str | None) -> ReplyForm | None:
        """What `response_format` and `tool_choice` allow. `notation` is the model's agent template."""
        with _blaming("response_format"):
            answer = self.response_format.form()
            if answer and self.structured_outputs_regex:
                raise SetupError("Give response_format or structured_outputs_regex, and not both.")
        functions = self._functions()
        is_required = self.tool_choice not in ("auto", "none")
        if not is_required and not (answer and functions):
            if any(function.strict for function in functions):
                raise ApiError("Strict tools need a tool_choice that requires a call.", param="tools")
            return answer
        with _blaming("tool_choice"):
            if isinstance(self.tool_choice, Tool):
                functions = [each for each in functions if each.name == self.tool_choice.function.name]
            if not functions or self.structured_outputs_regex:
                raise SetupError("tool_choice needs its function in tools, and no structured_outputs_regex.")
            several = self.parallel_tool_calls and not isinstance(self.tool_choice, Tool)
            allowed = [function.model_dump() for function in functions]
            return form_of_calls(allowed, notation, several, None if is_required else answer)

    def _functions(self) -> list[Function]:
        functions = []
        for index, tool in enumerate(self.tools):
            # ms-swift also takes a function without its wrapper.
            wrapped = tool if "function" in tool or "type" in tool else {"function": tool}
            functions.append(_validated(Tool, wrapped, "tools", index).function)
        return functions

    def row(self) -> Record:
        """The conversation as a dataset holds it."""
        messages = []
        for message in self.messages:
            is_developers = message.get("role") == "developer"
            messages.append({**message, "role": "system"} if is_developers else message)
        return {**self._row(messages), "tools": self.tools or None, "chat_template_kwargs": self.chat_template_kwargs}


class CompletionRequest(Generation, Prompts):
    prompt: Texts
    echo: Literal[False] = False
    suffix: Literal[""] = ""

    @model_validator(mode="before")
    @classmethod
    def _count_of_logprobs(cls, fields: object) -> object:
        """On this route `logprobs` is the number of alternatives."""
        if isinstance(fields, dict) and type(fields.get("logprobs")) is int:
            return {**fields, "logprobs": True, "top_logprobs": fields["logprobs"]}
        return fields

    def rows(self) -> list[Record]:
        return self._rows_of(self.prompt, "prompt")


class EmbeddingRequest(Prompts):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    def rows(self) -> list[Record]:
        return self._rows_of(self.input, "input")


class BatchRequest(Body):
    """ms-swift's `/infer/`."""

    infer_requests: Annotated[list[Record], Field(max_length=MOST_PROMPTS)] = []
    request_config: Generation = Generation()
    model: str | None = None
    use_tqdm: bool = False


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise ApiError(str(error), param=param) from None


Kind = TypeVar("Kind", bound=Body)


def parse(kind: type[Kind], body: bytes) -> Kind:
    """The request in `body`, or an `ApiError` that names the first field at fault."""
    try:
        fields = parse_nested(json.loads, body)
    except ValueError as error:
        raise ApiError(f"The body cannot be read as JSON: {error}") from None
    return _validated(kind, fields)


def _path(value: object, location: tuple[str | int, ...], is_missing: bool) -> list[str | int]:
    """The keys and indices that lead to a fault in `value`. pydantic's `location` also names a union's alternatives."""
    path = []
    for step in location:
        children = dict(enumerate(value)) if isinstance(value, list) else value
        if isinstance(children, dict) and step in children:
            value = children[step]
            path.append(step)
    return [*path, location[-1]] if is_missing else path


def _validated(kind: type[Kind], fields: object, *place: str | int) -> Kind:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
    param = ".".join(map(str, [*place, *_path(fields, fault["loc"], fault["type"] == "missing")])) or None
    if fault["type"] == "extra_forbidden":
        raise ApiError(f"This server does not support {param}. Leave it out.", param=param, code="unknown_parameter")
    if fault["type"] == "literal_error":
        message = f"This server does not support that value of {param}. {fault['msg']}."
        raise ApiError(message, param=param, code="unsupported_value")
    raise ApiError(f"{param or 'The body'}: {fault['msg']}.", param=param)
