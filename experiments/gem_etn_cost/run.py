"""What GEM and ETN cost in time and memory.

steps      a training step
inference  the time that ETN adds to each frozen model's
memory     peak extra memory: ETN on a whole vocabulary, and GEM's density for 1,000 classes (Linux only)
"""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from experiments.etn.tasks import TASKS, Task
from experiments.gem.models import CNN_FEATURES, small_cnn
from experiments.records import Records, argument_parser, table
from experiments.report import write_report
from uqkernels import active_backend
from uqkernels.methods import ETN, GEM, Method, apply_spectral_norm

VOCABULARY = 50_257
Case = tuple[Method, Any, torch.Tensor]


def gem_case(variant: str, classes: int, cnn: bool = False) -> Case:
    target = torch.randint(classes, (128,))
    if cnn:
        model = GEM(apply_spectral_norm(small_cnn()), CNN_FEATURES, classes, variant)
        return model, torch.randint(256, (128, 1, 28, 28)), target
    return GEM(nn.Identity(), 512, classes, variant, covariance="tied"), torch.randn(128, 512), target


def etn_case(rows: int, classes: int, **options: Any) -> Case:
    x = 3 * torch.randn(rows, classes), torch.randn(rows, 768)
    return ETN(768, classes, **options), x, torch.randint(classes, (rows,))


STEPS: dict[str, Callable[[], Case]] = {
    "GEM fi, small CNN, 10 classes": partial(gem_case, "fi", 10, cnn=True),
    **{
        f"GEM {name}, 512 features, 10 classes": partial(gem_case, name, 10) for name in ("core", "mix", "fi")
    },
    "GEM fi, 512 features, 1,000 classes": partial(gem_case, "fi", 1000),
    "ETN, 64 × 10": partial(etn_case, 64, 10),
    "ETN, paper recipe, 64 × 10": partial(etn_case, 64, 10, recipe="paper"),
    "ETN, 64 × 1,000": partial(etn_case, 64, 1000),
    "ETN, vector, 64 × 1,000": partial(etn_case, 64, 1000, transform="vector"),
    "ETN, 2 × 50,257": partial(etn_case, 2, VOCABULARY),
}


def median_milliseconds(actions: dict[str, Callable[[], object]], seconds: float = 1) -> dict[str, float]:
    """The actions take turns, so that a drift of the machine's speed hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    end, rounds = time.perf_counter() + seconds, 0
    while rounds < 4 or time.perf_counter() < end:
        for name, action in actions.items():
            start = time.perf_counter()
            action()
            times[name].append(time.perf_counter() - start)
        rounds += 1
    return {name: 1000 * statistics.median(values[1:]) for name, values in times.items()}


def time_step(make: Callable[[], Case]) -> dict[str, Any]:
    model, x, target = make()
    optimizer = model.default_optimizer(lr=1e-6)

    def step() -> None:
        optimizer.zero_grad()
        model(x, target).loss.backward()
        optimizer.step()

    return {"backend": active_backend(), **median_milliseconds({"step_ms": step})}


def time_inference(task: Task, batch_size: int) -> dict[str, Any]:
    adapter, encode = task.frozen()
    inputs = encode(task.test_inputs()[:batch_size])
    x, actions = adapter(inputs), {"frozen_model_ms": partial(adapter, inputs)}
    for name, options in {
        "scalar": {},
        "matrix": {"transform": "matrix"},
        "support": {"support": True},
    }.items():
        model = ETN(adapter.hidden_dim, adapter.num_classes, **options)
        model.prepare([task.outputs().fitting])
        actions[f"{name}_ms"] = partial(model.predict, x)
    return {"backend": active_backend(), **median_milliseconds(actions)}


def resident_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def peak_extra_megabytes(action: Callable[[], object]) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
    before = resident_megabytes("VmRSS")
    action()
    return resident_megabytes("VmHWM") - before


def etn_memory(options: dict[str, Any], predict: bool) -> dict[str, Any]:
    def run(model: Method, x: Any, target: torch.Tensor) -> object:
        return model.predict(x) if predict else model(x, target).loss.backward()

    small, case = etn_case(20, 100, **options), etn_case(256, VOCABULARY, **options)
    for model, (logits, hidden), target in (small, case):
        model.prepare([((logits[:20], hidden[:20]), target[:20])])
    run(*small)  # Code and thread pools load on first use.
    peak = peak_extra_megabytes(partial(run, *case))
    return {"backend": active_backend(), "peak_mb": peak, "times_logits": peak / (case[1][0].nbytes / 1e6)}


def density_memory(covariance: str) -> dict[str, Any]:
    loader = [
        (torch.randn(250, 2048), torch.arange(start, start + 250) % 1000) for start in range(0, 3000, 250)
    ]

    def run() -> None:
        model = GEM(nn.Identity(), 2048, 1000, covariance=covariance)
        model.end_epoch(loader[1:], loader[:1])
        model.predict(loader[0][0])

    return {"peak_mb": peak_extra_megabytes(run)}


def in_fresh_process(function: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
    """Memory that an earlier case freed would otherwise be reused, and not show."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argument_parser(__doc__, __file__)
    columns = {
        "steps": {"step_ms": 1},
        "inference": dict.fromkeys(("frozen_model_ms", "scalar_ms", "matrix_ms", "support_ms"), 1),
        "memory": {"peak_mb": 0, "times_logits": 2},
    }
    parser.add_argument("--studies", nargs="+", choices=columns, default=list(columns))
    parser.set_defaults(seeds=[0])
    args = parser.parse_args()

    cases = {
        "steps": {name: partial(time_step, make) for name, make in STEPS.items()},
        "inference": {
            f"{name}, batch {size}": partial(time_inference, task(args.data, args.cache), size)
            for name, task in TASKS.items()
            for size in (16, 1)
        },
        "memory": {
            **{
                f"ETN, {name}, {what}": partial(in_fresh_process, etn_memory, options, what == "predict")
                for name, options in {"with support": {"support": True}, "paper": {"recipe": "paper"}}.items()
                for what in ("loss and backward", "predict")
            },
            **{
                f"GEM, {kind}": partial(in_fresh_process, density_memory, kind)
                for kind in ("tied", "diagonal")
            },
        },
    }
    records = Records(args.results / "gem_etn_cost.jsonl")
    for study in args.studies:
        rows = [
            records.run(measure, study=study, case=name, seed=seed)
            for seed in args.seeds
            for name, measure in cases[study].items()
        ]
        write_report(__file__, args.results, {study: table(rows, "case", columns[study])})


if __name__ == "__main__":
    main()
