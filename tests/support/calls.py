"""The registry's call of every op, for the tests that apply to all of them alike."""

import pytest
import torch

from uqkernels.registry import CALLS, tensors_of
from uqkernels.runtime.declaration import OPS

WITHOUT_GRADIENT = tuple(name for name, op in OPS.items() if not op.differentiable)
# A row is one number of each member, so there is no vector to load and no row to split.
ONE_CLASS = "sigmoid_decomposition"

every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
_differentiable = {name: call for name, call in CALLS.items() if name not in WITHOUT_GRADIENT}
every_differentiable_call = pytest.mark.parametrize("call", _differentiable.values(), ids=_differentiable)


def total_of(result):
    return sum(x.sum() for x in tensors_of(result) if x.is_floating_point())


def outputs_and_gradient(call, z):
    z = z.detach().requires_grad_()
    result = call(z)
    total = total_of(result)
    gradient = torch.autograd.grad(total, z)[0] if total.requires_grad else 0
    return [x.detach() for x in tensors_of(result)], gradient


def logits(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
