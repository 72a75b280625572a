"""A model loaded as `swift infer` loads it, for callers in Python."""

from __future__ import annotations

from dataclasses import replace

from swift.arguments import InferArguments

from swift_ext.bridge.job import read_job
from swift_ext.bridge.models import open_model
from swift_ext.data.records import Record
from swift_ext.errors import SetupError
from swift_ext.families.registry import FAMILIES


class Session:
    """`flags` are those of `swift infer`. A checkpoint's own, such as its system prompt, are restored."""

    def __init__(self, **flags: object) -> None:
        self.job = read_job(lambda: InferArguments(**flags, infer_backend="transformers", stream=False))
        args = self.job.args
        if self.job.family is None or self.job.embeds:
            names = ", ".join(name for name, each in FAMILIES.items() if each.task == "causal_lm")
            raise SetupError(f"{args.model} is a {args.model_type} model. Chat takes {names}.")
        self.engine = open_model(self.job).engine
        self.template = self.engine.template
        self.defaults = args.get_request_config()

    def reply(self, request: Record, **generation: object) -> str:
        with self.job.settings.in_force():
            (response,) = self.engine.infer([request], replace(self.defaults, **generation), use_tqdm=False)
        return str(response.choices[0].message.content)
