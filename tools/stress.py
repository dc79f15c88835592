"""Runs the property tests from fresh seeds, round after round: `make stress`.

With --sanitize, it runs the op tests once on CPU kernels built with AddressSanitizer and UBSan.
"""

import argparse
import os
import re
import subprocess
import sys
import time

from tests.support import sanitizers
from tools import native_build

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short"]


def stress(minutes: float, examples: int, arguments: list[str]) -> bool:
    """Lets the round that is running at the deadline end."""
    environment = os.environ | {"HYPOTHESIS_PROFILE": "stress", "HYPOTHESIS_EXAMPLES": str(examples)}
    command = [*PYTEST, "-m", "hypothesis", "--hypothesis-show-statistics", *arguments]
    start, cases, passed = time.monotonic(), 0, True
    while not cases or time.monotonic() < start + 60 * minutes:
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        counts = re.findall(r"(\d+) passing", run.stdout)
        if run.returncode or not counts:
            print(run.stdout.partition("Hypothesis Statistics")[0], run.stderr)
        if not counts:
            return False
        cases, passed = cases + sum(map(int, counts)), passed and run.returncode == 0
        print(
            f"{(time.monotonic() - start) / 60:.0f} min, {cases} cases:",
            run.stdout.splitlines()[-1],
            flush=True,
        )
    return passed


def sanitize(examples: int, arguments: list[str]) -> bool:
    compiler, folder = native_build.find_compiler(), native_build.ROOT / "build" / "cpu-sanitized"
    # Checks on the stack's temporaries would take an hour to compile.
    lean = ["-O1", "--param=asan-stack=0"]
    native_build.build_cpu(compiler, folder, folder / "_cpu.so", *sanitizers.FLAGS, *lean)
    environment = sanitizers.environment() | {
        "UQKERNELS_TEST_CPU_MODULE": str(folder / "_cpu.so"),
        "UQKERNELS_TEST_BACKENDS": "cpu",
        "HYPOTHESIS_PROFILE": "stress",
        "HYPOTHESIS_EXAMPLES": str(examples),
    }
    files = [f"tests/ops/test_{name}.py" for name in ("error_bounds", "pitfalls", "fisher")]
    files += [f"tests/runtime/test_{name}.py" for name in ("layout", "manual")]
    # A sanitizer ends the process, which would lose its report if pytest held the stream.
    return subprocess.run([*PYTEST, "--capture=sys", *files, *arguments], env=environment).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--examples", type=int, default=100, help="for each test in a round")
    parser.add_argument("--sanitize", action="store_true")
    options, arguments = parser.parse_known_args()
    if options.sanitize:
        return 0 if sanitize(options.examples, arguments) else 1
    return 0 if stress(options.minutes, options.examples, arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
