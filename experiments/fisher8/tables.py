"""The tables of Fisher8's report, from its records."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping

from bench.tables import table
from experiments import records as by_seed
from experiments.fisher8.ensemble import CANDIDATES
from experiments.records import Record, Records, mean_and_spread

PAPER_RATE, SWEEP = 0.005, (0.001, 0.005, 0.01, 0.05)
NAMES = {"fisher8": "Fisher8", "nll": "NLL", "beta_nll": "β-NLL", "faithful": "Faithful"}
OPTIMIZERS = {"sgd": "SGD", "adam": "Adam"}
DIGITS = {"rmse": 2, "nll": 2, "ece": 3, "coverage": 1}
RMSE_DIGITS = {"kin8nm": 3, "naval": 4, "wine_red": 3}

# Lakshminarayanan, Pritzel and Blundell (2017), to the digits that they give.
DEEP_ENSEMBLES = {
    "yacht": {"rmse": "1.58", "nll": "1.18"},
    "energy": {"rmse": "2.09", "nll": "1.38"},
    "concrete": {"rmse": "6.03", "nll": "3.06"},
    "wine_red": {"rmse": "0.64", "nll": "0.94"},
    "kin8nm": {"rmse": "0.09", "nll": "-1.20"},
    "power": {"rmse": "4.11", "nll": "2.79"},
    "naval": {"rmse": "0.00", "nll": "-5.63"},
    "protein": {"rmse": "4.71", "nll": "2.83"},
}
FISHER8_PAPER = {
    "rmse": {"yacht": "8.02", "energy": "2.99", "power": "4.54"},
    "ece": {"energy": "0.035", "concrete": "0.026", "kin8nm": "0.017"},
}


def report(records: Records) -> dict[str, str]:
    """By the name of their place in the README; a study without records has none."""
    paper, converged = records.select(study="paper", lr=PAPER_RATE), records.select(study="converged")
    steps = {"median_kl_over_radius": 0, "max_kl_over_radius": 0, "steps_over_radius": 0}
    tables = {
        "calibration": _calibration(records),
        **{f"ensemble {metric}": _ensembles(records, metric) for metric in ("rmse", "nll")},
        "ensemble choices": _choices(records),
        "shift": _shift(records),
        **{f"paper {metric}": _by_loss(paper, metric, FISHER8_PAPER[metric]) for metric in FISHER8_PAPER},
        "paper sweep": _sweep(records),
        **{f"converged {metric}": _by_loss(converged, metric) for metric in ("rmse", "nll", "coverage")},
        "mnist": _mnist(records),
        "steps": by_seed.table(records.select(study="step"), "set", steps),
        "bias": by_seed.table(records.select(study="bias"), "setting", {"std_over_true": 2}),
    }
    return {name: text for name, text in tables.items() if text.count("\n") > 1}


def summary(records: Records) -> str:
    """The means of the calibration and ensemble studies."""
    rows = []
    for own in records.select(study="ensemble", loss="fisher8"):
        name = own["set"]
        (plain,) = records.select(study="ensemble", loss="nll", set=name)
        (single,) = records.select(study="calibration", optimizer="adam", set=name)
        cells = [
            " / ".join([_mean(own, metric), _mean(plain, metric), DEEP_ENSEMBLES[name][metric]])
            for metric in ("rmse", "nll")
        ]
        rows.append([name, *cells, f"{_mean(single, 'gaussian')} → {_mean(single, 'calibrated')}"])
    header = [f"{metric}: Fisher8 / plain NLL / published" for metric in ("RMSE", "NLL")]
    return table(["set", *header, "per cent inside the 90% interval"], rows)


def _digits(row: Record, field: str) -> int:
    metric = field.removeprefix("single_")
    return RMSE_DIGITS.get(row["set"], 2) if metric == "rmse" else DIGITS.get(metric, 1)


def _mean(row: Record, field: str) -> str:
    return f"{statistics.fmean(row[field]):.{_digits(row, field)}f}" if field in row else "–"


def _cell(row: Record, field: str) -> str:
    values = row.get(field, [])
    is_wild = values and statistics.fmean(values) > 1000
    text = "> 1000" if is_wild else mean_and_spread(values, _digits(row, field))
    return text + (f" ({row['diverged']} diverged)" if row["diverged"] else "")


def _calibration(records: Records) -> str:
    rows = [
        [
            row["set"],
            OPTIMIZERS[row["optimizer"]],
            _cell(row, "gaussian"),
            _cell(row, "calibrated"),
            mean_and_spread(row["widening"], 2),
        ]
        for row in records.select(study="calibration")
    ]
    return table(["set", "optimiser", "Gaussian", "calibrated", "width, after / before"], rows)


def _ensembles(records: Records, metric: str) -> str:
    rows = []
    for own in records.select(study="ensemble", loss="fisher8"):
        plain = [_cell(row, metric) for row in records.select(study="ensemble", loss="nll", set=own["set"])]
        cells = [_cell(own, f"single_{metric}"), _cell(own, metric), *(plain or ["–"])]
        rows.append([own["set"], *cells, DEEP_ENSEMBLES[own["set"]][metric]])
    return table(["set", "one Fisher8", "five Fisher8", "five plain NLL", "published"], rows)


def _choices(records: Records) -> str:
    rows = [
        [row["set"], *(str(row["choice"].count(i)) for i in range(len(CANDIDATES))), _cell(row, "coverage")]
        for row in records.select(study="ensemble", loss="fisher8")
    ]
    return table(["set", *(f"{OPTIMIZERS[kind]} {lr}" for kind, lr in CANDIDATES), "95% coverage"], rows)


def _shift(records: Records) -> str:
    fields = [f"{x}_{y}" for x in ("moved", "shuffled") for y in ("epistemic", "aleatoric", "mahalanobis")]
    rows = [
        [row["set"], *(_mean(row, field) for field in fields)]
        for row in records.select(study="ensemble", loss="fisher8")
    ]
    return table(["set", *(field.replace("_", ": ").replace("mah", "Mah") for field in fields)], rows)


def _by_loss(rows: Iterable[Record], metric: str, published: Mapping[str, str] | None = None) -> str:
    lines = defaultdict(list)
    for row in rows:
        key = row["set"] + (f", {OPTIMIZERS[row['optimizer']]}" if "optimizer" in row else "")
        lines[key, row.get("splits")].append(_cell(row, metric))
    header = ["set", *NAMES.values(), *(["Fisher8 in the paper"] if published else [])]
    body = [
        [key, *cells, *([published.get(key, "")] if published else [])] for (key, _), cells in lines.items()
    ]
    return table(header, body)


def _sweep(records: Records) -> str:
    cells = defaultdict(lambda: defaultdict(list))
    for row in records.select(study="paper"):
        cells[row["set"]][row["loss"]].append(_mean(row, "rmse"))
    return table(
        ["set", *NAMES.values()], [[name, *map(" / ".join, x.values())] for name, x in cells.items()]
    )


def _mnist(records: Records) -> str:
    rows = [
        {
            **row,
            "noise, loss, rate": f"{row['noise']}, {NAMES.get(row['loss'], row['loss'])}, {row['lr'] or '–'}",
        }
        for row in records.select(study="mnist")
    ]
    return by_seed.table(rows, "noise, loss, rate", {"digit_accuracy": 1, "rmse": 1, "nll": 2})
