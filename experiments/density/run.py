"""The density with the constants that `choose` found, on the test and out-of-distribution sets.

classifiers   ETN with and without its support, beside the softmax and distances in feature space
segmentation  the scenes of examples/segmentation.py, with a disc of a colour that training never showed
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import tables
from experiments.data import Batches
from experiments.density import discs
from experiments.etn.run import Scorer, etn, softmax
from experiments.etn.tasks import TASKS, Pair, Task
from experiments.records import Record, Records, argument_parser, mean_and_spread, table
from experiments.report import write_report
from uqkernels import EvidentialUncertainty, fit, metrics
from uqkernels.methods import GEM
from uqkernels.nn import FeatureDensity

DOCS = Path(__file__).parents[2] / "docs"
NEIGHBOUR = 10
KNOWN = (discs.RED, discs.GREEN)


def mahalanobis(fitting: tuple[Pair, Tensor], normalize: bool) -> Scorer:
    """Class Gaussians with one covariance, on all the fitting rows."""
    (logits, hidden), labels = fitting
    options = {"normalize": normalize, "quantile": None, "cap_quantile": None}
    density = FeatureDensity(hidden.shape[1], logits.shape[1], **options)
    density.fit([(hidden, labels)])
    return lambda x: {"novelty": density.log_density(x[1])}


def nearest_neighbours(fitting: tuple[Pair, Tensor]) -> Scorer:
    """The cosine with the tenth nearest fitting row."""
    known = F.normalize(fitting[0][1])
    return lambda x: {"novelty": (F.normalize(x[1]) @ known.T).topk(NEIGHBOUR).values[:, -1]}


CLASSIFIERS: dict[str, Callable[..., Scorer]] = {
    "maximum softmax": softmax,
    "temperature scaling": partial(softmax, scaled=True),
    "ETN": etn,
    "ETN, `support=True`": partial(etn, support=True),
    "Mahalanobis": partial(mahalanobis, normalize=False),
    "Mahalanobis, unit length": partial(mahalanobis, normalize=True),
    "nearest neighbours": nearest_neighbours,
}


def measure_classifier(task: Task, make: Callable[..., Scorer]) -> dict[str, Any]:
    outputs = task.outputs()
    score, (x, labels) = make(outputs.fitting), outputs.test
    known = score(x)
    result: dict[str, Any] = {
        name: 100 * metrics.auroc(known["novelty"], score(pair)["novelty"])
        for name, pair in task.unknown().items()
    }
    if "probs" in known:
        correct = known["prediction"] == labels
        result["NLL"] = metrics.nll(known["probs"], labels)
        result["errors"] = 100 * metrics.auroc(known["confidence"][correct], known["confidence"][~correct])
        result["predictions_unchanged"] = torch.equal(known["prediction"], x[0].argmax(1))
    return result


def head(with_density: bool) -> Callable[[Tensor], EvidentialUncertainty]:
    backbone, head = discs.trained(KNOWN)
    images, labels = discs.scenes(64, KNOWN)
    features, density = backbone(images), FeatureDensity(discs.FEATURES, 3, dim=1)
    density.fit([(features, labels, head.uncertainty(head(features)).strength)])

    def predict(images: Tensor) -> EvidentialUncertainty:
        features = backbone(images)
        scale = density(features, head.uncertainty(head(features)).strength) if with_density else None
        return head.uncertainty(head(features), scale=scale)

    return predict


def gem() -> Callable[[Tensor], EvidentialUncertainty]:
    """It gets as many steps as the head, in three epochs."""
    model = GEM(discs.network(), discs.FEATURES, 3, "core", width=16, dim=1)
    train = Batches(*discs.scenes(8 * discs.STEPS // 3, KNOWN), batch_size=8, shuffle=True)
    fit(model, train, epochs=3, lr=1e-2, progress=False)
    return model.predict


SEGMENTERS = {
    "`EvidentialHead`": partial(head, with_density=False),
    "`EvidentialHead` and `FeatureDensity`": partial(head, with_density=True),
    '`GEM(..., "core", dim=1)`': gem,
}


def measure_segmenter(make: Callable[[], Callable[[Tensor], EvidentialUncertainty]]) -> dict[str, float]:
    predict = make()
    (images, labels), (odd_images, odd_labels) = (
        discs.scenes(32, KNOWN),
        discs.scenes(32, (*KNOWN, discs.BLUE)),
    )
    result, strength = predict(images), predict(odd_images).strength
    right, blue = result.prediction == labels, odd_labels == discs.BLUE
    return {
        "pixel accuracy": 100 * right.double().mean().item(),
        "wrong pixels": 100 * metrics.auroc(result.confidence[right], result.confidence[~right]),
        "blue pixels": 100 * metrics.auroc(strength[~blue], strength[blue]),
    }


SETS = {
    "cifar": ("CIFAR-100", "Fashion-MNIST"),
    "sst2": ("OpenBookQA", "MMLU", "customer reviews"),
    "openbookqa": ("MMLU",),
}
TITLES = {"cifar": "CIFAR-10", "sst2": "SST-2", "openbookqa": "OpenBookQA"}


def overview(records: Records) -> str:
    """The means of all tasks in one table, with a column for each model."""

    def cell(rows: list[Record], field: str) -> str:
        values = [row[field] for row in rows if field in row]
        return mean_and_spread(values, 3 if field == "NLL" else 1).partition(" ±")[0]

    rows = [
        [
            f"{TITLES[task]}: NLL" if field == "NLL" else f"AUROC against {field}",
            *(cell(records.select(task=task, model=model), field) for model in CLASSIFIERS),
        ]
        for task, sets in SETS.items()
        for field in ("NLL", *sets)
    ]
    return tables.table(["", *CLASSIFIERS], rows)


def main() -> None:
    parser = argument_parser(__doc__, __file__)
    parser.add_argument(
        "--tasks", nargs="+", choices=[*TASKS, "segmentation"], default=[*TASKS, "segmentation"]
    )
    args = parser.parse_args()

    records = Records(args.results / "density.jsonl")
    for task in args.tasks:
        if task == "segmentation":
            measures = {name: partial(measure_segmenter, make) for name, make in SEGMENTERS.items()}
        else:
            frozen = TASKS[task](args.data, args.cache)
            measures = {name: partial(measure_classifier, frozen, make) for name, make in CLASSIFIERS.items()}
        for model, measure in measures.items():
            for seed in args.seeds:
                records.run(measure, task=task, model=model, seed=seed)

    columns = {task: {"NLL": 3, "errors": 1, **dict.fromkeys(sets, 1)} for task, sets in SETS.items()}
    columns["segmentation"] = {"pixel accuracy": 2, "wrong pixels": 1, "blue pixels": 1}
    report = {task: table(records.select(task=task), "model", fields) for task, fields in columns.items()}
    write_report(__file__, args.results, {task: report[task] for task in args.tasks})
    if args.results.resolve() == Path(__file__).parent:
        tables.fill_section(DOCS / "etn.md", "results", f"\n{overview(records)}\n")
        tables.fill_section(DOCS / "segmentation.md", "results", f"\n{report['segmentation']}\n")


if __name__ == "__main__":
    main()
