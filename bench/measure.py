"""Timing and peak memory of a step."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

import uqkernels

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop

Step = Callable[[], object]
Timer = Callable[..., dict[str, float]]  # `median_seconds`, with all but the steps chosen


def first_output(result: torch.Tensor | tuple) -> torch.Tensor:
    return result if isinstance(result, torch.Tensor) else result[0]


def forward_step(function: Callable, inputs: list[torch.Tensor]) -> Step:
    detached = [x.detach() for x in inputs]
    return lambda: function(*detached)


def training_step(function: Callable, inputs: list[torch.Tensor]) -> Step:
    variables = [x for x in inputs if x.requires_grad]
    upstream = torch.ones_like(first_output(function(*inputs)))
    return lambda: torch.autograd.grad(
        first_output(function(*inputs)), variables, upstream, allow_unused=True
    )


def _seconds(step: Step, repeats: int, device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return (time.perf_counter() - start) / repeats


def median_seconds(
    steps: dict[str, Step],
    device: str,
    rounds: int = 7,
    burst: float = 0.03,
    settings: dict[str, Callable[[], AbstractContextManager]] | None = None,
) -> dict[str, float]:
    """The steps take turns, a burst each, so that a noisy spell falls on all alike.

    A step's entry in `settings` is entered around its bursts, and is not timed.
    """

    def seconds(name: str, repeats: int) -> float:
        with (settings or {}).get(name, nullcontext)():
            return _seconds(steps[name], repeats, device)

    repeats = {name: max(1, round(burst / min(seconds(name, 1) for _ in range(2)))) for name in steps}
    samples = [{name: seconds(name, repeats[name]) for name in steps} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in steps}


def peak_bytes(step: Step, device: str) -> int:
    """The most that torch's allocator holds during a step beyond what it held before, results included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def hardware(device: str) -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = fields.get("model name", platform.processor())
    return {
        "processor": f"{name} (family {fields['cpu family']})" if "cpu family" in fields else name,
        "capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "uqkernels": uqkernels.__version__,
    }
