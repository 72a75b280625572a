"""Finds out whether ZeRO-3 can shard a model, which it does module by module as each is called."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.integrations import deepspeed as deepspeed_integration

from swift_ext.swapping import swapped


def unsharded() -> swapped:
    """Within the block transformers knows of no ZeRO-3, which would shard any model as it is built."""
    return swapped(deepspeed_integration, "_hf_deepspeed_config_weak_ref", None)


class CallTrace(TorchFunctionMode):
    """The calls of a model's modules that hold weights, and the weights that are read outside those calls."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.borrowed: set[tuple[str, str]] = set()
        """As in `Verdict`. The reader is "" where no running module holds the weight."""
        self._names = {module: name for name, module in model.named_modules() if name}
        self._weights = {id(weight): name for name, weight in model.named_parameters()}
        self._running: list[nn.Module] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._names:
                stack.enter_context(module.register_forward_pre_hook(self._enter))
                stack.enter_context(module.register_forward_hook(self._leave))
            stack.enter_context(self)
            yield

    def _enter(self, module: nn.Module, _: object) -> None:
        self._running.append(module)
        if any(True for _ in module.parameters()):
            self.calls.append(self._names[module])

    def _leave(self, *_: object) -> None:
        self._running.pop()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*arguments, **(keywords or {}))
        # Asking for a weight's type or device reads none of its values.
        if isinstance(result, Tensor | tuple):
            for given in (*arguments, *(keywords or {}).values()):
                for each in given if isinstance(given, list | tuple) else [given]:
                    if id(each) in self._weights:
                        self._note(each)
        return result

    def _note(self, weight: Tensor) -> None:
        if any(weight is own for module in self._running for own in module.parameters(recurse=False)):
            return
        for module in reversed(self._running):
            for name, own in module.named_parameters():
                if own is weight:
                    self.borrowed.add((type(module).__name__, name))
                    return
        self.borrowed.add(("", self._weights[id(weight)]))


def sharding_fault(model: nn.Module, traces: Sequence[CallTrace]) -> str:
    """Why ranks with these different batches would wait for each other, or "" if they would not."""
    for name, module in model.named_modules():
        if name.endswith("experts") and isinstance(module, nn.ModuleList | nn.ModuleDict):
            return f"the calls of {name} depend on a rank's tokens"
    first = traces[0].calls
    for trace in traces:
        if trace.calls != first:
            uneven = [name for name in (*first, *trace.calls) if first.count(name) != trace.calls.count(name)]
            return f"the calls of {uneven[0] if uneven else 'its modules'} depend on a rank's images"
        if unheld := sorted(name for reader, name in trace.borrowed if not reader):
            return f"{unheld[0]} is read where it would not be gathered"
    return ""


def gather_borrowed(model: nn.Module, borrowed: Sequence[tuple[str, str]]) -> None:
    """Have ZeRO-3 gather each borrowed weight for the calls of its readers too."""
    import deepspeed

    for module in model.modules():
        for reader, name in borrowed:
            if type(module).__name__ == reader and name in (weights := dict(module.named_parameters())):
                deepspeed.zero.register_external_parameter(module, weights[name])
