"""The launchers' cache under threads and forks, and scalars that are left on the host."""

import warnings
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support.calls import (
    CALLS,
    logits,
    outputs_and_gradient,
    tensors_of,
)
from tests.support.concurrency import in_forked_worker, in_threads
from uqkernels.runtime import launcher
from uqkernels.runtime.declaration import OPS

Z = logits(6, 3, 5)


def test_threads_share_launchers_but_neither_memory_nor_their_backend():
    def on(backend, z):
        with uq.use_backend(backend):
            return [outputs_and_gradient(call, z) for call in CALLS.values()]

    z = logits(301, 3, 37)  # a shape of its own, so that the threads also race to make the launchers
    jobs = [("cpu", z), ("cpu", -z), ("cpu", z / 2), ("reference", Z)]
    assert_close(in_threads(on, jobs), [on(*job) for job in jobs], rtol=0, atol=0)


def test_a_forked_worker_runs_the_ops_after_openmp_has():
    """Forward only: torch itself may refuse a backward pass after a fork."""
    z = logits(2048, 3, 37)
    results = in_forked_worker(lambda: [tensors_of(call(z)) for call in CALLS.values()])
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_full_cache_starts_again(monkeypatch):
    for name, value in {"cache": {}, "CACHE_CAPACITY": 4}.items():
        monkeypatch.setattr(launcher, name, value)
    for rows in range(1, 7):
        uq.entropy(logits(rows, 3))
    assert [len(cached.output_models[0]) for (cached,) in launcher.cache.values()] == [5, 6]


@pytest.mark.parametrize("is_capturing", [False, True])
def test_a_cpu_scalar_that_a_cuda_graph_would_freeze_gets_a_warning(is_capturing):
    """The meta device stands in for a GPU, and the backend only records."""
    backend, z = mock.Mock(), torch.empty(4, 5, device="meta")
    launch = backend.prepare.return_value
    launch.return_value = False
    with mock.patch("torch.cuda.is_current_stream_capturing", return_value=False) as capturing:
        entropy = launcher.Launcher(OPS["entropy"], (z, torch.tensor(1.0)), (-1,), backend)
        capturing.return_value = is_capturing
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            entropy.forward((z, torch.tensor(2.5)))
    assert launch.call_args.args[0][1] == 2.5
    assert ["temperature is a CPU tensor" in str(x.message) for x in caught] == [True] * is_capturing


def test_calls_that_share_buffers_keep_their_own_statistics():
    """More graphs are alive than there are spare buffers, and calls without a graph run in between."""
    inputs = [(Z * scale).requires_grad_() for scale in range(1, 13)]
    wanted = [outputs_and_gradient(uq.entropy, z)[1] for z in inputs]
    totals = [uq.entropy(z).sum() for z in inputs]
    for retain_graph in (True, False):
        for z, total, gradient in zip(inputs, totals, wanted, strict=True):
            uq.entropy(-Z)
            assert torch.equal(torch.autograd.grad(total, z, retain_graph=retain_graph)[0], gradient)
    assert launcher._spare_stats
