"""Takes many small training steps over every op and method, and fails if memory keeps growing.

    python -m tools.soak [--steps 100000]

Batch sizes are random, so the plan cache fills and turns over. Resident memory is read from Linux's /proc.
"""

import argparse
import gc
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import uqkernels
from tests.support.calls import CALLS, logits, total_of
from tests.support.methods import NAMES, batch_for, make

TURN = 20  # steps that each op and method takes in a round
MAX_ROWS = 400
MEGABYTE = 1 << 20


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / MEGABYTE


def live_tensors() -> int:
    """Those with memory, cycles included; a plan's models are on the meta device."""
    return sum(issubclass(type(x), torch.Tensor) and not x.is_meta for x in gc.get_objects())


def op_turn(call: Callable) -> Callable[[], None]:
    inputs, weight = logits(MAX_ROWS, 3, 10), torch.ones(10, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1e-7)

    def turn() -> None:
        for _ in range(TURN):
            optimizer.zero_grad()
            z = inputs[: random.randint(1, MAX_ROWS)] * weight
            (total_of(call(z)) + z.square().sum()).backward()  # two of the ops have no gradient
            optimizer.step()

    return turn


def method_turn(name: str) -> Callable[[], None]:
    model, val = make(name), [batch_for(name)]

    def turn() -> None:
        batches = [batch_for(name, random.randint(16, MAX_ROWS), seed) for seed in range(TURN)]
        uqkernels.fit(model, batches, val, epochs=1, lr=1e-3, progress=False)
        model.predict(batches[0][0])

    return turn


def soak(turns: list[Callable[[], None]], steps: int) -> float:
    """Prints each tenth of the run. Returns how far the last quarter's peak is above the second's, in MB."""
    rounds, resident = max(-(-steps // (TURN * len(turns))), 4), []
    print(f"{'steps':>8} {'resident MB':>12} {'live tensors':>13}")
    for done in range(1, rounds + 1):
        for turn in turns:
            turn()
        resident.append(resident_megabytes())
        if done == 1 or 10 * done // rounds > 10 * (done - 1) // rounds:
            print(f"{done * TURN * len(turns):8} {resident[-1]:12.1f} {live_tensors():13}")
    return max(resident[3 * rounds // 4 :]) - max(resident[rounds // 4 : rounds // 2])


def every_turn() -> list[Callable[[], None]]:
    return [*map(op_turn, CALLS.values()), *map(method_turn, NAMES)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--limit", type=float, default=2.0, help="the growth that fails the run, in MB")
    arguments = parser.parse_args()
    random.seed(0)
    growth = soak(every_turn(), arguments.steps)
    print(f"on {uqkernels.active_backend()}, the peak grew by {growth:.1f} MB over the second half")
    sys.exit(growth > arguments.limit)


if __name__ == "__main__":
    main()
