"""Tests the behaviour of the private parts of torch and DeepSpeed that we rely on."""

import deepspeed
import torch
from torch.utils.checkpoint import checkpoint


def test_the_graph_task_tells_a_recomputation_from_the_first_pass():
    for reentrant in (True, False):
        seen = []

        def square(x, seen=seen):
            seen.append(torch._C._current_graph_task_id() != -1)
            return x * x

        checkpoint(square, torch.ones(1, requires_grad=True), use_reentrant=reentrant).backward()
        assert seen == [False, True]


def test_autograd_can_be_switched_back_on_inside_an_operator():
    @torch.library.custom_op("swift_ext_tests::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        with (
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
            torch.enable_grad(),
        ):
            x = x.detach().requires_grad_()
            return torch.autograd.grad(x * x, x)[0]

    assert slope(torch.tensor(3.0)) == 6


def test_the_flash_operator_takes_the_arguments_that_we_pass_by_position():
    arguments = [each.name for each in torch.ops.aten._flash_attention_forward.default._schema.arguments]
    borders = ["cum_seq_q", "cum_seq_k", "max_q", "max_k"]
    assert arguments[:11] == ["query", "key", "value", *borders, "dropout_p", "is_causal", "return_debug_mask", "scale"]


def test_a_write_raises_a_parameters_version():
    parameter = torch.nn.Parameter(torch.zeros(1))
    before = parameter._version
    with torch.no_grad():
        parameter += 1
    assert parameter._version > before


def test_a_cast_of_a_model_goes_through_each_modules_apply():
    class Watched(torch.nn.Module):
        calls = 0

        def _apply(self, fn, recurse=True):
            self.calls += 1
            return super()._apply(fn, recurse)

    assert torch.nn.Sequential(Watched()).bfloat16()[0].calls == 1


def test_deepspeed_lists_the_operator_that_we_switch_off_on_a_cpu():
    assert torch.cuda.is_available() or "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__
