"""Fails when ms-swift changes a function that the plugin wraps, overrides or depends on the details of.

After reading such a change and adapting swift_ext/bridge, record it with `python -m tests.contracts.test_hosts`.
"""

import hashlib
import inspect
import json
import pkgutil
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path

import pytest
from swift.trainers import EmbeddingTrainer, Seq2SeqTrainer

import swift_ext.bridge
from swift_ext.bridge.training.guards import Guards
from swift_ext.bridge.training.loss import SupervisedLoss
from swift_ext.bridge.training.speed import Speed
from swift_ext.bridge.wrappers import PATCHES
from tests import support  # noqa: F401  (registers)

RECORD = Path(__file__).with_name("fingerprints.json")
MIXINS = (Guards, Speed, SupervisedLoss)
RELIED_ON = (
    "swift.arguments:BaseArguments.__post_init__",
    "swift.arguments:BaseArguments.load_args_from_ckpt",
    "swift.cli.main:cli_main",
    "swift.cli.main:parse_yaml_args",
    "swift.dataloader:BatchSamplerShard",
    "swift.dataset:IterablePackingDataset._processor",
    "swift.dataset:RowPreprocessor.batched_preprocess",
    "swift.pipelines.train.sft:SwiftSft._stat_dataset",
    "swift.template:Template._embedding_data_collator",
    "swift.template:Template._pre_tokenize",
    "swift.template:Template.data_collator",
    "swift.template:Template.pre_forward_hook",
    "swift.template:Template.register_post_encode_hook",
    "swift.infer_engine:TransformersEngine._fetch_infer_requests",
    "swift.infer_engine:TransformersEngine._infer_full",
    "swift.infer_engine:TransformersEngine._infer_stream",
    "swift.pipelines.infer.deploy:SwiftDeploy.create_chat_completion",
    "swift.pipelines.utils:prepare_model_template",
    "swift.trainers:Seq2SeqTrainer._fix_gradient_checkpointing",
    "swift.trainers:Seq2SeqTrainer._prepare_gradient_checkpointing",
)


def bridge_classes():
    for module in pkgutil.walk_packages(swift_ext.bridge.__path__, "swift_ext.bridge."):
        classes = inspect.getmembers(import_module(module.name), inspect.isclass)
        yield from (each for _, each in classes if each.__module__ == module.name)


def seams():
    found = [getattr(patch.owner, patch.name) for patch in PATCHES] + [*map(pkgutil.resolve_name, RELIED_ON)]
    for ours in bridge_classes():
        parents = (*Seq2SeqTrainer.__mro__, *EmbeddingTrainer.__mro__) if ours in MIXINS else ours.__mro__[1:]
        # A dataclass's generated methods have no source.
        names = [name for name in vars(ours) if not (name.startswith("__") and is_dataclass(ours))]
        found += [getattr(parent, name) for parent in parents for name in names if name in vars(parent)]
    originals = (inspect.unwrap(each) for each in found if inspect.isroutine(each) or inspect.isclass(each))
    return {
        f"{each.__module__}:{each.__qualname__}": hashlib.sha256(inspect.getsource(each).encode()).hexdigest()[:16]
        for each in originals
        if (getattr(each, "__module__", None) or "").startswith("swift.")
    }


def recorded():
    return json.loads(RECORD.read_text()) if RECORD.is_file() else {}


FOUND = seams()


@pytest.mark.parametrize("seam", sorted({*FOUND, *recorded()}))
def test_the_seam_is_as_it_was_reviewed(seam):
    assert FOUND.get(seam) == recorded().get(seam)


if __name__ == "__main__":
    RECORD.write_text(json.dumps(FOUND, indent=1, sort_keys=True) + "\n")
