"""Asks an OpenAI-compatible server, a few requests at a time."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlsplit

import openai
from openai.types.chat import ChatCompletion
from tqdm import tqdm

from swift_ext import redaction, settings
from swift_ext.bridge.serving.batches import Output
from swift_ext.data.records import Record
from swift_ext.errors import RowError, SetupError
from swift_ext.forms import read_schema
from swift_ext.metrics.reference import reply_text
from swift_ext.score.asking import say_resuming
from swift_ext.score.journal import Journal
from swift_ext.score.options import ScoreOptions

REQUESTS, TIMEOUT_SECONDS = 4, 600
REQUESTS_IN_A_ROUND = 4
"""For each that runs at a time. A round's media is in memory."""
ALTERNATIVES = 5
UNAVAILABLE = "server_unavailable"
"""The cause of a failure that may pass."""


@dataclass
class Endpoint:
    """One model on one server."""

    client: openai.OpenAI
    model: str
    at_a_time: int
    journal: Journal
    fields: Record
    """What every request has beside its row."""

    @classmethod
    def of(cls, options: ScoreOptions, job_settings: settings.Settings) -> Endpoint:
        """Raises a `SetupError` if the server cannot be reached, or it is not clear which model is meant."""
        url, key = _base_url(str(options.endpoint)), settings.api_key()
        redaction.remember({"api_key": key, "endpoint": url})
        client = openai.OpenAI(base_url=url, api_key=key or "none", timeout=options.timeout or TIMEOUT_SECONDS)
        model = _model_name(client, options.served_model_name)
        journal = Journal((url, model), job_settings)
        if options.fresh:
            journal.clear()
        fields: Record = {"temperature": 0}
        if options.schema:
            schema = {"name": "reply", "schema": read_schema(options.schema)}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return cls(client, model, options.max_requests or REQUESTS, journal, fields)

    @property
    def name(self) -> str:
        return redaction.redact(str(self.client.base_url)).rstrip("/")

    def ask_all(self, requests: Sequence[Callable[[], Record]]) -> list[Output | RowError]:
        """The output for each request, which is built only when it is about to be sent.

        Replies are kept only until a run is complete: a server may be started again with other flags.
        """
        outputs: list[Output | RowError] = []
        size, kept = self.at_a_time * REQUESTS_IN_A_ROUND, 0
        pool = ThreadPoolExecutor(self.at_a_time)
        try:
            for start in tqdm(range(0, len(requests), size), "Asking the server", unit_scale=size, unit="row"):
                built = list(map(self._built, requests[start : start + size]))
                bodies = {_key(body): body for body in built if isinstance(body, dict)}
                found: dict[str, Output | RowError] = {**self._still_true(bodies, is_checked=kept > 0)}
                kept += len(found)
                missing = [key for key in bodies if key not in found]
                for key, output in zip(missing, pool.map(self._send, map(bodies.get, missing)), strict=True):
                    found[key] = output
                    if isinstance(output, Output):
                        self.journal.add({key: output})
                if len(missing) == size and all(_may_pass(found[key]) for key in missing):
                    raise SetupError(f"{self.name} has stopped answering: {found[missing[0]]} Run this again to go on.")
                outputs += [found[_key(body)] if isinstance(body, dict) else body for body in built]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if kept:
            say_resuming(kept, len(requests))
        if not any(map(_may_pass, outputs)):
            self.journal.clear()
        return outputs

    def ask(self, request: Record) -> Output | RowError:
        """The output for one request, which is not kept."""
        return self._send({**self.fields, **request})

    def _built(self, request: Callable[[], Record]) -> Record | RowError:
        try:
            return {**self.fields, **request()}
        except RowError as error:
            return error

    def _still_true(self, bodies: dict[str, Record], is_checked: bool) -> dict[str, Output]:
        """What a stopped run has kept, provided that the server still answers the first of it alike."""
        kept = self.journal.get(bodies)
        if kept and not is_checked:
            key, before = next(iter(kept.items()))
            now = self._send(bodies[key])
            if isinstance(now, Output) and (now.text, now.prompt_tokens) != (before.text, before.prompt_tokens):
                self.journal.clear()
                return {}
        return kept

    def _send(self, body: Record) -> Output | RowError:
        others = {name: value for name, value in body.items() if name != "messages"}
        try:
            response = self.client.chat.completions.create(
                model=self.model, messages=body["messages"], extra_body=others
            )
            return _output(response)
        except openai.OpenAIError as error:
            status = getattr(error, "status_code", 0)
            if status in (401, 403):
                raise _refused_key(self.name) from None
            if status in (400, 422) and "logprobs" in body and "logprobs" in str(error):
                return self._send({name: value for name, value in body.items() if "logprobs" not in name})
            if 400 <= status < 500 and status not in (408, 429):
                return RowError("server_refused", f"The server refused the row: {str(error)[:400]}", "See its log.")
            return RowError(
                UNAVAILABLE, f"The request failed: {str(error)[:400]}", "See --timeout, and the server's log."
            )


def _output(response: ChatCompletion) -> Output | RowError:
    """The client does not check what a server has sent."""
    try:
        choice = response.choices[0]
        calls = [call.function.model_dump() for call in choice.message.tool_calls or () if call.type == "function"]
        text = reply_text([{"role": "assistant", "content": choice.message.content, "tool_calls": calls}])
        tokens = choice.logprobs.content if choice.logprobs else None
        first_token = {each.token: each.logprob for each in reversed(tokens[0].top_logprobs or [])} if tokens else {}
        length = response.usage.prompt_tokens if response.usage else None
    except (AttributeError, IndexError, TypeError):
        return RowError("server_refused", "The server's reply is no chat completion.", "Check the URL, and its log.")
    is_cut = choice.finish_reason == "length"
    return Output(redaction.hide_secrets(text), is_cut, first_token=first_token, prompt_tokens=length or None)


def _key(body: Record) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()


def _may_pass(output: Output | RowError) -> bool:
    return isinstance(output, RowError) and output.cause == UNAVAILABLE


def _base_url(given: str) -> str:
    """People give the server's root, its `/v1`, or the whole route."""
    url = given.rstrip("/").removesuffix("/chat/completions")
    if not url.lower().startswith(("http://", "https://")):
        raise SetupError(f"--endpoint {given} is no URL. Write it like http://127.0.0.1:8000/v1.")
    return url if urlsplit(url).path else f"{url}/v1"


def _model_name(client: openai.OpenAI, given: str | None) -> str:
    try:
        names = [str(model.id) for model in client.models.list()]
    except openai.APIConnectionError as error:
        raise SetupError(f"{client.base_url} cannot be reached ({error.__cause__ or error}). Is it running?") from None
    except (openai.AuthenticationError, openai.PermissionDeniedError):
        raise _refused_key(str(client.base_url)) from None
    except (openai.OpenAIError, AttributeError, TypeError):
        # Not every server lists its models.
        names = []
    if given and (given in names or not names):
        return given
    if not given and len(names) == 1:
        return names[0]
    listed = f"has {', '.join(names[:20])}" if names else "lists no models"
    raise SetupError(f"{client.base_url} {listed}. Name the one to score with --served_model_name.")


def _refused_key(url: str) -> SetupError:
    return SetupError(f"{url} refuses the key. Set OPENAI_API_KEY to the one that it takes.")
