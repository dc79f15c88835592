"""The real kernels pass under AddressSanitizer and UBSan, and the same kernels with a planted fault fail."""

import re
import subprocess
import sys

import pytest

from tests.cuda import emulator
from tests.support import sanitizers
from tools import native_build

pytestmark = pytest.mark.slow

# Each is a file, a piece of its source, that piece with a fault that an environment variable switches on,
# and what the failure must say.
FAULTS = {
    "a read past the row": (
        "cuda/pipeline.h",
        "copy_async(to, from, wanted);",
        "copy_async(to, from, wanted || PLANTED);",
        "heap-buffer-overflow",
    ),
    "a copy that is not waited for": (
        "cuda/pipeline.h",
        "wait_for_copies<kStages - 2>();",
        "PLANTED ? wait_for_copies<kStages - 1>() : wait_for_copies<kStages - 2>();",
        "not close",
    ),
    "a missing warp barrier": (
        "cuda/pipeline.h",
        "if (kSharesCopies) __syncwarp();\n",
        "if (kSharesCopies && !PLANTED) __syncwarp();\n",
        "not close",
    ),
    "a missing barrier": (
        "cuda/reduce.h",
        "__syncthreads();  // the previous",
        "if (!PLANTED) __syncthreads();  // the previous",
        "not close",
    ),
    "a missing grid barrier": (
        "cuda/row.h",
        "cooperative_groups::this_grid().sync();",
        "if (!PLANTED) cooperative_groups::this_grid().sync();",
        "not close",
    ),
    "a shuffle with lanes absent": (
        "cuda/row.h",
        "reduce(largest, Max{});",
        "if (!PLANTED || lane_ != 1) reduce(largest, Max{});",
        "lanes are absent from a shuffle",
    ),
    "an unwritten output": (
        "cuda/pipeline.h",
        "if (inside(i)) store_global",
        "if (inside(i) && !(PLANTED && i == 2)) store_global",
        "the gradient of entropy is wrong",
    ),
    "a misaligned wide load": (
        "cuda/access.h",
        "if (aligned && call.classes % width == 0)",
        "if (PLANTED || (aligned && call.classes % width == 0))",
        "misaligned address",
    ),
    "too much shared memory": (
        "cuda/module.cpp",
        "schedules_[aligned] = schedule;",
        "schedules_[aligned] = schedule; if (PLANTED) schedules_[aligned].shared_bytes += 48 << 10;",
        "too much shared memory",
    ),
}


def _exercise(library, *names, **environment):
    environment |= sanitizers.environment() | {"UQKERNELS_TEST_EMULATOR": str(library)}
    command = [sys.executable, "-m", "tests.cuda.exercise", "cuda-emulated", *names]
    return subprocess.run(command, env=environment, cwd=native_build.ROOT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def faulty_library():
    """One build holds all the faults, and only the entropy op."""
    folder = native_build.ROOT / "build" / "faulty-sources"
    sources = {str(p.relative_to(native_build.CSRC)): p.read_text() for p in native_build.CSRC.rglob("*.*")}
    sources["ops/all.h"] = re.sub(r"AllOps =[^;]*;", "AllOps = OpList<Entropy>;", sources["ops/all.h"])
    for number, (path, right, wrong, _) in enumerate(FAULTS.values()):
        assert sources[path].count(right) == 1, f"{path} no longer has {right!r}"
        sources[path] = sources[path].replace(right, wrong.replace("PLANTED", f"(planted() == {number})"))
    sources["math/portability.h"] += (
        '#include <stdlib.h>\ninline int planted() { static int n = atoi(getenv("FAULT")); return n; }\n'
    )
    with emulator.exclusive(folder):
        for name, text in sources.items():
            path = folder / name
            if not path.exists() or path.read_text() != text:
                path.parent.mkdir(exist_ok=True)
                path.write_text(text)
    return emulator.build("faulty", sanitizers.FLAGS, folder)


def test_the_kernels_are_clean():
    run = _exercise(emulator.build("sanitized", sanitizers.FLAGS))
    assert run.returncode == 0, run.stderr[-4000:]
    assert "passes agree with the reference" in run.stdout


def test_the_faulty_build_passes_with_its_faults_off(faulty_library):
    run = _exercise(faulty_library, "entropy", FAULT="-1")
    assert run.returncode == 0, run.stderr[-4000:]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(faulty_library, fault):
    run = _exercise(faulty_library, "entropy", FAULT=str(list(FAULTS).index(fault)))
    assert run.returncode != 0
    assert FAULTS[fault][3] in run.stderr, run.stderr[-4000:]
