"""The light ops' sweeps are built for bandwidth, going by their sm_90 machine code."""

import pytest
import torch

from tests.triton import offline
from tests.triton.faults import Planted
from tests.triton.test_compiled import findings
from tests.triton.workloads import Shape, Workload

pytestmark = pytest.mark.slow

# For each, the most instructions a bfloat16 class, forward plus backward. A divergence has two logits.
BUDGETS = {
    "dirichlet_kl": 75,
    "entropy": 25,
    "evidential_loss": 75,
    "js_divergence": 120,
    "kl_divergence": 100,
    "token_scores": 40,
    "uncertainty_decomposition:stacked": 75,
}
UNALIGNED = Shape(8, 4, 50_257)
PLANES = Shape(2, 4, 19, 4096)


def resident_threads(code):
    """On an SM of 65,536 registers, which it hands out eight to a thread, and 2,048 threads."""
    programs = 65_536 // (-(-code.registers // 8) * 8 * code.threads)
    return min(programs * code.threads, 2048)


def default_sweeps(code):
    """A loss has a sweep for each case of its KL. Its defaults take the shorter of the two with a KL."""
    if not code.name.startswith("evidential_loss"):
        return code.sweeps
    _, *with_kl = sorted(code.sweeps, key=lambda sweep: sweep.instructions / sweep.bytes_loaded)
    assert len(with_kl) == 2
    return with_kl[:1]


def shortcomings(code):
    assert code.sweeps, "it has no loop"
    in_flight = min(sweep.bytes_in_flight for sweep in default_sweeps(code)) * resident_threads(code)
    checks = {
        "registers": code.registers > 128,
        "exchanges": any(sweep.exchanges for sweep in code.sweeps),
        "few loads in flight": in_flight < 32 * 1024,
        # One a load or store is how the assembler adds a 64-bit offset; the other one is the step's.
        "address arithmetic": any(sweep.integer_multiplies > sweep.accesses + 1 for sweep in code.sweeps),
        "generic loads": any(sweep.generic_loads for sweep in code.sweeps),
    }
    return [name for name, failed in checks.items() if failed]


def both_passes(in_compiler, workload):
    launched = in_compiler(offline.compiled, "sm_90", workload)
    forward, backward = (code for code in launched if code.name != "write_total")
    return forward, backward


@pytest.mark.parametrize("kernel", BUDGETS)
def test_unaligned_rows(in_compiler, kernel):
    instructions = 0
    for code in both_passes(in_compiler, Workload(kernel, UNALIGNED, torch.bfloat16)):
        assert not shortcomings(code) + findings(code, aligned=True), code
        assert all(sweep.narrowest_access == 16 for sweep in code.sweeps), code
        class_bytes = 4 if kernel.endswith("_divergence") else 2
        instructions += sum(s.instructions * class_bytes / s.bytes_loaded for s in default_sweeps(code))
    assert instructions <= BUDGETS[kernel]


@pytest.mark.parametrize("kernel", BUDGETS)
def test_strided_rows(in_compiler, kernel):
    for code in both_passes(in_compiler, Workload(kernel, PLANES)):
        assert not shortcomings(code) + findings(code, aligned=False), code


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("reduces", "exchanges"), ("none", "few loads in flight"), ("multiplies", "address arithmetic")],
)
def test_the_checks_find_planted_faults(in_compiler, fault, expected):
    (code,) = in_compiler(offline.compiled, "sm_90", Planted(fault))
    assert expected in shortcomings(code._replace(registers=128))
    assert ("exchanges" in shortcomings(code)) == (fault == "reduces")
