"""A model loaded as `swift infer` loads it, for callers in Python."""

from __future__ import annotations

from dataclasses import replace

from swift.arguments import InferArguments
from swift.infer_engine import TransformersEngine
from swift.pipelines.utils import prepare_model_template

from swift_ext.bridge.patches import family_of
from swift_ext.bridge.register import register_all
from swift_ext.data.records import Record
from swift_ext.errors import SetupError
from swift_ext.families.registry import FAMILIES


class Session:
    """`flags` are those of `swift infer`. A checkpoint's own, such as its system prompt, are restored."""

    def __init__(self, **flags: object) -> None:
        register_all()
        args = InferArguments(**flags, infer_backend="transformers", stream=False)
        family = family_of(args)
        if family is None or family.task != "causal_lm":
            names = ", ".join(name for name, each in FAMILIES.items() if each.task == "causal_lm")
            raise SetupError(f"{args.model} is a {args.model_type} model. Chat takes {names}.")
        model, self.template = prepare_model_template(args)
        self.engine = TransformersEngine(model, template=self.template)
        self.defaults = args.get_request_config()

    def reply(self, request: Record, **generation: object) -> str:
        (response,) = self.engine.infer([request], replace(self.defaults, **generation), use_tqdm=False)
        return str(response.choices[0].message.content)
