"""Every kernel compiles through the real launch code, into machine code that passes the audit."""

import itertools
import os

import pytest
import torch

from tests.support.calls import ONE_CLASS
from tests.triton import offline
from tests.triton.faults import LaidOut, Planted
from tests.triton.layouts import ReplicatedTile
from tests.triton.workloads import KERNELS, SHAPES, Shape, Workload
from uqkernels.runtime.declaration import OPS

pytestmark = pytest.mark.slow

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ALIGNED = ("wide", "medium")
# They read partial sums, a few numbers for each program of the launch before.
FINISHING = ("write_total", "fisher8_loss_forward")
# test_schedules.py compiles these for sm_90.
TUNED = (
    "dirichlet_kl",
    "entropy",
    "evidential_loss",
    "js_divergence",
    "kl_divergence",
    "token_scores",
    "uncertainty_decomposition",
)
# A tile that ends up whole in every thread takes several times as many.
MOST_INSTRUCTIONS = 10_000


def findings(code, aligned):
    has_vectors = aligned and not code.name.startswith((*FINISHING, ONE_CLASS))
    checks = {
        "spills": code.spills,
        "float64": code.float64,
        "narrow loads": has_vectors and not code.wide_loads,
        "bloated": code.instructions > MOST_INSTRUCTIONS,
    }
    return [name for name, failed in checks.items() if failed]


def variants():
    """Each kernel once for each target, taking turns at the shapes, types and options."""
    if os.environ.get("UQKERNELS_TEST_FULL_AUDIT"):
        yield from itertools.product(offline.TARGETS, KERNELS, SHAPES, DTYPES[:2], (False, True))
        return
    others = [name for name in SHAPES if name not in ALIGNED]
    # These two are slow to compile and share most of their code, so they share the targets too.
    yield "sm_90", "soft_evidential_loss", "wide", torch.float32, False
    yield "sm_80", "soft_mixture_loss", "strided", torch.float32, True
    yield "gfx942", "soft_evidential_loss", "narrow", torch.bfloat16, True
    for i, kernel in enumerate(
        name for name in KERNELS if not name.startswith("soft_") and "stacked" not in name
    ):
        if kernel not in TUNED:
            yield "sm_90", kernel, "wide", DTYPES[i % 3], False
        yield "sm_80", kernel, others[i % len(others)], DTYPES[(i + 1) % 3], True
        yield "gfx942", kernel, ("medium", "strided", "wide")[i % 3], DTYPES[i // 3 % 3], i % 3 == 1


def test_the_workloads_cover_every_kernel():
    assert {name.partition(":")[0] for name in KERNELS} == set(OPS)


@pytest.mark.parametrize(("target", "kernel", "shape", "dtype", "loaded"), list(variants()), ids=str)
def test_machine_code(in_compiler, target, kernel, shape, dtype, loaded):
    launched = in_compiler(offline.compiled, target, Workload(kernel, SHAPES[shape], dtype, loaded))
    assert any(code.name == f"{kernel.partition(':')[0].removeprefix('soft_')}_forward" for code in launched)
    for code in launched:
        assert not findings(code, aligned=shape in ALIGNED and not loaded), code


def test_machine_code_of_a_centered_loss(in_compiler):
    workload = Workload("evidential_loss", SHAPES["wide"], torch.bfloat16, center=True)
    launched = in_compiler(offline.compiled, "sm_90", workload)
    assert any(code.name == "evidential_loss_backward" for code in launched)
    for code in launched:
        assert not findings(code, aligned=True), code


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [("none", []), ("float64", ["float64"]), ("strided", ["narrow loads"]), ("spill", ["spills"])],
)
def test_the_audit_finds_planted_faults(in_compiler, target, fault, expected):
    (code,) = in_compiler(offline.compiled, target, Planted(fault))
    assert findings(code, aligned=True) == expected
    assert "bloated" in findings(code._replace(instructions=code.instructions * 1000), aligned=True)


def test_the_audit_refuses_a_replicated_tile(in_compiler):
    assert in_compiler(offline.compiled, "sm_90", LaidOut(down=1, along=32))
    with pytest.raises(ReplicatedTile, match="each of 32 threads holds 128 of"):
        in_compiler(offline.compiled, "sm_90", LaidOut(down=32, along=1))


@pytest.mark.parametrize("target", ["sm_90", "gfx942", "gfx1100"])
def test_a_program_has_the_same_threads_whatever_the_width_of_a_warp(in_compiler, target):
    launched = in_compiler(offline.compiled, target, Workload("entropy", Shape(70, 1, 10)))
    assert [code.threads for code in launched] == [128, 128]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_no_batch_size_or_scalar_compiles_anew(in_compiler, target, kernel):
    def keys(rows, classes, scalar, **fields):
        return in_compiler(
            offline.keys, target, Workload(kernel, Shape(rows, 3, classes), scalar=scalar, **fields)
        )

    first = keys(1, 16, 1.0)
    for rows, scalar in [(2, 0.5), (16, 1.0), (17, 1e-3), (4099, 1.5)]:
        assert keys(rows, 16, scalar) == first
    assert keys(1, 16, 1.0, dtype=torch.float16) != first
    # Wide loads need a multiple of 8 points, so a pointwise kernel has a second variant for other counts.
    variants = {tuple(keys(rows, 3, 1.0)) for rows in (1, 2, 3, 4, 8, 16, 17, 4099)}
    assert len(variants) == (2 if OPS[kernel.partition(":")[0]].pointwise else 1)
