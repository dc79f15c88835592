"""Everything worth running on a GPU, offline, with the installed torch: `make gpu-check`.

With --emulate the same steps run on the emulated backends at tiny sizes, which tests this script.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from tools import native_build

PYTHON = sys.executable


class Step(NamedTuple):
    name: str
    command: list[str]
    seconds: int  # the limits of the stages add up to under ten minutes
    environment: dict[str, str] = {}  # noqa: RUF012


def _stages(emulate: bool, out: Path) -> list[list[Step]]:
    """The steps of a stage run side by side; nothing runs beside the benchmark."""
    has_cuda = emulate or (native_build.find_nvcc() is not None and not torch.version.hip)
    cuda, triton = ("cuda-emulated", "triton-interpreted") if emulate else ("cuda-gpu", "triton-gpu")
    backends = [cuda, triton] if has_cuda else [triton]
    if emulate:
        build = Step("build", [PYTHON, "-m", "tests.cuda.emulator"], 600)
    else:
        card = {"TORCH_CUDA_ARCH_LIST": "{}.{}".format(*torch.cuda.get_device_capability())}
        build = Step("build", [PYTHON, "setup.py", "build_ext", "--inplace"], 120, card)

    selected = f"({' or '.join(backends)})" + (" and test_the_kl_does_not_cancel" if emulate else "")
    workers = "0" if emulate else str(min(os.cpu_count() or 1, 12))
    tests = [PYTHON, "-m", "pytest", "-q", "-n", workers, "tests/ops", "-k", selected]
    checks = [Step("tests", tests, 270, {"OMP_NUM_THREADS": "1", "HYPOTHESIS_EXAMPLES": "15"})]
    exercise = [PYTHON, "-m", "tests.cuda.exercise"]
    if emulate:
        checks.append(Step("exercise", [*exercise, cuda, "entropy"], 270))
    elif sanitizer := shutil.which("compute-sanitizer"):
        # Without the caching allocator, each tensor has bounds of its own.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
        runs = [(tool, cuda) for tool in ("memcheck", "racecheck", "synccheck") if has_cuda]
        for tool, backend in [*runs, ("memcheck", triton)]:
            only_ours = ["--kernel-name", "kns=N2uq"] if backend == cuda else []
            command = [sanitizer, "--tool", tool, "--error-exitcode", "1", *only_ours, *exercise, backend]
            checks.append(Step(f"{tool}-{backend}", command, 270, uncached))
    else:
        print("compute-sanitizer is not installed, so it is skipped")

    names = [backend.partition("-")[0] for backend in backends]
    bench = ["--out", str(out / "gpu.json"), "--passes", "training", "--backends", *names]
    if emulate:
        tiny = ["--size", "tiny", "--ops", "evidential_loss", "js_divergence", "--compiler", "aot_eager"]
        bench = ["-m", "tests.cuda.emulator", "bench.run", *bench, *tiny, "--rounds", "1"]
    else:
        bench = ["-m", "bench.run", *bench, "--device", "cuda", "--size", "gpu", "--rounds", "3"]
        # An untimed run beside the tests fills the compilers' caches.
        checks.append(Step("warm-up", [PYTHON, *bench, "--out", str(out / "warm-up.json")], 270))
    report = Step("report", [PYTHON, "-m", "bench.report", str(out / "gpu.json")], 60 if emulate else 20)
    return [[build], checks, [Step("benchmark", [PYTHON, *bench], 170)], [report]]


def _run(stage: list[Step], out: Path) -> bool:
    start, running = time.monotonic(), []
    for step in stage:
        with open(out / f"{step.name}.log", "w") as log:
            process = subprocess.Popen(
                step.command,
                cwd=native_build.ROOT,
                env=os.environ | step.environment | {"PYTHONUNBUFFERED": "1"},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that a step out of time is ended with its children
            )
        running.append((step, process))
    verdicts = []
    for step, process in running:
        try:
            code = process.wait(max(0, start + step.seconds - time.monotonic()))
            verdicts.append("passed" if code == 0 else "FAILED")
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            verdicts.append("RAN OUT OF TIME")
        print(f"{step.name}: {verdicts[-1]} after {time.monotonic() - start:.0f} s", flush=True)
        if verdicts[-1] != "passed" or step.name == "report":
            print(*(out / f"{step.name}.log").read_text().splitlines()[-80:], sep="\n", flush=True)
    return set(verdicts) == {"passed"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="for the logs and results")
    options = parser.parse_args()
    if not options.emulate and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --emulate runs the same steps without one")
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    # A failed stage does not stop the later ones: time on a GPU is too scarce to learn one thing a run.
    passed = [_run(stage, out) for stage in _stages(options.emulate, out)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
