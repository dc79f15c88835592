"""Fisher8's evidence. It fills in the tables of the README beside it, and the one in docs/fisher8.md.

python -m experiments.fisher8.run DATA [--studies calibration ensemble paper converged mnist diagnostics]
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

from bench.tables import fill_section
from experiments.fisher8 import converged, ensemble, mnist, tables, uci
from experiments.records import Record, Records, argument_parser
from experiments.report import write_report
from uqkernels.methods.fisher8.model import LOSSES


def calibration(args: argparse.Namespace, records: Records) -> None:
    for name in args.sets:
        splits = uci.load_splits(args.data, name)
        for optimizer, lr in ensemble.CANDIDATES[:2]:
            cache = args.cache / "fisher8" / f"{name}-single-{optimizer}.pt"
            measure = partial(over_splits, ensemble.calibration, splits, optimizer, lr, cache)
            records.run(measure, study="calibration", set=name, optimizer=optimizer, splits=len(splits))


def ensembles(args: argparse.Namespace, records: Records) -> None:
    for loss, name in product(("fisher8", "nll"), args.sets):
        splits = uci.load_splits(args.data, name)
        cache = args.cache / "fisher8" / f"{name}-ensemble-{loss}.pt"
        measure = partial(over_splits, ensemble.ensembles, splits, loss, cache)
        records.run(measure, study="ensemble", set=name, loss=loss, splits=len(splits))


def paper(args: argparse.Namespace, records: Records) -> None:
    for name in args.sets:
        splits = uci.load_splits(args.data, name)
        for lr, loss in product(tables.SWEEP, LOSSES):
            measure = partial(over_splits, uci.paper_protocol, splits, loss, lr)
            records.run(measure, study="paper", set=name, lr=lr, loss=loss)


def until_converged(args: argparse.Namespace, records: Records) -> None:
    for name in args.sets:
        count = args.splits or (20 if name in uci.SETS[:3] else 3)
        splits = uci.load_splits(args.data, name)[:count]
        for optimizer, loss in product(converged.LEARNING_RATES, LOSSES):
            measure = partial(over_splits, converged.converged, splits, loss, optimizer)
            records.run(
                measure, study="converged", set=name, optimizer=optimizer, loss=loss, splits=len(splits)
            )


def rotated_mnist(args: argparse.Namespace, records: Records) -> None:
    for noise in mnist.NOISES:
        # Learning rates are chosen once, with seed 0, on images held out of MNIST's training set.
        training, validation, _ = mnist.load_rotated(args.data, noise, seed=0)
        lrs = {"untrained": None}
        for loss in LOSSES:
            measure = partial(mnist.validation_scores, training, validation, loss)
            key = {"study": "mnist_rates", "noise": noise, "loss": loss}
            trials = [records.run(partial(measure, lr), lr=lr, **key) for lr in mnist.LEARNING_RATES]
            lrs[loss] = min((trial["nll"], trial["lr"]) for trial in trials if "nll" in trial)[1]
        for seed in args.seeds:
            training, _, test = mnist.load_rotated(args.data, noise, seed)
            for name, lr in lrs.items():
                measure = partial(mnist.probe_scores, training, test, name if lr else "nll", lr)
                records.run(measure, study="mnist", noise=noise, loss=name, lr=lr, seed=seed)


def diagnostics(args: argparse.Namespace, records: Records) -> None:
    for name, seed in product(uci.SETS[:3], args.seeds):
        splits = uci.load_splits(args.data, name)
        measure = partial(uci.step_sizes, splits[seed % len(splits)], seed)
        records.run(measure, study="step", set=name, seed=seed)
    for (normalize, size), seed in product(
        [("batch", 4), ("batch", 16), ("batch", 64), ("point", 64)], args.seeds
    ):
        measure = partial(uci.std_bias, seed, size, normalize)
        records.run(measure, study="bias", setting=f"{normalize}, {size} rows", seed=seed)


def over_splits(run: Callable[..., list[dict[str, float] | None]], *arguments: object) -> Record:
    """Each metric as a list over the splits that stayed finite."""
    results = run(*arguments)
    columns = defaultdict(list)
    for result in filter(None, results):
        for metric, value in result.items():
            columns[metric].append(float(f"{value:.4g}"))
    return {**columns, "diverged": results.count(None)}


STUDIES = {
    "calibration": calibration,
    "ensemble": ensembles,
    "paper": paper,
    "converged": until_converged,
    "mnist": rotated_mnist,
    "diagnostics": diagnostics,
}


def main() -> None:
    parser = argument_parser(__doc__, __file__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--sets", nargs="+", choices=uci.SETS, default=uci.SETS)
    parser.add_argument("--splits", type=int, help="of the converged study (20 of three small sets, else 3)")
    args = parser.parse_args()
    records = Records(args.results / "fisher8.jsonl")
    for study in args.studies:
        STUDIES[study](args, records)
    write_report(__file__, args.results, tables.report(records))
    folder = Path(__file__).resolve().parent
    if args.results.resolve() == folder:
        fill_section(folder.parents[1] / "docs" / "fisher8.md", "results", f"\n{tables.summary(records)}\n")


if __name__ == "__main__":
    main()
