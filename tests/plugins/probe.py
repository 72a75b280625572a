"""A user's plugin for the tests. It writes what each rank does to PROBE_DIR, and can inject faults."""

import json
import math
import os
import re
import threading
from pathlib import Path

import torch

from swift_ext.bridge.loader import FamilyLoader
from swift_ext.bridge.training import activations, speedups
from swift_ext.bridge.training import trainer as trainer_module
from swift_ext.modeling import devices
from swift_ext.modeling.speedups.selective_recompute import is_recomputing
from swift_ext.modeling.vision.stage import VisionStage
from swift_ext.training.loader_workers import size_workers

RANK = int(os.environ.get("RANK", 0))


def write(**event):
    with Path(os.environ["PROBE_DIR"], f"probe-{RANK}.jsonl").open("a") as file:
        file.write(json.dumps(event) + "\n")


def on_train_begin(callback, *arguments, original=speedups.Speedups.on_train_begin, **keywords):
    trainer, model = callback.trainer, callback.model
    engine = trainer.model_wrapped
    write(
        event="start",
        workers=trainer.args.dataloader_num_workers,
        engine=type(engine).__name__,
        stage=engine.zero_optimization_stage() if trainer.is_deepspeed_enabled else None,
        sharded=all(hasattr(parameter, "ds_tensor") for parameter in model.parameters()),
        frequencies=str(model.get_decoder().rotary_emb.inv_freq.dtype),
        checkpointing=[model.tower._layers()[0].gradient_checkpointing, model.get_decoder().gradient_checkpointing],
    )
    original(callback, *arguments, **keywords)
    decoder = model.get_decoder()

    def note_keeps(*_):
        keeps = [
            getattr(getattr(each, "_gradient_checkpointing_func", 0), "policy", "input") for each in decoder.layers
        ]
        first = getattr(decoder.layers[0], "_gradient_checkpointing_func", None)
        tiles = first.in_tiles.keywords["tiles"] if getattr(first, "in_tiles", None) else 1
        write(event="decoder", step=trainer.state.global_step, keeps=keeps, tiles=tiles)

    def note_first_layer(_module, _arguments, output):
        later = decoder.layers[-1].mlp.parameters()
        gathered = sum(weight.numel() for weight in later if hasattr(weight, "ds_id"))
        write(event="first layer", recomputed=is_recomputing(), has_graph=bool(output.grad_fn), gathered=gathered)

    def note_update(_module, _arguments, keywords):
        write(event="lora", lean="onto" in keywords)

    decoder.register_forward_pre_hook(note_keeps)
    decoder.layers[0].register_forward_hook(note_first_layer)
    for name, module in decoder.layers[0].named_modules():
        if name.endswith("up_proj.lora_B.default"):
            module.register_forward_pre_hook(note_update, with_kwargs=True)
    calls = []
    for name, module in model.named_modules():
        if name.startswith((model.tower_name, *model.projector_names)):
            module.register_forward_pre_hook(lambda *_, name=name: calls.append(name))

    def embed(input_ids, media, *arguments, original=model.embed, **keywords):
        calls.clear()
        embeds, others = original(input_ids, media, *arguments, **keywords)
        kinds, held = sorted({i.span.media.kind for i in media.items}), [i.payload for i in media.items]
        write(event="pass", training=model.training, kinds=kinds, held=held, calls=calls, tokens=input_ids.numel())
        fault, step, rank = os.environ.get("PROBE_FAULT", "none 0 0").split()
        if model.training and int(rank) == RANK and step in ("always", str(trainer.state.global_step + 1)):
            if fault == "loss":
                return embeds * math.nan, others
            if fault == "gradient":
                embeds.register_hook(lambda gradient: gradient + math.inf)
        return embeds, others

    model.embed = embed


def own_memory():
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def get_model(*arguments, original=FamilyLoader.get_model):
    samples, done = [own_memory()], threading.Event()

    def watch():
        while not done.wait(0.002):
            samples.append(own_memory())

    threading.Thread(target=watch, daemon=True).start()
    model = original(*arguments)
    done.set()
    write(event="loaded", peak_bytes=max(samples) - samples[0])
    return model


speedups.Speedups.on_train_begin = on_train_begin
if os.environ.get("PROBE_MEMORY"):
    FamilyLoader.get_model = get_model
if free := os.environ.get("PROBE_FREE_BYTES"):
    activations.free_memory = lambda *_: int(free.split()[RANK])
if os.environ.get("PROBE_NO_DUMMY"):
    VisionStage.needs_dummy = lambda *_: False
if cores := os.environ.get("PROBE_CORES"):
    # As on a card that is far faster than the loader.
    devices.usable_cores, devices.matmul_rate = lambda: int(cores), lambda _: 1e18
    trainer_module.size_workers = lambda rows, model, _, count: size_workers(rows, model, torch.device("cuda"), count)
