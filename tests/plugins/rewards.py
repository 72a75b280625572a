"""A user's plugin for the tests: rewards of its own, a scheduler, and a record of the work that each rank does."""

import json
import os
import zlib
from pathlib import Path

from swift.rewards import ORM, orms
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns

from swift_ext.bridge.training import speedups
from swift_ext.modeling.model import GenerativeModel
from swift_ext.modeling.vision.stage import VisionStage
from swift_ext.runner.media import MediaLoader
from swift_ext.swapping import swapped


def write(**event):
    with Path(os.environ.get("PROBE_DIR", ""), f"probe-{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
        file.write(json.dumps(event) + "\n")


class Scrambled(ORM):
    """Differs between completions, whatever the model."""

    def __call__(self, completions, messages, response_token_ids, **columns):
        write(event="rewarded", prompts=[each[-2]["content"] for each in messages], ids=response_token_ids)
        return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in response_token_ids]


class AskAgain(MultiTurnScheduler):
    def check_finished(self, infer_request, response_choice, current_turn):
        return current_turn >= 2

    def step(self, infer_request, response_choice, current_turn):
        infer_request.messages.append({"role": "user", "content": "Are you sure?"})
        return {"infer_request": infer_request}


def load(loader, plan, original=MediaLoader.load):
    write(event="decode", name=Path(plan.sources[0].name).name)
    return original(loader, plan)


def run_tower(stage, encoder, pixels, plans, *arguments, original=VisionStage._run_tower):
    write(event="tower", names=[Path(plan.sources[0].name).name for plan in plans if plan.sources])
    return original(stage, encoder, pixels, plans, *arguments)


def decode(model, embeds, *arguments, original=GenerativeModel.decode, **keywords):
    if embeds.shape[1] > 1:
        write(event="decoder", rows=len(embeds), tokens=embeds.shape[1], rollout=bool(keywords.get("use_cache")))
    return original(model, embeds, *arguments, **keywords)


def check_fast_paths(*arguments, original=speedups.check_fast_paths, unrecorded=GenerativeModel.decode):
    with swapped(GenerativeModel, "decode", unrecorded):
        original(*arguments)


speedups.check_fast_paths = check_fast_paths
orms["scrambled"] = Scrambled
multi_turns["ask_again"] = AskAgain
MediaLoader.load, VisionStage._run_tower, GenerativeModel.decode = load, run_tower, decode
