"""An audit of the machine code that the build ships, and proof that each of its checks can fail."""

import importlib.util
import itertools
import math
import os
import subprocess

import pytest

from bench import paths, roofline, sass
from tests.support.calls import ONE_CLASS
from tools import native_build
from uqkernels.runtime.declaration import OPS

NVCC = native_build.find_nvcc()
pytestmark = [pytest.mark.slow, pytest.mark.skipif(NVCC is None, reason="needs nvcc")]


def faults(kernel, aligned):
    found = set()
    if kernel.stack_bytes or kernel.local_bytes or any(i.is_local_memory for i in kernel.instructions):
        found.add("stack or spills")
    if any(i.is_float64 for i in kernel.instructions):
        found.add("float64")
    if any(
        i.mnemonic in ("ATOM", "ATOMG", "ATOMS", "RED", "REDG") and "F32" in i.opcode
        for i in kernel.instructions
    ):
        found.add("a floating-point atomic")
    if aligned and not any(i.is_wide_global_load for loop in kernel.loops for i in loop.instructions):
        found.add("no wide loads")
    return found


def in_cpp(name):
    return name.title().replace("_", "")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_is_clean(architecture):
    kernels = {roofline.variant_of(kernel): kernel for kernel in roofline.shipped(architecture)}
    passes = sum(1 + op.differentiable for op in OPS.values())
    # Three accesses for any dtype, three more for each of three dtypes, and the kernel that ends a reduction.
    assert len(kernels) == 3 * passes + 9 * 2 * len(roofline.OPS) + 1
    aligned = {v for v in kernels if v and v.access != "strided4" and v.op != in_cpp(ONE_CLASS)}
    assert {v: found for v, kernel in kernels.items() if (found := faults(kernel, v in aligned))} == {}
    streamed = set(map(in_cpp, roofline.OPS))
    assert {v: k.registers for v, k in kernels.items() if v and v.op in streamed and k.registers > 128} == {}


def test_the_default_build_has_code_for_every_generation():
    if os.environ.get("TORCH_CUDA_ARCH_LIST"):
        pytest.skip("this is not the default build")
    built = sass.architectures(importlib.util.find_spec("uqkernels._cuda").origin)
    known = subprocess.check_output([NVCC, "--list-gpu-code"], text=True).split()
    assert built == {"sm_75", "sm_80", "sm_90", "sm_100", "sm_120"} & set(known)


MOST_PASSES = {"js_divergence": 4, "kl_divergence": 4, "uncertainty_decomposition": 4}
MOST_BFLOAT16_INSTRUCTIONS = {"evidential_loss": 75, "dirichlet_kl": 75, "js_divergence": 120}


def test_the_pipelined_kernels_are_built_for_bandwidth():
    """One test, since reading the machine code takes most of its time."""
    for name, case in itertools.product(roofline.OPS, roofline.CASES):
        passes, what = roofline.model(name, case), f"{name} at {case}"
        # A warp copies 33 pieces of an unaligned row for 32, and finds the last in the cache the second time.
        overlap = 33 / 32 if case.classes == 50257 else 1
        assert 3 <= sum(one.passes for one in passes) <= MOST_PASSES.get(name, 3) * overlap, what
        assert min(one.bytes_in_flight for one in passes) >= 32 << 10, what
        if case.classes == 128256:
            instructions = sum(one.sweep_instructions for one in passes)
            assert 15 < instructions <= MOST_BFLOAT16_INSTRUCTIONS.get(name, math.inf), what

    for kernel in roofline.shipped():
        variant = roofline.variant_of(kernel)
        if variant is None or variant.dtype is None:
            continue
        sweeps = [paths.usual_path(kernel, sweep, lambda _: 1) for sweep in paths.usual_sweeps(kernel)]
        has_two_sides = variant.op in ("JsDivergence", "KlDivergence")
        compares = has_two_sides or variant.op == "UncertaintyDecomposition"
        assert len(sweeps) == (2 if compares and not variant.backward else 1)
        for step in sweeps:
            assert not {"BAR", "SHFL", "LD", "ST"} & {i.mnemonic for i in step}, variant
            assert all(i.is_wide_global_load for i in step if i.mnemonic == "LDGSTS"), variant
            if variant.op == "UncertaintyDecomposition":
                continue  # it finds each member's address and statistics anew
            assert not [i for i in step if i.mnemonic == "LDG" or i.opcode.startswith("IMAD.WIDE")], variant
            logits = (4 if variant.dtype == "float32" else 8) * (2 if has_two_sides else 1)
            # An online sweep has one more for each member, to rescale its sums.
            assert sum(i.opcode == "MUFU.EX2" for i in step) <= logits + 2, variant


PLANTED = """
#define KERNEL(name, body) extern "C" __global__ void name(float4* x, float* y, int n) { \\
  float sum = 0; _Pragma("unroll 1") for (int i = threadIdx.x; i < n; i += 32) { body; } *y = sum; }
KERNEL(clean, float4 v = x[i]; sum += v.x * v.y + v.z * v.w)
KERNEL(stack, float4 v = x[i]; volatile float a[64]; a[i & 63] = v.x * v.y + v.z * v.w; sum += a[n & 63])
KERNEL(wide, float4 v = x[i]; sum += 0.1 * v.x * v.y + v.z * v.w)
KERNEL(atomic, float4 v = x[i]; atomicAdd(y + 99, v.x * v.y + v.z * v.w))
KERNEL(narrow, sum += y[i])
"""


def test_planted_faults_are_found(tmp_path):
    (tmp_path / "planted.cu").write_text(PLANTED)
    subprocess.run([NVCC, "-arch=sm_90", "-cubin", "planted.cu"], cwd=tmp_path, check=True)
    assert {k.name: faults(k, aligned=True) for k in sass.read(tmp_path / "planted.cubin")} == {
        "clean": set(),
        "stack": {"stack or spills"},
        "wide": {"float64"},
        "atomic": {"a floating-point atomic"},
        "narrow": {"no wide loads"},
    }


MARKED = """
extern "C" __global__ void marked(float* x, int n) {
  _Pragma("unroll 1") for (int i = threadIdx.x; i < n; i += 32) {
    float v = x[i];
    if (v > 1) { asm volatile(MARK); _Pragma("unroll") for (int j = 0; j < 50; ++j) v = v * v + 3; }
    x[i] = v;
  }
}
"""


@pytest.mark.parametrize(("mark", "counted"), [("pmevent 0;", False), ("", True)])
def test_only_a_marked_branch_is_left_out_of_a_count(tmp_path, mark, counted):
    (tmp_path / "marked.cu").write_text(MARKED.replace("MARK", f'"{mark}"'))
    subprocess.run([NVCC, "-arch=sm_90", "-cubin", "marked.cu"], cwd=tmp_path, check=True)
    (kernel,) = sass.read(tmp_path / "marked.cubin")
    (loop,) = kernel.loops
    assert (paths.usual_path(kernel, loop, lambda _: 1).total() > 50) == counted
