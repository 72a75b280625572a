"""Opens checkpoints as `swift infer` would, and loads a base model once for all the adapters that can share it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from swift.arguments import InferArguments
from swift.infer_engine import AdapterRequest, InferEngine
from swift.utils import seed_everything

from swift_ext import limits
from swift_ext.bridge.job import parse_flags, read_job
from swift_ext.bridge.models import open_model
from swift_ext.bridge.patches import family_of
from swift_ext.bridge.serving.adapters import load_adapter
from swift_ext.bridge.serving.sampling import Sampling, check_form, with_form
from swift_ext.data.reply_style import ReplyStyle
from swift_ext.errors import SetupError
from swift_ext.families.registry import FAMILIES
from swift_ext.forms import ReplyForm
from swift_ext.json_files import optional_json
from swift_ext.launch import swift_command


@dataclass(frozen=True)
class Checkpoint:
    """One model to score."""

    name: str
    model: str | None = None
    adapter: str | None = None
    untuned: bool = False
    """Stands for the weights that it was tuned from, under its own template and limits."""


class CheckpointSettings:
    """A checkpoint's settings, without its weights. `words` are further flags of `swift infer`."""

    def __init__(self, checkpoint: Checkpoint, words: Sequence[str]) -> None:
        self.checkpoint = checkpoint
        self.job = read_job(lambda: _parse(checkpoint, words), words)
        self.args = self.job.args
        self.trained_in: str = next(iter(self.args.adapters), self.args.model_dir)
        """The checkpoint's own folder, whose media limits hold."""
        self.adapter = self.trained_in if self.args.adapters and not checkpoint.untuned else None
        self.weights: str = self.base if checkpoint.untuned else self.args.model_dir
        """The folder or hub id of the model under the adapter, if there is one."""

    @property
    def base(self) -> str:
        """The model that it was tuned from."""
        if self.args.adapters:
            return str(self.args.model_dir)
        if base := optional_json(Path(self.trained_in, "args.json")).get("model"):
            return str(base)
        raise SetupError(
            f"{self.trained_in} is no adapter, and has no args.json that names what it was tuned from. "
            "Give the model to compare with: --against FOLDER."
        )

    @property
    def model_key(self) -> str:
        """All that must be equal for two checkpoints to use one loaded model and one template."""
        model = {**self.args.get_model_kwargs(), "model_id_or_path": self.weights}
        alone = None if self.can_switch else self.adapter
        remembered = limits.read_saved(self.trained_in), ReplyStyle.saved(self.trained_in)
        return repr((model, self.args.get_template_kwargs(), remembered, alone, self._replaced_modules))

    @property
    def _replaced_modules(self) -> list[str]:
        """peft wraps a module that an adapter holds whole, after which no other adapter finds its layers."""
        config = optional_json(Path(self.adapter, "adapter_config.json")) if self.adapter else {}
        replaced = []
        for key in ("modules_to_save", "trainable_token_indices", "target_parameters"):
            replaced += sorted(f"{key}: {each}" for each in config.get(key) or ())
        return replaced

    @property
    def can_switch(self) -> bool:
        """Whether loading it leaves the base model's weights as they are. PiSSA and trained biases do not."""
        if self.adapter is None:
            return True
        config = optional_json(Path(self.adapter, "adapter_config.json"))
        return (
            self.job.tuner == "lora"
            and (config.get("peft_type"), config.get("bias")) == ("LORA", "none")
            and config.get("init_lora_weights") in (True, False, "gaussian")
            and not any(map(config.get, ("swift_type", "layer_replication", "alora_invocation_tokens")))
        )


def _parse(checkpoint: Checkpoint, words: Sequence[str]) -> InferArguments:
    given = {"--model": checkpoint.model, "--adapters": checkpoint.adapter}
    flags = [word for flag, value in given.items() if value for word in (flag, value)]
    # This restores the checkpoint's plugins and hub as `swift-ext infer` does.
    line = swift_command("infer", ["--stream", "false", "--temperature", "0", *flags, *words])
    try:
        args, unknown = parse_flags(InferArguments, line[line.index("infer") + 1 :])
    except (AssertionError, OSError, ValueError) as error:
        raise SetupError(f"{checkpoint.adapter or checkpoint.model} cannot be opened: {error}") from error
    if unknown:
        raise SetupError(f"Neither this command nor `swift infer` takes {' '.join(unknown)}.")
    if not family_of(args):
        raise SetupError(
            f"{args.model} is a {args.model_type} model, and this command runs {', '.join(FAMILIES)}. Give "
            "--model_type if it is one of those, or --model_type auto_ext for another image-text model of "
            "transformers. Or answer with `swift infer` and score its file with --predictions."
        )
    return args


class SharedModel:
    """Checkpoints with equal `model_key`s: one template, and one model that is loaded when it is first needed."""

    def __init__(self, members: Sequence[CheckpointSettings]) -> None:
        self.members, self.args = members, members[0].args
        first = members[0]
        self._model = open_model(first.job, first.weights, with_adapters=not first.can_switch)
        self.template = self._model.template

    @property
    def embeds(self) -> bool:
        return self._model.job.embeds

    @property
    def is_on_vllm(self) -> bool:
        return bool(self.args.infer_backend == "vllm")

    def request(
        self, most_tokens: int, form: ReplyForm | None = None, with_confidence: bool = False
    ) -> Sampling | None:
        """How to generate, with `most_tokens` unless the user gave a limit. None for an embedder."""
        check_form(self.args, form)
        if (config := self.args.get_request_config()) is None:
            return None
        request = with_form(config, form)
        request.max_tokens, request.with_confidence = config.max_tokens or most_tokens, with_confidence
        return request

    @cached_property
    def engine(self) -> InferEngine:
        seed_everything(self._model.job.seed)
        engine = self._model.engine
        if self.is_on_vllm:
            return engine
        for member in self.members:
            load_adapter(engine, self._adapter_request(member))
        engine.model.eval()
        return engine

    def adapter_name(self, member: CheckpointSettings) -> str | None:
        """The name under which `adapters.switched` makes `member` the model."""
        return load_adapter(self.engine, self._adapter_request(member))

    def _adapter_request(self, member: CheckpointSettings) -> AdapterRequest | None:
        if member.adapter and member.can_switch:
            return AdapterRequest(f"scored_{self.members.index(member)}", member.adapter)
        return None
