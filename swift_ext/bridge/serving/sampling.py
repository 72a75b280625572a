"""How a reply is to be generated, on either backend."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from swift.arguments import InferArguments
from swift.infer_engine import RequestConfig

from swift_ext.errors import SetupError
from swift_ext.forms import END_OF_REASONING, ReplyForm


@dataclass
class Sampling(RequestConfig):
    """ms-swift's settings for one reply, and those that it lacks. The engine batches only requests with equal ones."""

    logit_bias: dict[int, float] = field(default_factory=dict)
    own_batch: str = ""
    """Set it to something unique where the reply must not depend on other requests."""
    form: ReplyForm | None = None
    with_confidence: bool = False
    """Whether each reply gets its tokens' log-probabilities under its form."""


def with_form(config: RequestConfig, form: ReplyForm | None) -> Sampling:
    """`config`, for replies in `form`."""
    return replace(Sampling(**vars(config)), form=form)


def form_of(config: RequestConfig) -> ReplyForm | None:
    """The form that a request asks for, in our way or in ms-swift's."""
    if isinstance(config, Sampling) and config.form:
        return config.form
    return ReplyForm.of_regex(config.structured_outputs_regex) if config.structured_outputs_regex else None


def check_form(args: InferArguments, form: ReplyForm | None) -> None:
    """Raise a `SetupError` if replies cannot be held to `form`, or to the flags' pattern, under the other flags."""
    if form and args.structured_outputs_regex:
        raise SetupError("Give --structured_outputs_regex, --choices or --schema, and only one of them.")
    if args.structured_outputs_regex:
        form = ReplyForm.of_regex(args.structured_outputs_regex)
    if form is None:
        return
    if args.task_type != "causal_lm":
        raise SetupError("An embedder writes no replies, so they can have no form. Leave out that flag.")
    prefix = (args.response_prefix or "").rpartition(END_OF_REASONING)[2].strip()
    refused = {"num_beams": args.num_beams > 1, "response_prefix": prefix not in ("", "<think>")}
    if form.choices:
        for name in ("temperature", "top_k", "top_p", "logprobs", "vllm_use_async_engine"):
            refused[name] = getattr(args, name)
    for name, is_given in refused.items():
        if is_given:
            why = "the likeliest of --choices is always the reply" if form.choices else "replies have a given form"
            raise SetupError(f"--{name} cannot be used where {why}. Leave it out.")
