"""A plugin for the tests. accelerate turns FSDP on only for GPUs, though FSDP2 itself also runs over gloo."""

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType


def start(state, *arguments, original=AcceleratorState.__init__, fsdp_plugin=None, **keywords):
    original(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
    if fsdp_plugin is not None and state.distributed_type == DistributedType.MULTI_CPU:
        state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin


AcceleratorState.__init__ = start
