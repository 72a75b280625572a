"""The two ways to change what ms-swift does: give one of its objects a subclass, or wrap one of its functions."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from inspect import getattr_static
from typing import TYPE_CHECKING, TypeVar, cast

from swift_ext.families.registry import MODEL_TYPES
from swift_ext.families.spec import Family

# The base of classes that are mixed in before whichever trainer ms-swift chooses.
if TYPE_CHECKING:
    from transformers import Trainer as TrainerMixin
else:
    TrainerMixin = object

T = TypeVar("T")


@dataclass(frozen=True)
class Patch:
    """Replaces `owner.name` with `wrapper`, which is called with the original and then the call's own arguments."""

    owner: object
    name: str
    wrapper: Callable[..., object]

    def apply(self) -> None:
        stored = getattr_static(self.owner, self.name)
        kind = type(stored) if isinstance(stored, classmethod | staticmethod) else None
        original = stored.__func__ if kind else stored
        wrapper = self.wrapper

        @wraps(original)
        def wrapped(*arguments: object, **keywords: object) -> object:
            return wrapper(original, *arguments, **keywords)

        setattr(self.owner, self.name, kind(wrapped) if kind else wrapped)


def extend(instance: object, subclass: type[T]) -> T:
    """Give an object that ms-swift has built the methods of `subclass`, which derives from one of its classes.

    Where the object's own class is a further subclass, such as a user's, its overrides stay in front of ours.
    """
    own = type(instance)
    instance.__class__ = subclass if issubclass(subclass, own) else type(own.__name__, (own, subclass), {})
    return cast(T, instance)


def is_refusal(error: Exception) -> bool:
    """Whether `error` is ms-swift's verdict on what it was given: one of its own checks, and no fault in our code."""
    packages = [
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    innermost = next((each for each in reversed(packages) if each in ("swift", "swift_ext")), None)
    return innermost == "swift" and isinstance(error, AssertionError | ValueError)


def family_of(holder: object) -> Family | None:
    """The family of anything that has a `model_meta`, such as arguments, a model or a template."""
    return MODEL_TYPES.get(getattr(getattr(holder, "model_meta", None), "model_type", None) or "")
