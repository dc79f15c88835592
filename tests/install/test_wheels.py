"""The wheels of `make wheel`, installed as a user with no compiler would."""

import re
import sys
import time

import pytest

from tests.install.environments import TORCH_OF, manylinux_wheel, program, run
from tools.native_build import ROOT

# Prints the OpenMP libraries in the process, and the threads that our op adds to those of torch's pool.
OPENMP = """
import os, re, torch, uqkernels
torch.set_num_threads(3)
logits = torch.ones(4096, 1000).softmax(-1)
before = len(os.listdir("/proc/self/task"))
with uqkernels.use_backend("cpu"):
    uqkernels.entropy(logits)
print(*set(re.findall(r"/\\S+/lib[gi]?omp\\S*", open("/proc/self/maps").read())))
print(len(os.listdir("/proc/self/task")) - before)
"""


@pytest.mark.parametrize("python", TORCH_OF, ids=lambda python: f"python{python}-torch{TORCH_OF[python]}")
def test_the_doctor_and_the_demo_run_on_the_native_kernels(new_environment, python):
    wheel = manylinux_wheel(python)
    assert "-manylinux_" in wheel.name
    environment = new_environment(python).with_torch().without_a_compiler()
    start = time.perf_counter()
    environment.install("--no-index", wheel)
    print(f"{wheel.name} installed in {time.perf_counter() - start:.1f} s")
    environment.python("-m", "compileall", "-q", environment.site_packages / "uqkernels")

    report = environment.doctor()
    assert f"Python {python}." in report
    assert re.search(r"cpu +usable.*\ncuda +(usable|installed) \(CUDA", report)
    openmp, new_threads = environment.python("-c", OPENMP).splitlines()[-2:]
    assert re.fullmatch(r"\S+/torch/lib/libgomp\.so\.1", openmp)
    assert new_threads == "0"
    for extension in environment.site_packages.glob("uqkernels/*.so"):
        assert "PATH)" not in run(program("readelf"), "-d", extension, cwd=ROOT)  # no RPATH of the builder's

    environment.add(f"{wheel}[demo]")
    output = environment.python("-m", "uqkernels", "demo")
    assert re.search(r"^Backend: cpu \((avx512|avx2|baseline),", output, re.MULTILINE)
    assert "Warning" not in output
    assert min(map(float, re.findall(r"accuracy on digits 0-6: ([\d.]+)%", output))) > 95
    assert (environment.folder / "uqkernels-demo.png").stat().st_size


@pytest.mark.parametrize("python", ["3.10", "3.13"], ids="python{}".format)
def test_the_op_tests_pass(new_environment, source, python):
    """On the fastest instruction set; and one test of Triton, whose folder the wheel renames."""
    environment = new_environment(python).with_torch()
    environment.install(manylinux_wheel(python))
    fastest = environment.python("-c", "from uqkernels import _cpu; print(_cpu.instruction_set())").strip()
    environment.run_op_tests(source, f"cpu-{fastest},triton", "not triton or the_kl_does_not_cancel")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="cibuildwheel needs Python 3.11")
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_cibuildwheel_accepts_its_configuration(machine):
    options = ["--platform", "linux", "--archs", machine, "--print-build-identifiers"]
    builds = run(sys.executable, "-m", "cibuildwheel", *options, cwd=ROOT).split()
    assert builds == [f"cp{python.replace('.', '')}-manylinux_{machine}" for python in TORCH_OF]
