"""No op is missing from the registry, or from any table that tests, audits or times the ops."""

import inspect
from pathlib import Path

import pytest
import torch

import uqkernels as uq
from bench import workloads
from tests.support import families
from tests.support.backends import BY_ID, activated
from tests.support.calls import CALLS, logits
from tests.triton.workloads import KERNELS
from uqkernels.runtime.declaration import OPS

ROOT = Path(__file__).parents[1]
FUNCTIONS = [
    name
    for name, value in vars(uq).items()
    if inspect.isfunction(value) and value.__module__.startswith("uqkernels.ops")
]
WITHOUT_KERNEL = {"gaussian_decomposition"}
# A new op gets a workload, or has to be listed here.
NOT_BENCHMARKED = {
    "dirichlet_pair_kl",
    "fisher_precondition",
    "fisher_proxy",
    "mixture_target_kl",
    "soft_mixture_loss",
}
BENCHMARKED_APART = {"streaming_update", "sigmoid_streaming_update"}  # by bench/streaming.py


def ops_launched_by(*steps):
    with activated(BY_ID["cpu-baseline"]) as launched:
        for step in steps:
            step()
    return {call.op.name for call in launched}


def test_every_op_and_public_function_has_an_entry():
    entries = {name.removeprefix("plain_").removeprefix("centered_") for name in CALLS}
    assert entries == {*OPS, *FUNCTIONS} - WITHOUT_KERNEL


@pytest.mark.parametrize("name", OPS)
def test_an_entry_launches_the_op_that_it_is_named_for(name):
    assert ops_launched_by(lambda: CALLS[name](logits(2, 3, 4))) == {name}


# The ops that are no family's, and the files that draw their cases.
DRAWN_APART = {
    "test_fisher": ("fisher_precondition", "fisher8_loss", "gaussian_nll"),
    "test_regression": ("evidential_regression_loss", "evidential_regression_uncertainty"),
    "test_sigmoid": ("sigmoid_entropy", "sigmoid_decomposition"),
    "test_streaming": ("streaming_update", "sigmoid_streaming_update"),
}


def test_every_op_is_held_to_error_bounds():
    assert all((ROOT / f"tests/ops/{file}.py").exists() for file in DRAWN_APART)
    drawn = {family.__name__ for family in families.ALL}.union(*DRAWN_APART.values())
    assert set(OPS) - drawn == set()


def test_every_function_is_checked_against_mpmath_and_is_in_the_manual():
    checks = (ROOT / "tests/reference/test_against_mpmath.py").read_text()
    manual = (ROOT / "docs/ops.md").read_text()
    assert [name for name in FUNCTIONS if name in OPS and f"uq.{name}" not in checks] == []
    assert [name for name in FUNCTIONS if f"### `{name}`" not in manual] == []


def test_the_audit_of_compiled_triton_has_every_op():
    assert {name.partition(":")[0] for name in KERNELS} == set(OPS)


def test_the_benchmark_has_every_op_but_the_listed_ones():
    def step(workload):
        return lambda: workload.fused(*workloads.make_inputs(workload, workload.small, "cpu", torch.float32))

    timed = [
        x
        for x in (*workloads.WORKLOADS, *workloads.VARIATIONS)
        if x.variation in ("", "soft labels", "`sigmoid=True`")
    ]
    assert set(OPS) - ops_launched_by(*map(step, timed)) == NOT_BENCHMARKED | BENCHMARKED_APART
