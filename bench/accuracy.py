"""Maps the error against concentration and ensemble spread, beside stock float32 PyTorch."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Dirichlet, kl_divergence

import uqkernels as uq
from bench import textbook
from bench.tables import fill_section, table

CLASSES = (2, 10, 100, 1000, 10_000)
ROWS, MEMBERS = 32, 5


class Study(NamedTuple):
    name: str
    axis: str
    exponents: range
    draw: Callable[[float, int], Tensor]  # inputs, from a position on the axis and the number of classes
    fused: Callable[[Tensor], Tensor]
    stock: Callable[[Tensor], Tensor]


def _evidence(largest: float, classes: int) -> Tensor:
    return largest ** torch.rand(ROWS, classes).index_fill(1, torch.tensor(0), 1)


def _ensemble(spread: float, classes: int) -> Tensor:
    return 2 * torch.randn(ROWS, 1, classes) + spread * torch.randn(ROWS, MEMBERS, classes)


STUDIES = (
    Study(
        "Dirichlet KL",
        "largest evidence",
        range(1, 14),
        lambda largest, classes: 1 + _evidence(largest, classes),
        uq.dirichlet_kl,
        lambda alpha: kl_divergence(Dirichlet(alpha), Dirichlet(torch.ones_like(alpha))),
    ),
    Study(
        "Dirichlet mutual information",
        "largest evidence",
        range(1, 14),
        lambda largest, classes: _evidence(largest, classes).log(),
        lambda logits: uq.dirichlet_uncertainty(logits).epistemic,
        lambda logits: textbook.dirichlet_uncertainty(logits)[0],
    ),
    Study(
        "JSD of an ensemble",
        "spread of the logits",
        range(-5, 2),
        _ensemble,
        lambda logits: uq.uncertainty_decomposition(logits, member_dim=1).epistemic,
        lambda logits: textbook.uncertainty_decomposition(logits)[0],
    ),
)


def errors(study: Study, classes: tuple[int, ...] = CLASSES) -> Tensor:
    """The worst relative errors, [uqkernels and stock, classes, exponents]."""
    torch.manual_seed(0)
    found = torch.empty(2, len(classes), len(study.exponents))
    for row, count in enumerate(classes):
        for column, exponent in enumerate(study.exponents):
            x = study.draw(10.0**exponent, count)
            exact = study.fused(x.double())
            with uq.use_backend("cpu"):
                results = torch.stack([study.fused(x), study.stock(x)])
            found[:, row, column] = (results / exact - 1).abs().amax(1)
    return found


def plot(maps: list[Tensor], path: Path) -> None:
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.6), layout="constrained")
    grid = figure.subplots(2, len(STUDIES), sharex="col", sharey=True)
    for column, (study, pair) in enumerate(zip(STUDIES, maps, strict=True)):
        for axes, name, values in zip(grid[:, column], ("uqkernels", "stock"), pair, strict=True):
            image = axes.pcolormesh(
                study.exponents, range(len(CLASSES)), values, norm=LogNorm(1e-7, 1), cmap="magma_r"
            )
            axes.set_title(f"{study.name}: {name}", fontsize=10)
        axes.set_xticks(study.exponents[::2], [f"$10^{{{exponent}}}$" for exponent in study.exponents[::2]])
        axes.set_xlabel(study.axis)
    for axes in grid[:, 0]:
        axes.set_yticks(range(len(CLASSES)), [f"{count:,}" for count in CLASSES])
        axes.set_ylabel("classes")
    figure.colorbar(image, ax=grid, label="worst relative error", extend="both")
    figure.savefig(path, dpi=100)


def markdown(maps: list[Tensor]) -> str:
    rows = []
    for study, pair in zip(STUDIES, maps, strict=True):
        for column in range(1, len(study.exponents), len(study.exponents) // 3):
            cells = [f"{error:.0e}" for error in pair[:, CLASSES.index(10), column]]
            rows.append([study.name, f"{study.axis} 1e{study.exponents[column]}", *cells])
    return table(["result", "at", "uqkernels", "stock float32"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="an image file for the map")
    parser.add_argument("--page", type=Path, help="a Markdown file whose marked section to replace")
    options = parser.parse_args()
    maps = [errors(study) for study in STUDIES]
    print(markdown(maps))
    if options.plot:
        plot(maps, options.plot)
    if options.page:
        fill_section(options.page, "accuracy", markdown(maps))


if __name__ == "__main__":
    main()
