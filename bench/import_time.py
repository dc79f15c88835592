"""The processor time that importing uqkernels adds to importing torch: `python -m bench.import_time`."""

import subprocess
import sys
from statistics import median

RUNS = 7
STEPS = {
    "import torch": "import torch",
    "import uqkernels": "import uqkernels",
    "first call": "uqkernels.entropy(torch.zeros(2))",
}


def seconds_in_a_new_process() -> list[float]:
    timed = [f"start = clock(); {step}; print(clock() - start)" for step in STEPS.values()]
    code = "\n".join(["from time import process_time as clock", *timed])
    return [float(line) for line in subprocess.check_output([sys.executable, "-c", code]).split()]


def main() -> None:
    seconds_in_a_new_process()  # writes the bytecode, as an install does
    runs = [seconds_in_a_new_process() for _ in range(RUNS)]
    for name, seconds in zip(STEPS, zip(*runs, strict=True), strict=True):
        print(f"{name:18}{median(seconds):.3f} s  (from {min(seconds):.3f} to {max(seconds):.3f})")


if __name__ == "__main__":
    main()
