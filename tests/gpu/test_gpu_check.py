"""The harness for real hardware, run on the emulated backends."""

import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from bench.gpu import report
from tools import native_build
from tools.gpu_check import __main__ as gpu_check
from tools.gpu_check import build, results, stages, steps
from tools.gpu_check.stages import STAGES, Setup
from tools.gpu_check.steps import Step

STAND_INS = Path(__file__).parent / "stand_ins"


def emulate(out, *arguments):
    """Returns the summary."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tools.gpu_check", "--emulate", "--out", out, *arguments]
    run = subprocess.run(command, cwd=native_build.ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert {path.name for path in out.iterdir()} == {results.ARCHIVE, results.SUMMARY}
    return (out / results.SUMMARY).read_text()


def archived(out, name):
    with tarfile.open(out / results.ARCHIVE) as archive:
        return archive.extractfile(name).read()


def python_step(name, code, **options):
    return Step(name, [sys.executable, "-c", code], **options)


@pytest.mark.slow
def test_the_demo_and_the_tests(tmp_path):
    chosen = ["demo", "cuda-tests", "triton-tests", "compile-tests", "memory-tests", "sanitizers"]
    summary = emulate(tmp_path, "--stages", *chosen, "--sanitizer", STAND_INS / "compute-sanitizer")
    assert "cuda       usable (emulated" in summary
    assert "AUROC" in summary
    for log in ("cuda-tests/tests", "triton-tests/tests", "compile-tests/cuda", "memory-tests/cuda"):
        assert b" passed" in archived(tmp_path, f"{log}.log")
    assert b"passes agree with the reference" in archived(tmp_path, "sanitizers/memcheck-cuda-0.log")


@pytest.mark.slow
def test_the_measurements_and_their_page(tmp_path):
    out, page = tmp_path / "out", tmp_path / "page.md"
    chosen = ["benchmark", "baselines", "language-models", "sweep", "ncu"]
    summary = emulate(out, "--stages", *chosen, "--ncu", STAND_INS / "ncu")
    for backend in ("cuda", "triton"):
        assert f"Times of the `{backend}` backend" in summary
        assert f"Constants of the `{backend}` backend" in summary
    assert "`threads=" in summary
    assert "`WARPS=" in summary
    assert "failed" not in summary
    assert archived(out, "benchmark/gpu.png").startswith(b"\x89PNG")

    page.write_text("<!-- gpu -->\n<!-- end gpu -->\n")
    report.main([str(out / results.ARCHIVE), "--page", str(page), "--plot", str(tmp_path / "gpu.png")])
    text = page.read_text()
    assert "](gpu.png)" in text
    assert "say nothing about a GPU" in text
    assert "against `torch.compile`" in text
    assert "| `evidential_loss` | `LinearLogits` |" in text
    assert "| `evidential_loss` | 16×40 | 2.10 + 4.10 = 6.20 | 3.10 | 62% / 62% | 96 / 96 |" in text
    assert report.load(tmp_path / "gpu.json") == report.load(out / results.ARCHIVE)


@pytest.mark.slow
def test_the_recipes_are_recorded(tmp_path):
    pytest.importorskip("timm")
    sizes = {"cifar10/train_10k": 1020, "cifar10/test_5k": 4, "cifar100/train_lt100": 9, "cifar100/test": 30}
    for name, size in sizes.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        images = np.random.default_rng(0).integers(256, size=(size, 8, 8, 3), dtype=np.uint8)
        np.savez(tmp_path / name, x=images, y=np.arange(size) % 3)
    out = tmp_path / "out"
    emulate(out, "--stages", "recipes", "--data", tmp_path, "--cache", tmp_path / "cache")
    assert b'"model": "fi, paper"' in archived(out, "recipes/gem.jsonl")
    assert b'"study": "resnet32"' in archived(out, "recipes/guide.jsonl")


def test_the_recipes_say_which_data_they_lack(tmp_path):
    for data, words in ((None, "it needs --data"), (tmp_path, f"{tmp_path} lacks cifar")):
        no_build, skipped = stages.recipes(Setup(False, ("cuda",), data=data), tmp_path)
        assert not no_build
        assert [words in step.skip for step in skipped] == [True, True]


@pytest.mark.parametrize("name", STAGES)
def test_on_a_gpu_a_stage_builds_first_and_times_alone(name, tmp_path):
    for files in stages.RECIPES.values():
        for file in files[-1]:
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / f"{file}.npz").touch()
    groups = STAGES[name](Setup(False, ("cuda", "triton"), "compute-sanitizer", "ncu", tmp_path), tmp_path)
    assert name in ("triton-tests", "baselines") or groups[0][0].command[-1] == build.__name__
    names = [step.name for group in groups for step in group]
    assert len(set(names)) == len(names)
    for group in groups:
        for step in group:
            words = set(map(str, step.command))
            assert not words & {"--emulate", "tests.cuda.emulator", "--max-steps", "cpu"}
            assert len(group) == 1 or not words & {"--out", "demo", "inductor", "memory_hungry"}


def test_the_test_stages_reach_every_test_of_a_backend():
    tests = native_build.ROOT / "tests"
    takes_a_backend = re.compile(r"^def test\w*\([^)]*\bbackend\b", re.MULTILINE)
    found = {path.parent for path in tests.rglob("test_*.py") if takes_a_backend.search(path.read_text())}
    assert found | {tests / "gpu"} == {native_build.ROOT / folder for folder in stages.TEST_FOLDERS}


def test_the_sanitizers_cover_every_call(tmp_path):
    from tests.support.calls import CALLS

    _, group = stages.sanitizers(Setup(False, ("cuda", "triton"), "compute-sanitizer"), tmp_path)
    for run in ("memcheck-cuda", "racecheck-cuda", "synccheck-cuda", "memcheck-triton"):
        words = [word for step in group if step.name.startswith(run) for word in step.command]
        assert sorted(word for word in words if word in CALLS) == sorted(CALLS)


def test_the_build_is_of_cuda_alone_for_the_present_card(monkeypatch):
    built = []
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(native_build, "find_nvcc", lambda: "nvcc")
    monkeypatch.setattr(
        native_build, "build_cuda", lambda compiler, nvcc, folder, output: built.append(output)
    )
    build.main()
    assert [path.name.partition(".")[0] for path in built] == ["_cuda"]
    assert build.os.environ["TORCH_CUDA_ARCH_LIST"] == "9.0"


def test_failures_keep_their_tracebacks_and_results_accumulate(tmp_path, monkeypatch):
    def run(name, *groups):
        monkeypatch.setitem(STAGES, name, lambda setup, folder: groups)
        return gpu_check.run_stages([name], Setup(True, ("cuda",)), "here", tmp_path, 600)

    missing = Step("missing", [tmp_path / "no-such-program"])
    assert not run(
        "sweep", [python_step("bad", "1 / 0"), missing], [python_step("later", "print('went on')")]
    )
    assert run("ncu", [python_step("good", "")])
    summary = (tmp_path / results.SUMMARY).read_text()
    assert "ZeroDivisionError" in summary
    assert "| sweep | 1 of 3 steps passed." in summary
    assert "| ncu | 1 of 1 steps passed |" in summary
    assert "| demo | not run |" in summary
    assert b"went on" in archived(tmp_path, "sweep/later.log").splitlines()
    assert run("sweep", [python_step("mended", "")])
    assert "ZeroDivisionError" not in (tmp_path / results.SUMMARY).read_text()


def test_a_run_out_of_time_keeps_its_failures_and_shows_where_it_stood(tmp_path, monkeypatch):
    hung, outcomes = tmp_path / "hung", {}
    (tmp_path / "test_two.py").write_text(
        "import pathlib, time\n"
        "def test_wrong(): assert 1 + 1 == 3\n"
        f"def test_hangs(): pathlib.Path({str(hung)!r}).touch(); time.sleep(600)\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tools.gpu_check.pytest_plugin", tmp_path]
    # The clock stands still until the test hangs, and then runs fast.
    ticks = iter(range(1000, 10**6))
    monkeypatch.setattr(steps.time, "monotonic", lambda: next(ticks) if hung.exists() else 0)
    monkeypatch.setattr(steps, "_GRACE", 1000)
    training = python_step("training", "import time; time.sleep(600)", resumable=True)
    steps.run([Step("tests", command), training], tmp_path, 100, outcomes)
    assert [outcomes[name].verdict for name in ("tests", "training")] == [steps.OUT_OF_TIME, steps.UNFINISHED]
    log = (tmp_path / "tests.log").read_text()
    assert "assert (1 + 1) == 3" in log
    assert "in test_hangs" in log
