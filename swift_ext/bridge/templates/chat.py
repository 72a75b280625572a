"""The template of the generative families."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from swift_ext.bridge.templates.rows import MediaTemplate


class ChatTemplate(MediaTemplate):
    """Hands the call in which ms-swift's engine generates back to our engine, which sends it to the runner."""

    def generate(
        self, model: nn.Module, *arguments: object, answer: Callable[..., object] | None = None, **keywords: object
    ) -> object:
        if answer is None:
            return super().generate(model, *arguments, **keywords)
        return answer(**keywords)
