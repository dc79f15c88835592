"""Chooses FeatureDensity's constants on in-distribution data and held-back classes.

The rule: of the settings that have a cap and raise no problem's NLL by more than 0.01, the one whose
`strength` has the best mean AUROC against the held-back classes. All the problems choose the defaults, and
the frozen classifiers choose ETN's constants.
"""

import statistics
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import torch

from bench.tables import table
from experiments.density.held_back import PROBLEMS, Problem
from experiments.records import Records, argument_parser
from experiments.report import write_report
from uqkernels import metrics
from uqkernels.nn import FeatureDensity

# A full covariance is no candidate for a default, since it does not fit in memory with many classes.
GAUSSIANS = {"normalize": (False, True), "covariance": ("tied", "diagonal"), "shrinkage": (0.01, 0.1, 0.5)}
SCALES = {
    "quantile": (0.01, 0.05, 0.25),
    "exponent": (0.3, 1.0, 3.0, 10.0),
    "cap_quantile": (0.1, 0.5, 0.9, None),
}
MAX_NLL_RISE = 0.01
CHOICES = {"defaults": tuple(PROBLEMS), "ETN": ("cifar", "mnist", "sst2")}

# For each value of the six settings, each problem's AUROC (if it has one) and rise in NLL.
Results = dict[tuple[Any, ...], dict[str, tuple[float | None, float]]]


def grid(axes: dict[str, tuple[Any, ...]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def score(problem: Problem, scale: torch.Tensor | None) -> tuple[float | None, float]:
    labels, known = problem.scored.labels, problem.scored.labels >= 0
    result = problem.uncertainty(problem.scored.logits, scale=scale, return_probs=True)
    auroc = None if known.all() else 100 * metrics.auroc(result.strength[known], result.strength[~known])
    return auroc, metrics.nll(result.probs[known], labels[known])


def sweep(problem: Problem, gaussians: dict[str, Any]) -> list[tuple[float | None, float]]:
    """The score of every entry of SCALES. The Gaussians are fitted once, as `fit` would without held_out."""
    fitting, scored = problem.fitting, problem.scored
    density = FeatureDensity(fitting.features.shape[1], fitting.logits.shape[1], **gaussians)
    density.fit([(fitting.features, fitting.labels)])
    held_out, log_density = density.log_density(fitting.features[9::10]), density.log_density(scored.features)
    fitting_strength, strength = (problem.uncertainty(rows.logits).strength for rows in (fitting, scored))
    scores, plain_nll = [], score(problem, None)[1]
    for setting in grid(SCALES):
        density.exponent, density.cap_quantile = setting["exponent"], setting["cap_quantile"]
        density._standardize(held_out, setting["quantile"])
        if density.cap_quantile is not None:
            density.fit_cap(fitting_strength)
        auroc, nll = score(problem, density.scale(log_density, strength))
        scores.append((auroc, nll - plain_nll))
    return scores


def mean(values: Any, digits: int) -> float | None:
    return None if None in values else round(statistics.fmean(values), digits)


def measure(problems: Callable[[], list[Problem]], gaussians: dict[str, Any]) -> dict[str, Any]:
    by_setting = [
        list(zip(*x, strict=True)) for x in zip(*(sweep(p, gaussians) for p in problems()), strict=True)
    ]
    return {
        "plain_auroc": mean([score(problem, None)[0] for problem in problems()], 2),
        "auroc": [mean(aurocs, 2) for aurocs, _ in by_setting],
        "nll_rise": [mean(rises, 4) for _, rises in by_setting],
    }


def results_of(records: list[dict[str, Any]]) -> Results:
    results: Results = {}
    for row in records:
        for scale, *scores in zip(grid(SCALES), row["auroc"], row["nll_rise"], strict=True):
            setting = (*(row[name] for name in GAUSSIANS), *scale.values())
            results.setdefault(setting, {})[row["problem"]] = tuple(scores)
    return results


def summary(scores: dict[str, tuple[float | None, float]]) -> tuple[float, float]:
    """The mean AUROC, and the worst rise in NLL."""
    aurocs, rises = zip(*scores.values(), strict=True)
    return statistics.fmean(auroc for auroc in aurocs if auroc is not None), max(rises)


def choose(results: Results) -> dict[str, Any]:
    # Without a cap nothing bounds the evidence of a large input, which a held-back class does not show.
    allowed = [x for x, scores in results.items() if x[-1] is not None and summary(scores)[1] <= MAX_NLL_RISE]
    best = max(allowed, key=lambda setting: summary(results[setting])[0])
    return dict(zip(GAUSSIANS | SCALES, best, strict=True))


def neighbours(records: list[dict[str, Any]]) -> str:
    """A table of the chosen setting, and of those that differ from it in one place."""
    results = results_of(records)
    chosen = choose(results)
    settings = {"chosen: " + ", ".join(f"`{name}={value!r}`" for name, value in chosen.items()): chosen}
    for name, values in (GAUSSIANS | SCALES).items():
        settings |= {f"`{name}={x!r}`": chosen | {name: x} for x in values if x != chosen[name]}
    plain = {row["problem"]: (row["plain_auroc"], 0.0) for row in records}
    rows = {name: results[tuple(setting.values())] for name, setting in settings.items()} | {
        "no density": plain
    }
    names = [name for name, (auroc, _) in plain.items() if auroc is not None]
    return table(
        ["", *names, "mean", "largest rise in NLL"],
        [
            [row, *(f"{x[name][0]:.1f}" for name in names), f"{summary(x)[0]:.1f}", f"{summary(x)[1]:.3f}"]
            for row, x in rows.items()
        ],
    )


def main() -> None:
    parser = argument_parser(__doc__, __file__)
    parser.set_defaults(seeds=[0, 1, 2, 3, 4, 5])
    args = parser.parse_args()

    @cache
    def problems(name: str) -> list[Problem]:
        made = []
        for seed in args.seeds:
            torch.manual_seed(seed)
            made.append(PROBLEMS[name](args.data, args.cache, seed))
        return made

    records = Records(args.results / "choice.jsonl")
    rows = [
        records.run(
            partial(measure, partial(problems, name), setting), problem=name, seeds=args.seeds, **setting
        )
        for name in PROBLEMS
        for setting in grid(GAUSSIANS)
    ]
    tables = {
        f"choice of {name}": neighbours([row for row in rows if row["problem"] in names])
        for name, names in CHOICES.items()
    }
    write_report(__file__, args.results, tables)


if __name__ == "__main__":
    main()
