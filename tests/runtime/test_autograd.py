"""Checkpointing, hooks and loss scaling around an op, and its second derivatives."""

import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import uqkernels as uq
from tests.support.backends import BY_ID, activated
from tests.support.calls import (
    every_differentiable_call,
    logits,
    outputs_and_gradient,
    tensors_of,
    total_of,
)

Z = logits(6, 3, 5)


def test_batched_upstream_gradients():
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(uq.entropy, Z, vectorize=True), jacobian(uq.entropy, Z))


@every_differentiable_call
@pytest.mark.parametrize(("first", "second"), [("cpu", "reference"), ("reference", "cpu")])
def test_checkpointing_may_recompute_on_another_backend(call, first, second):
    z = Z.clone().requires_grad_()
    with uq.use_backend(first):
        wanted = outputs_and_gradient(call, Z)[1]
        total = checkpoint(lambda z: total_of(call(z)), z, use_reentrant=False)
    with uq.use_backend(second):
        assert_close(torch.autograd.grad(total, z)[0], wanted, rtol=0, atol=0)


@every_differentiable_call
def test_reentrant_checkpointing(call):
    z = Z.clone().requires_grad_()
    checkpoint(lambda z: total_of(call(z)), z, use_reentrant=True).backward()
    assert_close(z.grad, outputs_and_gradient(call, Z)[1], rtol=0, atol=0)


@every_differentiable_call
def test_a_grad_scaler_skips_an_overflow_and_is_otherwise_invisible(call):
    def step(scale):
        z = Z.clone().requires_grad_()
        scaler, optimizer = torch.amp.GradScaler("cpu", scale), torch.optim.SGD([z], lr=1)
        with torch.autocast("cpu", torch.float16):
            total = total_of(call(z @ torch.eye(5)))
        scaler.scale(total).backward()
        scaler.step(optimizer)
        return Z - z.detach()

    assert_close(step(16.0), outputs_and_gradient(call, Z.half())[1].float(), rtol=1e-2, atol=1e-2)
    assert not step(2.0**40).any()


def test_a_kept_loss_does_not_keep_the_saved_statistics():
    """Of more rows than fit into the buffers that small calls share."""
    loss = uq.evidential_loss(logits(600, 5).requires_grad_(), torch.arange(600) % 5)
    saved = weakref.ref(loss.grad_fn.state[1])
    loss.backward()
    assert saved() is None


@every_differentiable_call
def test_a_saved_tensor_hook_may_change_the_strides(backend, call):
    """As offloading to pinned memory does."""
    z = logits(7, 3, 6, device=backend.device).transpose(0, 2)[:-1]
    wanted = outputs_and_gradient(call, z)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        assert_close(outputs_and_gradient(call, z), wanted)


@pytest.mark.parametrize("other", [logits(2, 6), logits(4, 6).half()])
def test_a_parameter_swapped_before_the_backward_pass_is_not_read(other):
    z = torch.nn.Parameter(logits(4, 6))
    with uq.use_backend("cpu"):
        total = uq.entropy(z).sum()
    z.data = other
    with pytest.raises(RuntimeError, match="logits changed from"):
        total.backward()


def test_an_upstream_gradient_that_is_a_lazy_zero(backend):
    z = logits(4, 6, device=backend.device).requires_grad_()
    assert not torch.autograd.grad(uq.entropy(z).sgn().sum(), z)[0].any()


def _penalty_gradient(call, z):
    """The loss is not linear in the outputs, so the upstream gradients depend on z too."""
    z = z.detach().requires_grad_()
    loss = sum(x.square().sum() for x in tensors_of(call(z)) if x.requires_grad)
    (gradient,) = torch.autograd.grad(loss, z, create_graph=True)
    return gradient, torch.autograd.grad((gradient * z.detach().cos()).sum(), z)[0]


@every_differentiable_call
def test_the_second_derivative_is_the_references(backend, call):
    with uq.use_backend("reference"):
        wanted = _penalty_gradient(call, Z.double())
    found = _penalty_gradient(call, Z.to(backend.device))
    for x, exact in zip(found, wanted, strict=True):
        assert (x.cpu() - exact).norm() <= 1e-4 * exact.norm()


@every_differentiable_call
def test_the_first_derivative_stays_fused_under_create_graph(call):
    z = Z.clone().requires_grad_()
    with activated(BY_ID["cpu-baseline"]) as launched:
        wanted = outputs_and_gradient(call, Z)[1]
        (gradient,) = torch.autograd.grad(total_of(call(z)), z, create_graph=True)
    assert [bool(each.gradients) for each in launched] == [False, True] * 2
    assert torch.equal(gradient, wanted)


def test_a_hessian_with_respect_to_two_inputs_and_a_third_derivative():
    def loss(z, prior):
        return uq.evidential_loss(z, torch.tensor([0, -100, 2]), prior=prior, data_term="digamma")

    def derivatives(z, prior):
        hessian = torch.autograd.functional.hessian(loss, (z, prior), create_graph=True)
        return hessian, torch.autograd.grad(hessian[0][1].square().sum(), (z, prior))

    inputs = (Z[0].clone().requires_grad_(), torch.tensor(0.7, requires_grad=True))
    with uq.use_backend("cpu"):
        found = derivatives(*inputs)
    assert_close(found, derivatives(*(x.double() for x in inputs)), check_dtype=False, rtol=1e-4, atol=1e-6)


def test_a_gradient_penalty_with_one_tensor_on_both_sides():
    def call(z):
        return uq.dirichlet_kl(z, z) + uq.js_divergence(z, z.flip(0), reduction="none")

    assert_close(
        _penalty_gradient(call, Z.exp()),
        _penalty_gradient(call, Z.exp().double()),
        check_dtype=False,
        rtol=1e-4,
        atol=1e-5,
    )


def test_an_exported_program_has_second_derivatives():
    program = torch.export.export(uq.nn.DirichletKL(), (Z.exp(),)).module()
    assert_close(_penalty_gradient(program, Z.exp()), _penalty_gradient(uq.dirichlet_kl, Z.exp()))
