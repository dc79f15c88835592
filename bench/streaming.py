"""Times an update of `StreamingDecomposition` beside `entropy` and a copy: `python -m bench.streaming`."""

import argparse
from pathlib import Path

import torch

import uqkernels as uq
from bench import measure
from bench.tables import fill_section, table

# A member's shape, and its class axis; None is `sigmoid=True`.
MEMBERS = (
    ((1, 4, 128, 128, 128), 1),
    ((8, 19, 256, 256), 1),
    ((256, 50257), -1),
    ((4096, 1000), -1),
    ((65536, 10), -1),
    ((1, 1, 128, 128, 128), None),
)


def timed(shape: tuple[int, ...], dim: int | None, device: str, rounds: int) -> dict[str, float]:
    options: dict = {"sigmoid": True} if dim is None else {"dim": dim}
    stream, member = uq.StreamingDecomposition(**options), 2 * torch.randn(shape, device=device)
    stream.update(2 * torch.randn(shape, device=device))
    copy = torch.empty_like(member)
    steps = {
        "update": lambda: stream.update(member),
        "entropy": lambda: uq.entropy(member, **options),
        "copy": lambda: copy.copy_(member),
    }
    return measure.median_seconds(steps, device, rounds)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--page", type=Path, help="a Markdown file whose marked section to replace")
    options = parser.parse_args(arguments)
    rows = []
    for shape, dim in MEMBERS:
        seconds = timed(shape, dim, options.device, options.rounds)
        name = "×".join(map(str, shape)) + (", `sigmoid=True`" if dim is None else "")
        ratio = seconds["update"] / (seconds["entropy"] + seconds["copy"])
        rows.append([name, *(f"{1e3 * x:.3g}" for x in seconds.values()), f"{ratio:.1f}"])
    text = table(["member", "update ms", "`entropy` ms", "copy ms", "update over their sum"], rows)
    print(text)
    if options.page:
        fill_section(options.page, "streaming", text)


if __name__ == "__main__":
    main()
