"""Takes over, or adds, each family's model type and template."""

from __future__ import annotations

import copy
import logging
from functools import cache

import datasets
from swift.model import Model, ModelGroup, ModelMeta, register_model
from swift.model.model_arch import MultiModelKeys, register_model_arch
from swift.template import TemplateMeta, register_template
from swift.utils import is_local_master
from transformers import AutoConfig

from swift_ext.bridge.auto import register_auto
from swift_ext.bridge.loader import FamilyLoader
from swift_ext.bridge.templates import embedding
from swift_ext.bridge.templates.chat import ChatTemplate
from swift_ext.bridge.templates.text import thinking_fields
from swift_ext.bridge.wrappers import PATCHES
from swift_ext.families.registry import FAMILIES
from swift_ext.families.spec import Family
from swift_ext.modeling.own_models import OwnModel
from swift_ext.redaction import redact_logs


@cache
def register_all() -> None:
    """Register every family and apply the wrappers, once in a process."""
    _log_like_swift()
    redact_logs()
    # datasets would tell Hugging Face of every local file that it reads.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    for family in FAMILIES.values():
        _register(family)
    register_auto()
    for patch in PATCHES:
        patch.apply()


def _register(family: Family) -> None:
    model = family.model
    if issubclass(model, OwnModel):
        # A registered configuration also keeps AutoConfig from running the checkpoint's own.
        AutoConfig.register(model.config_class.model_type, model.config_class, exist_ok=True)
    language_model = [model.decoder_name, *([model.head_name] if family.task == "causal_lm" else [])]
    parts = MultiModelKeys(
        f"swift_ext_{family.name}",
        language_model=language_model,
        aligner=list(model.projector_names),
        vision_tower=model.tower_name,
    )
    register_model_arch(parts, exist_ok=True)
    meta = ModelMeta(
        family.name,
        [] if family.opt_in else [ModelGroup([Model(family.hub_id, family.hub_id)])],
        FamilyLoader,
        template=family.name,
        model_arch=parts.arch_name,
        architectures=[model.__name__] if family.claims_architecture and not family.opt_in else [],
        is_multimodal=True,
        task_type="embedding" if family.task == "embedding" else None,
        tags=["vision"],
    )
    register_model(meta, exist_ok=True)
    template = embedding.EmbeddingTemplate if family.task == "embedding" else ChatTemplate
    fields = {**copy.deepcopy(vars(family.prompt)), **thinking_fields(family.chat_format)}
    register_template(TemplateMeta(family.name, template_cls=template, **fields), exist_ok=True)


def _log_like_swift() -> None:
    """ms-swift silences all but the first rank. A row that another rank skips must still be named."""
    logger = logging.getLogger("swift_ext")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[%(levelname)s:swift_ext] %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO if is_local_master() else logging.WARNING)
