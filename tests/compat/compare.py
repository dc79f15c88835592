import inspect
import sys

import pytest
import torch
from torch.testing import assert_close

needs_torch_uncertainty = pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="torch-uncertainty 0.13 does not install on Python 3.14"
)


def value_and_gradients(call, *inputs):
    """With a different upstream gradient for each element of the value."""
    inputs = [x.detach().requires_grad_() if _floating(x) else x for x in inputs]
    value = call(*inputs)
    value.backward(torch.linspace(0.5, 2, value.numel()).view(value.shape).to(value.dtype))
    return [value.detach(), *(x.grad for x in inputs if _floating(x))]


def assert_same_as_peer(ours, theirs, *inputs, rtol=2e-5, atol=2e-6):
    """The peer runs in float64, so that its own rounding does not set the tolerance."""
    wanted = value_and_gradients(theirs, *(x.double() if _floating(x) else x for x in inputs))
    assert_close(value_and_gradients(ours, *inputs), wanted, rtol=rtol, atol=atol, check_dtype=False)


def arguments(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def _floating(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()
