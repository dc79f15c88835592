"""Times each op beside its textbook formula, eager and compiled: `python -m bench.run --help`."""

import argparse
import importlib.util
import json
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F

import uqkernels
from bench import measure
from bench.workloads import WORKLOADS, Shape, Workload, labels_for, make_inputs

PASSES = {"forward": measure.forward_step, "training": measure.training_step}


def _on_backend(function: Callable, backend: str) -> Callable:
    pick = uqkernels.use_backend(backend)

    def call(*inputs):
        with pick:
            return function(*inputs)

    return call


def _liger_jsd(p_logits, q_logits):
    """Liger's takes log-probabilities, and differentiates by its first argument only."""
    from liger_kernel.transformers.jsd import LigerJSD

    return LigerJSD()(p_logits.log_softmax(-1), q_logits.log_softmax(-1))


def _contenders(workload: Workload, options: argparse.Namespace) -> dict[str, Callable]:
    found = {backend: _on_backend(workload.fused, backend) for backend in options.backends}
    found["eager"] = workload.textbook
    torch.compiler.reset()
    found["compiled"] = torch.compile(workload.textbook, dynamic=False, backend=options.compiler)
    if (
        workload.name == "js_divergence"
        and options.device == "cuda"
        and importlib.util.find_spec("liger_kernel")
    ):
        found["liger"] = _liger_jsd
    return found


def _yardsticks(inputs: list[torch.Tensor], make_step: Callable) -> dict[str, measure.Step]:
    """A copy of the first input, and cross-entropy on as many logits."""
    source = inputs[0].detach()
    copy = torch.empty_like(source)
    steps = {"copy": lambda: copy.copy_(source)}
    if source.dim() > 1:
        logits = (source.flatten(0, 1) if source.dim() == 3 else source).detach().requires_grad_()
        steps["cross_entropy"] = make_step(F.cross_entropy, [logits, labels_for(logits)])
    return steps


def _measure(workload: Workload, shape: Shape, dtype: str, options: argparse.Namespace) -> list[dict]:
    inputs = make_inputs(workload, shape, options.device, getattr(torch, dtype))
    contenders = _contenders(workload, options)
    wanted = measure.first_output(workload.textbook(*inputs))
    for backend in options.backends:
        found = measure.first_output(contenders[backend](*inputs))
        # Only as tight as the textbook formula is accurate: this guards against timing the wrong thing.
        torch.testing.assert_close(found.mean(), wanted.mean().float(), rtol=0.02, atol=1e-3)
    records = []
    for name in options.passes:
        steps = {contender: PASSES[name](function, inputs) for contender, function in contenders.items()}
        timed = {**steps, **_yardsticks(inputs, PASSES[name])}
        read, written = sum(x.nbytes for x in inputs), sum(x.nbytes for x in inputs if x.requires_grad)
        record = {
            "op": workload.name,
            "shape": shape,
            "dtype": dtype,
            "pass": name,
            "small": shape == workload.small,
        }
        record["seconds"] = measure.median_seconds(timed, options.device, options.rounds, options.burst)
        record["peak_bytes"] = {key: measure.peak_bytes(step, options.device) for key, step in steps.items()}
        record["copied_bytes"], record["gradient_bytes"] = 2 * inputs[0].nbytes, written
        record["least_traffic_bytes"] = read if name == "forward" else 2 * read + written
        times = "  ".join(f"{key} {1e3 * value:.3g}" for key, value in record["seconds"].items())
        print(f"{workload.name} {shape} {dtype} {name} (ms): {times}", flush=True)
        records.append(record)
    return records


def _growth(workload: Workload, options: argparse.Namespace) -> dict:
    """The training step's time at ten times the rows and at ten times the classes, over the base time."""
    rows, *members, classes = (500, *workload.small[1:-1], 400) if len(workload.small) > 1 else (1, 400_000)
    shapes = {"base": (rows, *members, classes), "rows": (10 * rows, *members, classes)}
    shapes["classes"] = (rows, *members, 10 * classes)
    fused = _on_backend(workload.fused, options.backends[0])
    steps = {
        name: measure.training_step(fused, make_inputs(workload, shape, options.device, torch.float32))
        for name, shape in shapes.items()
    }
    seconds = measure.median_seconds(steps, options.device, options.rounds, options.burst)
    return {
        "op": workload.name,
        "shape": shapes["base"],
        **{k: seconds[k] / seconds["base"] for k in ("rows", "classes")},
    }


def _shapes(workload: Workload, size: str) -> list[Shape]:
    if size == "tiny":
        return [(4, *workload.small[1:])]
    if size == "gpu":
        # Sixteen times the rows, to be well past the L2 cache; the narrowest rows and the widest.
        large = dict.fromkeys([workload.large[0], max(workload.large, key=lambda shape: shape[-1])])
        return [((64 if shape[-1] == 10 else 16) * shape[0], *shape[1:]) for shape in large]
    return [workload.small, *workload.large]


def main(arguments: list[str] | None = None) -> None:
    names = [workload.name for workload in WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench/results/cpu.json"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backends", nargs="+", default=["cpu"])
    parser.add_argument("--ops", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--dtypes", nargs="+", choices=["float32", "bfloat16", "float16"], default=["float32"]
    )
    parser.add_argument("--passes", nargs="+", choices=list(PASSES), default=list(PASSES))
    parser.add_argument("--size", choices=["cpu", "gpu", "tiny"], default="cpu")
    parser.add_argument("--compiler", default="inductor", help="the backend of torch.compile")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--burst", type=float, default=0.02, help="seconds for each contender in a round")
    options = parser.parse_args(arguments)
    results = {
        "hardware": measure.hardware(options.device),
        "backends": options.backends,
        "records": [],
        "growth": [],
    }
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for workload in (workload for workload in WORKLOADS if workload.name in options.ops):
        for dtype in options.dtypes:
            for shape in _shapes(workload, options.size):
                results["records"] += _measure(workload, shape, dtype, options)
        if options.size == "cpu":
            results["growth"].append(_growth(workload, options))
        options.out.write_text(json.dumps(results, indent=1) + "\n")  # after each op, in case time runs out


if __name__ == "__main__":
    main()
