"""Usual layouts are read in place, any other gives the same answer, and offsets have 64 bits."""

import mmap

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support.backends import REFERENCE
from tests.support.calls import every_call, logits, outputs_and_gradient, total_of
from tests.support.mistakes import dropped_gradients


def _segmentation(z):
    return uq.evidential_loss(z, torch.zeros(4, 8, 8, dtype=torch.int64, device=z.device), dim=1)


IN_PLACE = {
    "classes in the middle": ((4, 19, 8, 8), lambda z: z, _segmentation),
    "channels last": ((4, 19, 8, 8), lambda z: z.to(memory_format=torch.channels_last), _segmentation),
    "members first": ((3, 50, 40), lambda z: z, lambda z: uq.uncertainty_decomposition(z, member_dim=0)),
    "all but the last token": ((4, 9, 300), lambda z: z[:, :-1], uq.entropy),
    "transposed": ((300, 40), lambda z: z.T, uq.entropy),
    "three runs of rows": (
        (3, 2, 4, 30, 5),
        lambda z: z,
        lambda z: uq.mixture_uncertainty(z, member_dim=1, dim=3),
    ),
    "an output axis": ((5, 2, 300), lambda z: z, lambda z: uq.fisher8_loss(z, z, z, output_dim=1)),
}


@dropped_gradients
@pytest.mark.parametrize(("shape", "arrange", "call"), IN_PLACE.values(), ids=IN_PLACE)
def test_usual_layouts_are_not_copied(backend, shape, arrange, call, monkeypatch):
    if backend is REFERENCE:
        pytest.skip("the reference copies to float64")
    z = arrange(logits(*shape, device=backend.device)).requires_grad_()
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda *args: pytest.fail("a copy was made"))
    assert torch.autograd.grad(total_of(call(z)), z)[0].isfinite().all()


def test_an_op_allocates_only_a_few_numbers_a_row_beyond_the_gradient():
    z, target = logits(64, 3, 4000).requires_grad_(), torch.zeros(64, dtype=torch.int64)
    for call in (
        lambda: uq.mixture_loss(z, None, target, member_dim=1),
        lambda: uq.mixture_uncertainty(z, member_dim=1),
        lambda: uq.uncertainty_decomposition(z, member_dim=1),
    ):
        with uq.use_backend("cpu"), torch.profiler.profile(profile_memory=True) as profile:
            torch.autograd.grad(total_of(call()), z)
        allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
        assert z.nbytes <= allocated <= z.nbytes + 64 * 50 * 4


@every_call
def test_strides_with_nothing_in_common(backend, call):
    z = logits(3, 3, 3, 3, 3, 3, 6, device=backend.device)[:2, :2, :2, :2, :2, :, :5]
    assert_close(outputs_and_gradient(call, z), outputs_and_gradient(call, z.contiguous()))


@pytest.mark.memory_hungry
@every_call
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_32_bits(backend, call, axis):
    compact = logits(3, 3, 8, dtype=torch.bfloat16, device=backend.device)
    strides = list(compact.stride())
    strides[axis] = 2**31 // (compact.shape[axis] - 1) // 8 * 8 + 80
    size = sum((n - 1) * stride for n, stride in zip(compact.shape, strides, strict=True)) + 1
    if backend.device == "cpu":
        storage = torch.frombuffer(mmap.mmap(-1, 2 * size), dtype=torch.bfloat16)  # pages are never touched
    else:
        storage = torch.empty(size, dtype=torch.bfloat16, device=backend.device)
    spread = storage.as_strided(compact.shape, strides).copy_(compact)
    assert_close(
        outputs_and_gradient(call, spread), outputs_and_gradient(call, compact), rtol=0.02, atol=1e-4
    )


@every_call
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_classes_a_whole_number_of_pages_apart(call, dtype):
    """As in images; 1,900 rows fill no whole number of tiles or registers."""
    z = logits(2, 3, 7, 2048, dtype=dtype)[..., :1900].permute(0, 3, 1, 2)
    planes = logits(2, 3, 7, 2048, dtype=dtype).permute(0, 3, 1, 2)
    for x in (z, planes):
        tolerance = {"rtol": max(1e-4, 4 * torch.finfo(dtype).eps), "atol": max(1e-4, torch.finfo(dtype).eps)}
        with uq.use_backend("cpu"):
            assert_close(
                outputs_and_gradient(call, x), outputs_and_gradient(call, x.contiguous()), **tolerance
            )


def test_a_lazily_negated_view(backend):
    z = logits(4, 6, device=backend.device)
    assert_close(uq.entropy(torch.complex(z, z).conj().imag), uq.entropy(-z))


@pytest.mark.parametrize("threads", [1, 2, 3, 5])
@pytest.mark.parametrize("shape", [(1, 3, 100_003), (3, 3, 40_000), (700, 3, 33)])
@every_call
def test_any_number_of_threads(call, shape, threads):
    z, previous = logits(*shape), torch.get_num_threads()
    with uq.use_backend("cpu"):
        try:
            torch.set_num_threads(1)
            wanted, wanted_gradient = outputs_and_gradient(call, z)
            torch.set_num_threads(threads)
            outputs, gradient = outputs_and_gradient(call, z)
        finally:
            torch.set_num_threads(previous)
    assert_close(outputs, wanted)
    assert (
        torch.as_tensor(gradient - wanted_gradient).float().norm()
        <= 1e-4 * torch.as_tensor(wanted_gradient).float().norm()
    )
