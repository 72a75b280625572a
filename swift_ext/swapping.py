"""Changes an object's attribute for a while."""

from __future__ import annotations


class swapped:
    """Gives `owner` another value for `name` within the block. It may shadow a method of the class.

    It is a class because a generator would also undo the change when it is garbage collected.
    """

    def __init__(self, owner: object, name: str, value: object) -> None:
        self.owner, self.name, self.value = owner, name, value

    def __enter__(self) -> None:
        self.was_own, self.original = self.name in vars(self.owner), getattr(self.owner, self.name)
        setattr(self.owner, self.name, self.value)

    def __exit__(self, *_: object) -> None:
        if self.was_own:
            setattr(self.owner, self.name, self.original)
        else:
            delattr(self.owner, self.name)
