"""Each way of installing from source. The doctor then checks every op against the reference."""

import re

from tests.install.environments import copy_repository, program


def test_from_the_sdist_without_nvcc(new_environment, sdist):
    environment = new_environment().with_torch()
    environment.install(sdist, CUDA_HOME=environment.folder)
    assert re.search(r"cpu +usable.*\ncuda +not installed: .* found no nvcc", environment.doctor())


def test_editable(new_environment):
    environment = new_environment().with_torch()
    checkout = copy_repository(environment.folder / "checkout")
    environment.install("--editable", checkout, UQKERNELS_CUDA=0)
    assert re.search(r"cpu +usable.*\n.*\ntriton +(usable|installed)", environment.doctor(checkout))


def test_from_a_git_url_without_a_compiler_or_extras(new_environment, source):
    environment = new_environment().with_torch().without_a_compiler()
    (environment.executable.parent / "git").symlink_to(program("git"))
    (environment.executable.parent / "git-upload-pack").symlink_to(program("git-upload-pack"))
    # Older pips refuse a URL with no host here.
    environment.install(f"uqkernels @ git+file://localhost{source}")
    assert re.search(r"cpu +not installed: .* found no C\+\+ compiler", environment.doctor())
    code = "import torch, uqkernels\nfor n in 2, 4: print(f'{uqkernels.entropy(torch.zeros(n)):.4f}')"
    output = environment.python("-W", "always", "-c", code)
    assert output.count("uses its slow reference on cpu") == 1
    assert output.endswith("0.6931\n1.3863\n")


def test_built_by_clang(new_environment, source, sdist):
    clang = program("clang++")
    environment = new_environment().with_torch()
    environment.install(sdist, compiler=clang, UQKERNELS_CUDA=0)
    (extension,) = environment.site_packages.glob("uqkernels/_cpu.*")
    assert b"clang version" in extension.read_bytes()
    # Clang has its own OpenMP runtime, which must work beside torch's.
    environment.run_op_tests(source, "cpu", "cpu- or any_number_of_threads")
