"""LoRA with fewer passes over a layer's widest tensors.

peft scales an adapter's wide output and then adds it. Here the narrow middle is scaled, and the second matrix
multiplication adds itself to the base layer's output.
"""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from swift_ext.modeling.precision import computed_in
from swift_ext.modeling.speedups.speedup import LayerSpeedup, is_stock


class FusedLora(LayerSpeedup):
    """Fuses each plain LoRA module of the decoder's layers. Variants such as DoRA stay as they are."""

    name = "Fused LoRA"

    def _apply(self) -> None:
        for module in self.decoder.layers.modules():
            if _is_plain_lora(module):
                self._set(module, "forward", partial(_lora, module))
                for second in module.lora_B.values():
                    self._set(second, "forward", partial(_onto, second))

    def exercise(self, hidden: Tensor) -> Tensor:
        second = nn.Linear(16, hidden.shape[1], bias=False).to(hidden)
        return _onto(second, hidden[:, :16], hidden) if self.is_on else hidden + second(hidden[:, :16])


def _is_plain_lora(module: lora.Linear) -> bool:
    return (
        is_stock(module, lora.Linear)
        and not module.lora_variant
        and all(is_stock(second, nn.Linear) and second.bias is None for second in module.lora_B.values())
    )


def _lora(module: lora.Linear, x: Tensor, **keywords: object) -> Tensor:
    name, *others = module.active_adapters or [None]
    if keywords or others or name not in module.lora_A or module.disable_adapters or module.merged:
        return lora.Linear.forward(module, x, **keywords)
    result, first = module.base_layer(x), module.lora_A[name]
    middle = first(module.lora_dropout[name](x.to(computed_in(first.weight)))) * module.scaling[name]
    return module.lora_B[name](middle, onto=result)


def _onto(module: nn.Linear, x: Tensor, onto: Tensor | None = None) -> Tensor:
    if onto is None:
        return F.linear(x, module.weight)
    if onto.dtype != computed_in(module.weight):
        return (onto + F.linear(x, module.weight)).to(onto.dtype)
    # Autograd lays the weight's gradient out as the weight is. This way round it takes a CPU a tenth of the time.
    weight = module.weight.T.contiguous()
    return torch.addmm(onto.flatten(0, -2), x.flatten(0, -2), weight).view(onto.shape)
