"""Opens a job's model. `check`, `score` and `Chat` call `open_model`, and ms-swift's commands `build_template`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from swift.infer_engine import InferEngine, TransformersEngine
from swift.pipelines.infer.infer import SwiftInfer
from swift.pipelines.utils import prepare_adapter
from swift.template import TEMPLATE_MAPPING, update_generation_config_eos_token
from transformers import PreTrainedTokenizerBase

from swift_ext import limits
from swift_ext.bridge.job import lent_variables
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.errors import SetupError
from swift_ext.job import Job
from swift_ext.settings import Settings


@dataclass(frozen=True)
class OpenModel:
    """A model's template, and its engine. No weight is read until the engine is asked for."""

    job: Job
    template: MediaTemplate
    weights: str
    """The folder or hub id of the model, without adapters."""
    with_adapters: bool

    @cached_property
    def engine(self) -> InferEngine:
        args = self.job.args
        with lent_variables(self.job.variables), self.job.settings.in_force():
            if getattr(args, "infer_backend", None) == "vllm":
                return SwiftInfer.get_infer_engine(args, self.template)
            model, _ = args.get_model_processor(model=self.weights)
            if self.with_adapters:
                model = prepare_adapter(args, model)
            if not self.job.embeds:
                update_generation_config_eos_token(model.generation_config, self.template)
            return TransformersEngine(model, template=self.template)


def open_model(job: Job, weights: str | None = None, *, with_adapters: bool = True) -> OpenModel:
    """Open the job's model, or other `weights` under the template that the job's checkpoint was trained with."""
    weights = weights or job.args.model
    try:
        with lent_variables(job.variables):
            _, tokenizer = job.args.get_model_processor(model=weights, load_model=False)
    except (OSError, ValueError) as error:
        raise SetupError(f"{weights} cannot be opened: {error}") from error
    with job.settings.in_force():
        checkpoint = remembered_checkpoint(job.checkpoints) or job.args.model_dir
    template = build_template(job, tokenizer, checkpoint)
    return OpenModel(job, template, weights, with_adapters)


def build_template(job: Job, tokenizer: PreTrainedTokenizerBase, checkpoint: str | None) -> MediaTemplate:
    """The template that the job's flags ask for, with its settings and with what `checkpoint` remembers."""
    keywords = job.args.get_template_kwargs()
    del keywords["template_type"]
    meta = TEMPLATE_MAPPING[tokenizer.model_meta.model_type]
    template = meta.template_cls(tokenizer, meta, settings=job.settings, checkpoint=checkpoint, **keywords)
    if job.packing and job.method:
        # ms-swift leaves this to its packed datasets, which ours replace.
        template.packing = template.padding_free = True
    return template


def remembered_checkpoint(folders: Sequence[str]) -> str | None:
    """The first of `folders` that remembers its training. The others are applied with it, so must have its limits."""
    saved = limits.with_saved_file(folders)
    if not saved:
        return folders[0] if folders else None  # Its args.json may still say whether it reasons.
    first, *others = saved
    for other in others:
        ours, theirs = (vars(limits.read_saved(folder)) for folder in (first, other))
        variables = [name.upper() for name in ours if name != "given" and ours[name] != theirs[name]]
        if unset := [name for name in variables if not Settings.current().text(name)]:
            raise SetupError(
                f"{first} and {other} were trained with different media limits, and would be applied together. "
                f"Use one at a time, give each a name in `deploy` (NAME=FOLDER), or choose {' and '.join(unset)}."
            )
    return first
