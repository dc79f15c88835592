"""ETN against the frozen model's own softmax, its energy and temperature scaling.

test      fit on the held-out data; score on the test and out-of-distribution sets
remedies  from the paper's recipe to the recommended one, a change at a time, without any test data:
          fit on one half of the held-out data and score on the other
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from experiments.data import Batches, split_indices, take
from experiments.etn.tasks import TASKS, Outputs, Pair
from experiments.records import Records, argument_parser, table
from experiments.report import write_report
from uqkernels import active_backend, fit, metrics
from uqkernels.methods import ETN
from uqkernels.methods.etn.temperature import fit_temperature

STEPS, BATCH_SIZE = 500, 64
# From (logits, hidden) to `prediction`, `probs`, and scores that are higher where the model is surer.
Scorer = Callable[[Pair], dict[str, Tensor]]


def softmax(fitting: tuple[Pair, Tensor], scaled: bool = False, energy: bool = False) -> Scorer:
    temperature = fit_temperature([(fitting[0][0], fitting[1])]) if scaled else 1

    def score(x: Pair) -> dict[str, Tensor]:
        logits = x[0].double() / temperature
        confidence, prediction = logits.softmax(1).max(1)
        own = logits.logsumexp(1) if energy else confidence
        return {"prediction": prediction, "probs": logits.softmax(1), "confidence": own, "novelty": own}

    return score


def etn(fitting: tuple[Pair, Tensor], steps: int = STEPS, **options: Any) -> Scorer:
    logits, hidden = fitting[0]
    model = ETN(hidden.shape[1], logits.shape[1], **options)
    loader = Batches(*fitting, batch_size=BATCH_SIZE, shuffle=True)
    if steps:
        fit(model, loader, epochs=steps, max_steps=steps, progress=False)
    else:
        model.prepare(loader)

    def score(x: Pair) -> dict[str, Tensor]:
        result = model.predict(x)
        scores = {"confidence": result.confidence, "novelty": result.strength, "epistemic": -result.epistemic}
        return {"prediction": result.prediction, "probs": result.probs, **scores}

    return score


CHANGES: dict[str, dict[str, Any]] = {
    "paper": {"recipe": "paper"},
    "+ centred logits": {"center": True},
    "+ likelihood loss": {"kl": None},
    "+ exp, prior at 1/T": {"activation": "exp", "prior_from_temperature": True},
    "+ λ = 1": {"prior_weight": 1.0},
    "+ b from 0.01 (recommended)": {"initial_b": 0.01},
}
BASELINES = {"maximum softmax": softmax, "temperature scaling": partial(softmax, scaled=True)}
MODELS: dict[str, dict[str, Callable[..., Scorer]]] = {
    "test": {
        **BASELINES,
        "energy": partial(softmax, energy=True),
        **{
            f"{recipe}, {transform}": partial(etn, recipe=recipe, transform=transform)
            for recipe in ("paper", "recommended")
            for transform in ("scalar", "vector", "matrix")
        },
        "paper, scalar, reverse KL": partial(etn, recipe="paper", kl="reverse"),
        "paper, scalar, untrained": partial(etn, recipe="paper", steps=0),
        "recommended, scalar, untrained": partial(etn, steps=0),
    },
    "remedies": {
        **BASELINES,
        **{
            name: partial(etn, **options)
            for name, options in zip(CHANGES, accumulate(CHANGES.values(), dict.__or__), strict=True)
        },
    },
}


def measure(outputs: Outputs, study: str, make: Callable[..., Scorer], seed: int) -> dict[str, Any]:
    fitting, (x, labels) = outputs.fitting, outputs.test
    if study == "remedies":
        size = len(fitting[1])
        fitting, (x, labels) = (take(fitting, rows) for rows in split_indices(size, size // 2, seed))
    score = make(fitting)
    known = score(x)
    correct = known["prediction"] == labels
    pairs = {"error": (known["confidence"][correct], known["confidence"][~correct])}
    if study == "test":
        unknown = score(outputs.ood)
        pairs["ood"] = known["novelty"], unknown["novelty"]
        if "epistemic" in known:
            pairs["ood_epistemic"] = known["epistemic"], unknown["epistemic"]
    return {
        "backend": active_backend(),
        "accuracy": 100 * correct.double().mean().item(),
        "predictions_unchanged": torch.equal(known["prediction"], x[0].argmax(1)),
        "nll": metrics.nll(known["probs"], labels),
        "ece": metrics.ece(known["probs"], labels),
        **{f"{name}_auroc": 100 * metrics.auroc(*pair) for name, pair in pairs.items()},
        **{f"{name}_aupr": 100 * metrics.aupr(*pair) for name, pair in pairs.items()},
    }


def task_table(rows: list[dict[str, Any]]) -> str:
    ranks = ("error_auroc", "error_aupr", "ood_auroc", "ood_aupr", "ood_epistemic_auroc")
    kept = "Every row has" if all(row["predictions_unchanged"] for row in rows) else "Some rows lack"
    return (
        f"{table(rows, 'model', {'nll': 3, 'ece': 3, **dict.fromkeys(ranks, 1)})}\n\n"
        f"{kept} the frozen model's predictions, of which {rows[0]['accuracy']:.1f}% are right."
    )


def main() -> None:
    parser = argument_parser(__doc__, __file__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--studies", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()

    records = Records(args.results / "etn.jsonl")
    for task in args.tasks:
        outputs = TASKS[task](args.data, args.cache).outputs()
        for study in args.studies:
            for name, make in MODELS[study].items():
                for seed in args.seeds:
                    run = partial(measure, outputs, study, make, seed)
                    records.run(run, task=task, study=study, model=name, seed=seed)
        if "test" in args.studies:
            write_report(__file__, args.results, {task: task_table(records.select(task=task, study="test"))})
    if "remedies" in args.studies:
        rows = [{"model": row["model"], row["task"]: row["nll"]} for row in records.select(study="remedies")]
        write_report(__file__, args.results, {"remedies": table(rows, "model", dict.fromkeys(TASKS, 3))})


if __name__ == "__main__":
    main()
