"""Losses on logits whose classes are sharded, beside `F.cross_entropy` under `loss_parallel()`.

It starts gloo ranks on loopback, with one thread each, and times a forward and backward pass.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import loss_parallel
from torch.utils._python_dispatch import TorchDispatchMode

import uqkernels as uq

from .measure import Step, hardware, peak_bytes
from .tables import fill_section, table

BASELINE, GATHERED = "`F.cross_entropy` under `loss_parallel()`", "`full_tensor()`, then `token_scores`"

# Each takes the student's logits, the teacher's and the labels.
LOSSES: dict[str, Callable[..., Any]] = {
    BASELINE: lambda z, _, y: F.cross_entropy(z, y),
    GATHERED: lambda z, _, y: -uq.token_scores(z.full_tensor(), y).log_prob.mean(),
    "`token_scores`": lambda z, _, y: -uq.token_scores(z, y).log_prob.mean(),
    "`evidential_loss`": lambda z, _, y: uq.evidential_loss(z, y),
    "`evidential_loss(center=True)`": lambda z, _, y: uq.evidential_loss(z, y, center=True),
    "`kl_divergence`": lambda z, teacher, _: uq.kl_divergence(teacher, z),
    "`js_divergence`": lambda z, teacher, _: uq.js_divergence(teacher, z),
}
ON_PAPER = {"rows": 8192, "classes": 262_144, "width": 4096, "ranks": (8, 64)}  # in bfloat16


class Collectives(TorchDispatchMode):
    """Lists the collectives that run, each as its name and the bytes that this rank puts in."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # so that the mode sees what a DTensor's op runs
        library, _, name = func.name().partition("::")
        if ("c10d" in library or library == "_dtensor") and "wait" not in name and "wrap" not in name:
            tensors = [args[0]] if isinstance(args[0], Tensor) else args[0]
            self.calls.append((name, sum(x.nbytes for x in tensors)))
        return func(*args, **kwargs or {})


def steps(mesh: DeviceMesh, rows: int, classes: int, dtype: torch.dtype) -> dict[str, Step]:
    torch.manual_seed(0)
    labels = torch.randint(classes, (rows,))
    torch.manual_seed(1 + mesh.get_local_rank())
    student, teacher = (
        DTensor.from_local(torch.randn(rows, classes // mesh.size()).to(dtype), mesh, [Shard(1)])
        for _ in range(2)
    )
    student.requires_grad_()

    def step(name: str) -> None:
        with loss_parallel() if name == BASELINE else nullcontext():
            torch.autograd.grad(LOSSES[name](student, teacher, labels), student)

    return {name: partial(step, name) for name in LOSSES}


def slowest_ranks_seconds(step: Step) -> float:
    dist.barrier()
    start = time.perf_counter()
    step()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def measure(mesh: DeviceMesh, rows: int, classes: int, dtype: torch.dtype, rounds: int) -> dict[str, Any]:
    """The steps take turns, after a round that is not counted."""
    each = steps(mesh, rows, classes, dtype)
    samples = [{name: slowest_ranks_seconds(step) for name, step in each.items()} for _ in range(rounds + 1)][
        1:
    ]
    return {
        name: {"seconds": statistics.median(x[name] for x in samples), "bytes": peak_bytes(step, "cpu")}
        for name, step in each.items()
    }


def collectives_of(mesh: DeviceMesh, rows: int, classes: int) -> dict[str, list[tuple[str, int]]]:
    found = {}
    for name, step in steps(mesh, rows, classes, torch.bfloat16).items():
        with Collectives() as collectives:
            step()
        found[name] = collectives.calls
    return found


def bytes_sent(calls: list[tuple[str, int]], ranks: int) -> float:
    """By each rank of a ring."""
    factors = {"all_gather_into_tensor": ranks - 1, "all_reduce": 2 * (ranks - 1) / ranks}
    return sum(size * factors[name] for name, size in calls)


def speed_table(results: dict[str, Any]) -> str:
    times = results["measured"]
    header = ["loss", *(f"{dtype}, {unit}" for dtype in times for unit in ("ms", "MB"))]
    cells = [
        [
            name,
            *(
                f"{x:.0f}"
                for by in times.values()
                for x in (1e3 * by[name]["seconds"], by[name]["bytes"] / 1e6)
            ),
        ]
        for name in LOSSES
    ]
    return table(header, cells)


def traffic_table(results: dict[str, Any]) -> str:
    """Scales up what was counted. Only the gathered logits depend on the classes."""
    rows, classes, width, all_ranks = ON_PAPER.values()
    cells = []
    for name, counted in results["collectives"].items():
        sent = []
        for ranks in all_ranks:
            calls = [(kind, size * rows // results["counted_rows"]) for kind, size in counted]
            if name == GATHERED:
                calls = [(kind, 2 * rows * classes // ranks) for kind, _ in calls]
            sent.append(bytes_sent(calls, ranks))
        cells.append([name, str(len(counted)), *(f"{x / 1e6:,.1f}" for x in sent)])
    hidden = [bytes_sent([("all_reduce", 2 * rows * width)], ranks) for ranks in all_ranks]
    cells.append(
        ["with any of them, the gradient of the hidden states", "1", *(f"{x / 1e6:,.1f}" for x in hidden)]
    )
    return table(["loss", "collectives", *(f"MB at {ranks} ranks" for ranks in all_ranks)], cells)


def run_rank(rank: int, folder: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=options.ranks, rank=rank)
    mesh, shape = init_device_mesh("cpu", (options.ranks,)), (options.rows, options.classes)
    results = {
        "hardware": hardware("cpu"),
        "ranks": options.ranks,
        "shape": shape,
        "measured": {
            x: measure(mesh, *shape, getattr(torch, x), options.rounds) for x in ("float32", "bfloat16")
        },
        "counted_rows": 8,
        "collectives": collectives_of(mesh, 8, 16 * options.ranks),
    }
    dist.destroy_process_group()
    if rank > 0:
        return
    if options.out:
        options.out.write_text(json.dumps(results, indent=1) + "\n")
    for name, text in (("sharded speed", speed_table(results)), ("sharded traffic", traffic_table(results))):
        print(text, end="\n\n")
        if options.page:
            fill_section(options.page, name, text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="a divisor of the classes")
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--classes", type=int, default=128_256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    parser.add_argument("--page", type=Path, help="a page of the manual whose tables are to be refreshed")
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as shared:
        torch.multiprocessing.spawn(run_rank, (shared, arguments), arguments.ranks)
