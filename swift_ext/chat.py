"""A conversation with a model, from Python."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from swift_ext import media, register
from swift_ext.bridge.serving.session import Session
from swift_ext.data.records import Message
from swift_ext.launch import hub_flags

Folder = str | os.PathLike[str]


class Chat:
    """One conversation, which computes at each turn only what is new.

    `model` is a checkpoint's folder or hub id, or an adapter's folder, whose base model is then found as `swift infer`
    finds it. `flags` are that command's, such as `system` or `torch_dtype`. `messages`, `images` and `videos` hold
    the conversation so far, and may be edited between turns.
    """

    messages: list[Message]
    images: list[object]
    videos: list[object]

    def __init__(self, model: Folder, adapters: Folder | Sequence[Folder] | None = None, **flags: object) -> None:
        folders = [os.fspath(cast(Folder, each)) for each in _listed(adapters)]
        if Path(model, "adapter_config.json").is_file():
            folders.insert(0, os.fspath(model))
        else:
            flags["model"] = os.fspath(model)
        if hub_flags(["--adapters", *folders] if folders else ["--model", os.fspath(model)]):
            flags.setdefault("use_hf", True)
        register()
        self._session = Session(adapters=folders, **flags)
        self.reset()

    def ask(self, text: str, images: object = (), videos: object = (), **generation: object) -> str:
        """The reply to `text`. A turn that fails leaves the conversation as it was.

        Media goes where `text` has `<image>` and `<video>` tags, or else before it. `generation` takes the fields of
        ms-swift's `RequestConfig`, such as `max_tokens`, `temperature` and `stop`.
        """
        if generation.get("stream") or generation.get("n", 1) != 1:
            raise ValueError("ask() returns one whole reply. For `stream` or `n`, use `swift-ext deploy`.")
        if "stop" in generation:
            generation["stop"] = _listed(generation["stop"])
        new = {"video": list(map(self._find, _listed(videos))), "image": list(map(self._find, _listed(images)))}
        for kind, given in new.items():
            # Left to the template, media without tags would go into the first turn.
            if f"<{kind}>" not in text:
                text = self._session.template.preparer.untagged.format(tag=f"<{kind}>") * len(given) + text
        messages = [*self.messages, {"role": "user", "content": text}]
        images, videos = self.images + new["image"], self.videos + new["video"]
        reply = self._session.reply({"messages": messages, "images": images, "videos": videos}, **generation)
        self.messages, self.images, self.videos = [*messages, {"role": "assistant", "content": reply}], images, videos
        return reply

    def reset(self) -> None:
        """Start a new conversation, and free what was kept of this one."""
        self.messages, self.images, self.videos = [], [], []
        if (prefix_cache := self._session.engine.prefix_cache) is not None:
            prefix_cache.clear()

    def _find(self, value: object) -> media.Source | list[object]:
        """Once, so that a URL is not fetched at every turn and a picture may be drawn on afterwards."""
        if isinstance(value, list | tuple):
            return [self._find(frame) for frame in value]
        with self._session.job.settings.in_force():
            return media.resolve(value, self._session.template.root_image_dir)


def _listed(value: object) -> list[object]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
