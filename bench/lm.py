"""Losses from hidden states, beside their peers: `python -m bench.lm --help`.

A step is the forward and the backward pass. Each result is written as it is found, and a run that was
interrupted continues where it stopped.
"""

import argparse
import importlib.util
import json
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import uqkernels
from bench import lm_report, measure
from bench.lm_report import BARE, LONG, OURS, STORED
from bench.tables import fill_section
from uqkernels import LinearLogits

SHAPES = {  # tokens, width, classes; the cheapest first
    "cpu": [(1024, 768, 50_257), (2048, 1024, 151_936)],
    "cuda": [(2048, 1024, 151_936), (8192, 4096, 151_936)],
    "tiny": [(8, 8, 40)],
}
DTYPES = {"cpu": ("float32", "bfloat16"), "cuda": ("bfloat16",), "tiny": ("float32",)}
TORCH_CHUNKS = {"cpu": (256, 512, 1024), "cuda": (1024, 2048, 4096)}
_SHORT_SECONDS, _TURNS = 4.0, 3  # a shorter step takes that many turns with the bare matmuls
_SKIP_SECONDS = 20.0  # a peer is skipped if its time at the first shape foretells more


class Batch(NamedTuple):
    hidden: Tensor
    weight: Tensor
    teacher_hidden: Tensor
    teacher_weight: Tensor
    target: Tensor

    @staticmethod
    def draw(shape: tuple[int, int, int], dtype: str, device: str) -> "Batch":
        """The logits have a standard deviation of 2."""
        rows, width, classes = shape
        torch.manual_seed(0)
        tensors = [
            torch.empty(count, width, device=device).uniform_(-bound, bound).to(getattr(torch, dtype))
            for count, bound in [(rows, 3**0.5), (classes, (12 / width) ** 0.5)] * 2
        ]
        student = [x.requires_grad_() for x in tensors[:2]]
        return Batch(*student, *tensors[2:], torch.randint(classes, (rows,), device=device))

    @property
    def student(self) -> LinearLogits:
        return LinearLogits(self.hidden, self.weight)

    @property
    def teacher(self) -> LinearLogits:
        return LinearLogits(self.teacher_hidden, self.teacher_weight)


Loss = Callable[[Batch], Tensor]


@torch.no_grad()
def bare_matmuls(b: Batch) -> tuple[Tensor, Tensor]:
    logits = b.hidden @ b.weight.T
    return logits @ b.weight, logits.T @ b.hidden


def _policy_loss(log_prob: Tensor, entropy: Tensor) -> Tensor:
    return -(log_prob + 0.01 * entropy).mean()


def _scores(logits: Tensor | LinearLogits, target: Tensor) -> Tensor:
    scores = uqkernels.token_scores(logits, target)
    return _policy_loss(scores.log_prob, scores.entropy)


def _torch_loss(b: Batch, chunk: int) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk, chunking_method=None)
    return F.linear_cross_entropy(b.hidden, b.weight, b.target, options=options)


def _trl_scores(b: Batch) -> Tensor:
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction

    arguments = b.hidden, b.weight, None, b.target, 1.0, 32768, None, 1.0, ("entropy",)  # its own chunk size
    return _policy_loss(*ChunkedLogProbFunction.apply(*arguments)[:2])


def _liger_scores(b: Batch) -> Tensor:
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction

    nll, entropy = LigerFusedLinearScaledCrossEntropyFunction.apply(*b[:2], b.target, return_entropy=True)
    return _policy_loss(-nll, entropy)


def _trl_divergence(b: Batch, beta: float) -> Tensor:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    return ChunkedDivergenceFunction.apply(*b[:2], None, *b[2:4], None, beta)[0].mean()


def _liger_divergence(b: Batch, beta: float, compiled: bool) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    return LigerFusedLinearJSDLoss(0.0, 1.0, beta, compiled=compiled)(*b)


#: Each op as a loss of the student's logits, the teacher's and the target.
OPS: dict[str, Callable[..., Tensor]] = {
    "evidential_loss": lambda student, teacher, target: uqkernels.evidential_loss(student, target),
    "token_scores": lambda student, teacher, target: _scores(student, target),
    "js_divergence": lambda student, teacher, target: uqkernels.js_divergence(teacher, student),
    "kl_divergence": lambda student, teacher, target: uqkernels.kl_divergence(teacher, student),
}


def _ours(op: str, b: Batch) -> Tensor:
    return OPS[op](b.student, b.teacher, b.target)


def _stored(op: str, b: Batch) -> Tensor:
    teacher = b.teacher.materialize() if op.endswith("divergence") else None
    return OPS[op](b.student.materialize(), teacher, b.target)


def peers(op: str, device: str) -> dict[str, Loss]:
    """Those that are installed. All but torch's give the op's own value."""
    found: dict[str, Loss] = {}
    has_trl, has_liger = (importlib.util.find_spec(name) for name in ("trl", "liger_kernel"))
    if op == "evidential_loss":
        found["torch, stored logits"] = lambda b: F.cross_entropy(F.linear(*b[:2]), b.target)
        for chunk in TORCH_CHUNKS[device] if hasattr(F, "linear_cross_entropy") else ():
            found[f"torch, {chunk} rows"] = partial(_torch_loss, chunk=chunk)
        return found
    beta = 0.5 if op == "js_divergence" else 0.0
    if has_trl:
        found["TRL"] = _trl_scores if op == "token_scores" else partial(_trl_divergence, beta=beta)
    if has_liger and op == "token_scores":
        found["Liger"] = _liger_scores
    elif has_liger:
        found["Liger"] = partial(_liger_divergence, beta=beta, compiled=False)
        if op == "js_divergence" or device == "cuda":  # compiling for the CPU takes long
            found["Liger, compiled"] = partial(_liger_divergence, beta=beta, compiled=True)
    return found


def _step(loss: Loss, b: Batch) -> Tensor:
    value = loss(b)
    torch.autograd.grad(value, b[:2])
    return value.detach()


def _seconds(step: Callable[[], object], device: str) -> float:
    start = time.perf_counter()
    step()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _measure(step: Callable[[], object], bare: Callable[[], object] | None, device: str) -> dict:
    """The first run gives the peak memory. A short step then takes turns with the bare matmuls."""
    record: dict = {}

    def first_run() -> None:
        record["seconds"] = _seconds(lambda: record.update(loss=step()), device)

    record["peak_bytes"] = measure.peak_bytes(first_run, device)
    record["loss"] = None if bare is None else record["loss"].item()
    if bare is None:
        record["seconds"] = _seconds(step, device)
    elif record["seconds"] < _SHORT_SECONDS:
        turns = [(_seconds(step, device), _seconds(bare, device)) for _ in range(_TURNS)]
        record["seconds"], record["bare_seconds"] = map(min, zip(*turns, strict=True))
    return record


def _contenders(options: argparse.Namespace) -> Iterator[tuple[str, str, Loss | None]]:
    yield BARE, BARE, None
    for op in options.ops:
        yield op, OURS, partial(_ours, op)
        if options.device == "cuda" or options.tiny:
            yield op, STORED, partial(_stored, op)
        if not options.no_peers:
            yield from ((op, name, loss) for name, loss in peers(op, options.device).items())


def _record(loss: Loss | None, name: str, batch: Batch, device: str) -> dict:
    bare = partial(bare_matmuls, batch)
    step = bare if loss is None else partial(_step, loss, batch)
    try:
        if device == "cuda" or "compiled" in name:
            step()
        elif loss is not None:  # imports and other first-call costs
            _step(loss, Batch.draw(SHAPES["tiny"][0], str(batch.hidden.dtype).split(".")[1], device))
        return _measure(step, None if loss is None else bare, device)
    except Exception as error:
        if name == OURS:
            raise
        return {
            "note": "out of memory" if isinstance(error, torch.OutOfMemoryError) else f"failed: {error!r:.80}"
        }


def run(options: argparse.Namespace) -> dict:
    size, device = "tiny" if options.tiny else options.device, options.device
    hardware = measure.hardware(device)
    results = {
        "study": "lm",
        "contender": uqkernels.active_backend(device),
        "hardware": hardware,
        "records": [],
    }
    earlier = json.loads(options.out.read_text()) if options.out.exists() else {}
    if earlier.get("unfinished") and earlier["hardware"] == hardware:
        results["records"] = earlier["records"]
    records = {(x["op"], x["name"], tuple(x["shape"]), x["dtype"]): x for x in results["records"]}

    def save(unfinished: bool) -> None:
        results.update(records=list(records.values()), unfinished=unfinished)
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.with_suffix(".partial").write_text(json.dumps(results, indent=1) + "\n")
        options.out.with_suffix(".partial").replace(options.out)

    def add(op: str, name: str, shape: tuple, dtype: str, find: Callable[[], dict]) -> None:
        if (key := (op, name, shape, dtype)) not in records:
            records[key] = {"op": op, "name": name, "shape": shape, "dtype": dtype, **find()}
            print(*records[key].values(), flush=True)
            save(unfinished=True)

    first = SHAPES[size][0]
    for shape in SHAPES[size]:
        for dtype in DTYPES[size]:
            batch = Batch.draw(shape, dtype, device)
            for op, name, loss in _contenders(options):
                find = partial(_record, loss, name, batch, device)
                if shape != first and device == "cpu" and name not in (BARE, OURS):
                    rivals = [x for x in records.values() if x["op"] == op and x["dtype"] == dtype]
                    if not _is_worth_running(name, rivals, first, shape):
                        continue
                add(op, name, shape, dtype, find)
    long, dtype = (10 * first[0], *first[1:]), DTYPES[size][-1]
    batch = Batch.draw(long, dtype, device)
    for op in options.ops:
        step = partial(_step, partial(_ours, op), batch)
        add(op, LONG, long, dtype, lambda step=step: {"peak_bytes": measure.peak_bytes(step, device)})
    save(unfinished=False)
    return results


def _is_worth_running(name: str, records: list[dict], first: tuple, shape: tuple) -> bool:
    """At a later shape, only the peer that was fastest without stored logits, and only if it is quick."""
    seconds = {x["name"]: x["seconds"] for x in records if tuple(x["shape"]) == first and "seconds" in x}
    chunked = {key: value for key, value in seconds.items() if key != OURS and "stored" not in key}
    is_best = name in chunked and chunked[name] == min(chunked.values())
    return is_best and chunked[name] * math.prod(shape) / math.prod(first) <= _SKIP_SECONDS


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a JSON file for the results")
    parser.add_argument("--page", type=Path, help="a Markdown file whose marked section to replace")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--backend", choices=("auto", "cpu", "cuda", "triton"), default="auto")
    parser.add_argument("--ops", nargs="+", choices=list(OPS), default=list(OPS))
    parser.add_argument("--no-peers", action="store_true", help="time only this package")
    parser.add_argument("--tiny", action="store_true", help="a few numbers, to try the program")
    options = parser.parse_args(arguments)
    with uqkernels.use_backend(options.backend):
        results = run(options)
    text = lm_report.markdown(results)
    if options.page:
        fill_section(options.page, "lm", f"{lm_report.machine(results)}\n\n{text}")
    print(text)


if __name__ == "__main__":
    main()
