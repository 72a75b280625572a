"""Small training runs on the reference checkpoints."""

import json
from dataclasses import dataclass
from pathlib import Path

import swift
from safetensors.torch import load_file

from tests import jobs
from tests.support import CLIP, EMBED, FRAMES, ODD, SMALL_VIDEO, SMOL, TALL, WIDE, assert_same, chat, checkpoint, opt_in

PLAIN = {
    # Plain SGD without clipping shows a wrongly scaled gradient, which Adam would hide.
    "optim": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "weight_decay": 0,
    "max_grad_norm": 0,
    "lora_dropout": 0,
    "dataset_shuffle": False,
    "train_dataloader_shuffle": False,
    "dataloader_num_workers": 0,
    "torch_dtype": "float32",
    "num_train_epochs": 1,
    "gradient_accumulation_steps": 1,
    "logging_steps": 1,
    "save_strategy": "epoch",
    "strict": True,
    "check_model": False,
    "report_to": "none",
    "add_version": False,
    "disable_tqdm": True,
}
FULL = {"tuner_type": "full", "freeze_vit": False, "freeze_aligner": False}
LORA_EVERYWHERE = {"tuner_type": "lora", "freeze_vit": False, "freeze_aligner": False}
KINDS = ("text", "image", "video", "both")


def zero(stage):
    """ms-swift's preset, or plain DDP for None. Under ZeRO-3 no tensor stays gathered, however small."""
    if stage != 3:
        return stage and f"zero{stage}"
    config = json.loads((Path(swift.__file__).parent / "config" / "zero3.json").read_text())
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    return config


def row_of(family, kind, number=0):
    """A row that holds `kind` of media. For a family without video, a second image stands in."""
    reply = "ab, cd and " * (number % 5) + f"{number}."
    images = {"text": [], "image": [WIDE], "video": [ODD], "both": [TALL, WIDE]}[kind]
    if family == SMOL:
        images = [(WIDE, TALL, FRAMES[0])[number % 3]] if kind == "image" else images
        return chat("<image>" * len(images) + f"Question {number}?", reply, **({"images": images} if images else {}))
    if family == EMBED:
        return {
            **chat(f"Where is {number}?"),
            "positive_messages": [chat("<image>" * len(images) + reply)["messages"]],
            "positive_images": [images],
            "negative_messages": [chat(f"Not {number}.")["messages"]],
        }
    images, videos = [(WIDE, TALL, ODD)[number % 3]], [FRAMES if number % 2 else CLIP]
    media = {"text": {}, "image": {"images": images}, "video": {"videos": videos}}
    media["both"] = {**media["image"], **media["video"]}
    return chat("".join(f"<{key[:-1]}>" for key in media[kind]) + f"Question {number}?", reply, **media[kind])


def some_rows(family, count=8):
    return [row_of(family, KINDS[number % 4], number) for number in range(count)]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@dataclass
class Run:
    output: Path
    result: jobs.Result

    @property
    def log(self):
        return self.result.log

    @property
    def last(self):
        return max(self.output.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))

    @property
    def weights(self):
        return weights_in(self.last)

    def probed(self, event, rank=0):
        """What tests/plugins/probe.py saw."""
        lines = (self.output.parent / f"probe-{rank}.jsonl").read_text().splitlines()
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    def logged(self, name):
        history = json.loads((self.last / "trainer_state.json").read_text())["log_history"]
        return [line[name] for line in history if name in line]


def weights_in(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def train(folder, family, rows, *, command="sft", env=None, real_cli=False, probe=False, **options):
    """`rows` may be a file. Options go to `jobs.job`, or with `real_cli` to `jobs.cli`."""
    folder.mkdir(parents=True, exist_ok=True)
    dataset = rows if isinstance(rows, Path) else write_rows(folder / "rows.jsonl", rows)
    task = {"task_type": "embedding", "loss_type": "infonce"} if family == EMBED else {}
    options = {
        "model": checkpoint(family),
        "dataset": dataset,
        "output_dir": folder / "out",
        **PLAIN,
        **task,
        **opt_in(family),
        **options,
    }
    env = {**SMALL_VIDEO, **(env or {})}
    if probe:
        options["external_plugins"], env["PROBE_DIR"] = Path(__file__).parent / "plugins" / "probe.py", folder
    result = jobs.cli(command, env=env, **options) if real_cli else jobs.job(command, folder=folder, env=env, **options)
    return Run(options["output_dir"], result)


def assert_same_weights(run, expected, family=None, tolerance=1e-5):
    """Also that training moved them. Adapters on the unused head are frozen, and ZeRO-3 does not save them."""
    found, wanted = (
        {name: tensor for name, tensor in each.weights.items() if not (".head." in name and "lora_" in name)}
        for each in (run, expected)
    )
    assert_same(found, wanted, tolerance)
    start = weights_in(checkpoint(family)) if family else {}
    moved = [(w - start[n] if n in start else w).abs().max() for n, w in wanted.items() if "lora_A" not in n]
    assert max(moved) > 100 * tolerance
