"""Each way of installing, followed by what a new user would run."""

import re

import pytest

from tests.install.environments import copy_repository, find_python, program
from tools import native_build

OLDEST_TORCH, NEWEST_TORCH = "2.11", "2.14"


def _assert_the_demo_runs_on_the_native_kernels(environment):
    output = environment.python("-m", "uqkernels", "demo")
    assert re.search(r"^Backend: cpu \((avx512|avx2|baseline),", output, re.MULTILINE)
    assert "slow reference" not in output
    accuracies = re.findall(r"accuracy on digits 0-6: ([\d.]+)%", output)
    assert min(map(float, accuracies)) > 95
    assert (environment.folder / "uqkernels-demo.png").stat().st_size


def test_from_the_wheel(new_environment, wheel):
    environment = new_environment().with_torch(OLDEST_TORCH)
    environment.install(f"{wheel}[demo]")
    assert re.search(r"cpu +usable", environment.doctor())
    _assert_the_demo_runs_on_the_native_kernels(environment)


def test_from_the_sdist(new_environment, sdist):
    environment = new_environment().with_torch(NEWEST_TORCH)
    environment.install(f"{sdist}[demo]", UQKERNELS_CUDA=0)
    assert re.search(r"cpu +usable", environment.doctor())
    _assert_the_demo_runs_on_the_native_kernels(environment)


@pytest.mark.skipif(native_build.find_nvcc() is None, reason="needs nvcc")
def test_with_nvcc(new_environment, sdist):
    environment = new_environment().with_torch(NEWEST_TORCH)
    environment.install(sdist, TORCH_CUDA_ARCH_LIST="9.0")
    assert re.search(r"cpu +usable.*\ncuda +(usable|installed) \(CUDA", environment.doctor())


def test_from_a_git_url_on_python_3_12_without_nvcc(new_environment, source):
    environment = new_environment(python=find_python("3.12")).with_torch(NEWEST_TORCH)
    # Older pips, such as the one that Python 3.12.1 brings, refuse a URL with no host here.
    environment.install(f"uqkernels[demo] @ git+file://localhost{source}", CUDA_HOME=environment.folder)
    report = environment.doctor()
    assert "Python 3.12." in report
    assert re.search(r"cpu +usable.*\ncuda +not installed: .* found no nvcc", report)
    _assert_the_demo_runs_on_the_native_kernels(environment)


def test_editable(new_environment):
    environment = new_environment().with_torch(NEWEST_TORCH)
    checkout = copy_repository(environment.folder / "checkout")
    environment.install("--editable", checkout, UQKERNELS_CUDA=0)
    assert re.search(r"cpu +usable.*\n.*\ntriton +(usable|installed)", environment.doctor(checkout))


def test_without_a_compiler_or_extras(new_environment, sdist):
    environment = new_environment().with_torch(NEWEST_TORCH)
    environment.install(sdist, compiler=None, PATH=environment.folder / "venv/bin")
    assert re.search(r"cpu +not installed: .* found no C\+\+ compiler", environment.doctor())
    code = "import torch, uqkernels\nfor n in 2, 4: print(f'{uqkernels.entropy(torch.zeros(n)):.4f}')"
    output = environment.python("-W", "always", "-c", code)
    assert output.count("uses its slow reference on cpu") == 1
    assert output.endswith("0.6931\n1.3863\n")


@pytest.mark.parametrize("version", [OLDEST_TORCH, NEWEST_TORCH])
def test_one_wheel_passes_the_op_tests(new_environment, source, wheel, version):
    """On the fastest instruction set; and one test of Triton, whose folder the wheel renames."""
    environment = new_environment().with_torch(version)
    environment.install(wheel)
    fastest = environment.python("-c", "from uqkernels import _cpu; print(_cpu.instruction_set())").strip()
    environment.run_op_tests(source, f"cpu-{fastest},triton", "not triton or the_kl_does_not_cancel")


def test_built_by_clang(new_environment, source, sdist):
    environment = new_environment().with_torch(NEWEST_TORCH)
    environment.install(sdist, compiler=program("clang++"), UQKERNELS_CUDA=0)
    (extension,) = environment.site_packages.glob("uqkernels/_cpu.*")
    assert b"clang version" in extension.read_bytes()
    # Clang has its own OpenMP runtime, which must work beside torch's.
    environment.run_op_tests(source, "cpu", "cpu- or any_number_of_threads")
