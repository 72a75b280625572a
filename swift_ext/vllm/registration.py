"""Tells vLLM which checkpoints the plugin serves, and with which classes."""

from __future__ import annotations

from pathlib import Path

from transformers import PreTrainedConfig
from vllm import ModelRegistry
from vllm.config import ModelConfig
from vllm.model_executor.models.config import VerifyAndUpdateConfig, register_model_config
from vllm.transformers_utils import config as configs
from vllm.transformers_utils.repo_utils import get_non_weight_snapshot_path

from swift_ext.errors import SetupError
from swift_ext.json_files import read_json
from swift_ext.vllm import CONFIG_FORMAT
from swift_ext.vllm.trust import require_trust

DROPPED = {"Keye": "KeyeForConditionalGeneration", "KeyeVL1_5": "KeyeVL1_5ForConditionalGeneration"}
"""The model types that vLLM no longer has, with their architectures. The plugin always serves them."""
NEED_CODE = ("Llama_Nemotron_Nano_VL", "llama_nemotron_vl")
"""vLLM's own models for these run the checkpoint's code. The plugin serves them unless that code is trusted."""
GENERATOR, EMBEDDER = "SwiftExtForConditionalGeneration", "SwiftExtForEmbedding"
UNDECODED = "swift_ext"
"""The name of the video loader that leaves a clip to the preparer."""


def register_all() -> None:
    """Register the parsers, and the models by name only."""
    configs.register_config_parser(CONFIG_FORMAT)(FamilyParser)
    # The public way to replace a parser would warn at every start, of any model.
    configs._CONFIG_FORMAT_TO_CONFIG_PARSER["hf"] = DefaultParser
    classes = {GENERATOR: GENERATOR, EMBEDDER: EMBEDDER, **dict.fromkeys(DROPPED.values(), GENERATOR)}
    for architecture, name in classes.items():
        ModelRegistry.register_model(architecture, f"swift_ext.vllm.model:{name}")
        register_model_config(architecture, LeaveClipsUndecoded)


class FamilyParser(configs.HFConfigParser):
    """Reads config.json with the family's own class, and names the plugin's model in it."""

    def parse(
        self, model: str | Path, trust_remote_code: bool, revision: str | None = None, *rest: object, **keywords: object
    ) -> tuple[dict[str, object], PreTrainedConfig]:
        from swift_ext.vllm.support import decoder_architecture, family_for, not_served

        folder = Path(get_non_weight_snapshot_path(str(model), revision, token=keywords.get("token")))
        keys = read_json(folder / "config.json")
        family = family_for(keys.get("model_type"))
        config = family.model.config_class.from_pretrained(folder)
        if not decoder_architecture(config):
            raise not_served(config.model_type)
        require_trust(family.name)
        config.architectures = [DROPPED.get(config.model_type, GENERATOR)]
        if family.task == "embedding":
            config.architectures = [EMBEDDER]
            config.is_causal = config.get_text_config().is_causal = False
        return keys, config


class DefaultParser(configs.HFConfigParser):
    """vLLM's own parser, except for the checkpoints that vLLM would refuse."""

    def parse(
        self, model: str | Path, trust_remote_code: bool, revision: str | None = None, *rest: object, **keywords: object
    ) -> tuple[dict[str, object], PreTrainedConfig]:
        keys, _ = PreTrainedConfig.get_config_dict(model, revision=revision, token=keywords.get("token"))
        kind = keys.get("model_type")
        ours = kind in DROPPED or (kind in NEED_CODE and not trust_remote_code)
        parser = FamilyParser() if ours else configs.HFConfigParser()
        return parser.parse(model, trust_remote_code, revision, *rest, **keywords)


class LeaveClipsUndecoded(VerifyAndUpdateConfig):
    """The preparer chooses a clip's frames, so those that vLLM would decode are of no use."""

    @staticmethod
    def verify_and_update_model_config(model_config: ModelConfig) -> None:
        options = model_config.get_multimodal_config().media_io_kwargs
        if options.get("video", {}) not in ({}, {"video_backend": UNDECODED}):
            raise SetupError(
                f"--media-io-kwargs {options} has no effect: swift_ext samples a clip as training did. "
                "Leave it out, or set FPS and FPS_MAX_FRAMES."
            )
        options["video"] = {"video_backend": UNDECODED}
