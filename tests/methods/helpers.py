"""Helpers for the tests of GEM and ETN."""

import io

import torch


def batches(x, y, size=50):
    return list(zip(x.split(size), y.split(size), strict=True))


def reloaded(model, fresh):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    return fresh


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_gradients(model, loss, expected_loss):
    parameters = list(model.parameters())
    actual, expected = (
        torch.autograd.grad(value, parameters, materialize_grads=True) for value in (loss, expected_loss)
    )
    for gradient, reference in zip(actual, expected, strict=True):
        assert (gradient - reference).norm() <= 1e-3 * reference.norm() + 1e-6
