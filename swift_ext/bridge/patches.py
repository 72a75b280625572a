"""The one way in which the plugin wraps ms-swift's internals. tests/test_contracts.py pins each of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from inspect import getattr_static
from typing import TYPE_CHECKING, Any

from swift_ext.families.registry import FAMILIES
from swift_ext.families.spec import Family

# The base of classes that are mixed in before whichever trainer ms-swift chooses.
if TYPE_CHECKING:
    from transformers import Trainer as TrainerMixin
else:
    TrainerMixin = object


@dataclass(frozen=True)
class Patch:
    owner: Any
    name: str
    wrapper: Callable[..., Any]

    def apply(self) -> None:
        stored = getattr_static(self.owner, self.name)
        kind = type(stored) if isinstance(stored, classmethod | staticmethod) else None
        original = stored.__func__ if kind else stored
        wrapper = self.wrapper

        @wraps(original)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        setattr(self.owner, self.name, kind(wrapped) if kind else wrapped)


PATCHES: list[Patch] = []


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare a wrapper, which takes the original first. `register()` puts it in place."""

    def declare(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        PATCHES.append(Patch(owner, name, wrapper))
        return wrapper

    return declare


def family_of(holder: Any) -> Family | None:
    """The family of anything that has a `model_meta`, such as arguments, a model or a template."""
    return FAMILIES.get(getattr(getattr(holder, "model_meta", None), "model_type", None) or "")
