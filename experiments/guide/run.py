"""GUIDE's experiments on CIFAR-100-LT. It fills in the tables of the README.md beside it.

python -m experiments.guide.run DATA [--studies frozen remedies scratch resnet32]

With `--studies` alone it trains nothing, and writes the tables from the records.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench.tables import fill_section
from experiments.bfloat16 import InBfloat16
from experiments.data import Batches, load_images
from experiments.features import resnet18_features
from experiments.guide.images import (
    FEATURE_DIM,
    AugmentedBatches,
    deeper_backbone,
    normalize,
    refinement_block,
    small_backbone,
)
from experiments.guide.problem import Problem, train_and_measure
from experiments.guide.remedies import REMEDIES
from experiments.records import Record, Records, argument_parser, table
from experiments.report import write_report
from uqkernels.methods.guide.blocks import ResidualMLP, resnet32
from uqkernels.methods.guide.long_tail import long_tailed_subset, stratified_split

Models = dict[str, dict[str, Any] | None]

BASELINES: Models = {
    "cross-entropy": None,
    "logit adjustment": {"num_experts": 1, "levels": ()},
    "levels off": {"levels": ()},
}
RECIPES: Models = {"recommended": {}, "paper": {"recipe": "paper"}}
ABLATIONS: Models = {
    # Level 3 does nothing without level 2, so (3,) is "levels off" and (1, 3) is (1,).
    **{f"levels {levels}": {"levels": levels} for levels in ((1,), (2,), (1, 2), (2, 3))},
    **{f"policy {name}": {"gate_policy": name} for name in ("total", "inverse_frequency", "constant")},
}
FROZEN_LEARNING_RATES = (0.01, 0.03, 0.1)
EPOCHS = {"frozen": 10, "remedies": 30, "scratch": 45, "resnet32": 200}

MANUAL_PAGE = Path(__file__).parents[2] / "docs" / "guide.md"
SUMMARY = {"seeds": 0, "overall": 1, "many": 1, "medium": 1, "few": 1, "nll": 2, "error_auroc": 1}
ACCURACY = {
    "seeds": 0,
    "overall": 1,
    "many": 1,
    "medium": 1,
    "few": 1,
    "one_step": 1,
    "nll": 2,
    "cpu_seconds": 0,
}
PRIORS = {"forward": 1, "overall": 1, "backward": 1, "forward_known": 1, "backward_known": 1}
INSIDE = {
    "gate_min": 2,
    "gate_max": 2,
    "jsd": 2,
    "cosine": 2,
    "slow_step": 5,
    "epistemic_vs_rarity": 2,
    "error_auroc": 1,
}


def frozen(args: argparse.Namespace, seed: int) -> Problem:
    features, labels = resnet18_features(args.data, "cifar100/train_lt100", args.cache)
    test_features, test_labels = resnet18_features(args.data, "cifar100/test", args.cache)
    train, val = stratified_split(labels, seed=seed)
    mean, std = features[train].mean(0), features[train].std()
    features, test_features = (features - mean) / std, (test_features - mean) / std
    return Problem(
        Batches(features[train], labels[train], batch_size=128, shuffle=True),
        Batches(features[val], labels[val], batch_size=512),
        Batches(test_features, test_labels, batch_size=512),
        nn.Identity,
        ResidualMLP,
        feature_dim=features.shape[1],
        epochs=args.epochs or EPOCHS["frozen"],
        lr=0.1,
        weight_decay=5e-4,
        device=args.device,
    )


def remedies(args: argparse.Namespace, seed: int) -> Problem:
    """A development problem made of training images alone.

    A hold-out of the whole set would have one image of each rare class, too few to choose anything by. So the
    50 largest classes are thinned to a long tail (400 down to 5), and the 5,306 images left over validate.
    """
    images, labels = _images(args, "train_lt100")
    images, labels = images[labels < 50], labels[labels < 50]
    train = long_tailed_subset(labels, imbalance=80, max_count=400, seed=seed)
    rest = torch.ones_like(labels, dtype=torch.bool).index_fill(0, train, False).nonzero().flatten()
    scored, val = (rest[part] for part in stratified_split(labels[rest], 0.05, seed=seed))
    return _from_scratch(args, *((images[part], labels[part]) for part in (train, val, scored)))


def scratch(args: argparse.Namespace, seed: int) -> Problem:
    images, labels = _images(args, "train_lt100")
    train, val = ((images[part], labels[part]) for part in stratified_split(labels, seed=seed))
    problem = _from_scratch(args, train, val, _images(args, "test"))
    return replace(problem, backbone=deeper_backbone, epochs=args.epochs or EPOCHS["scratch"])


def full_recipe(args: argparse.Namespace, seed: int) -> Problem:
    """The usual protocol: ResNet-32 for 200 epochs at batch 128."""
    problem = scratch(args, seed)
    problem.train.batch_size = 128
    changes = {"epochs": args.epochs or EPOCHS["resnet32"], "weight_decay": 5e-4, "max_steps": args.max_steps}
    return replace(problem, backbone=lambda: InBfloat16(resnet32()), **changes)


def _images(args: argparse.Namespace, name: str) -> tuple[Tensor, Tensor]:
    images, labels = load_images(args.data, f"cifar100/{name}")
    return normalize(images).bfloat16(), labels


def _from_scratch(args: argparse.Namespace, *sets: tuple[Tensor, Tensor]) -> Problem:
    train, val, scored = sets
    return Problem(
        AugmentedBatches(*train, batch_size=64),
        Batches(*val, batch_size=128),
        Batches(*scored, batch_size=128),
        small_backbone,
        refinement_block,
        FEATURE_DIM,
        epochs=args.epochs or EPOCHS["remedies"],
        lr=0.1,
        weight_decay=2e-3,
        device=args.device,
    )


def frozen_learning_rate(args: argparse.Namespace, records: Records, name: str) -> float:
    """The one with the best validation accuracy over the seeds. Models of several experts share one."""
    name = name if name in BASELINES else "levels off"
    accuracy = dict.fromkeys(FROZEN_LEARNING_RATES, 0.0)
    for seed in args.seeds:
        problem = frozen(args, seed)
        for lr in FROZEN_LEARNING_RATES:
            measure = partial(train_and_measure, replace(problem, scored=problem.val, lr=lr), BASELINES[name])
            key = {"study": "frozen_rates", "model": name, "epochs": problem.epochs, "lr": lr, "seed": seed}
            accuracy[lr] += records.run(measure, **key)["overall"]
    return max(accuracy, key=accuracy.get)


STUDIES = {
    "frozen": (frozen, BASELINES | RECIPES | ABLATIONS),
    "remedies": (remedies, REMEDIES),
    "scratch": (scratch, BASELINES | RECIPES),
    "resnet32": (full_recipe, BASELINES | RECIPES),
}


def recorded(args: argparse.Namespace, records: Records, study: str, models: Models) -> list[Record]:
    """Every seed's records of these models, in their order. The first of each says how many there are."""
    key = {
        "epochs": args.epochs or EPOCHS[study],
        "max_steps": args.max_steps if study == "resnet32" else None,
    }
    groups = [records.select(study=study, model=name, **key) for name in models]
    return [row for group in groups if group for row in ({**group[0], "seeds": len(group)}, *group[1:])]


def main() -> None:
    parser = argument_parser(__doc__, __file__)
    parser.add_argument("--studies", nargs="*", choices=STUDIES, default=["frozen", "remedies", "scratch"])
    parser.add_argument("--models", nargs="+", help="only these rows of the tables")
    parser.add_argument("--epochs", type=int, help="replaces each study's own schedule")
    parser.add_argument("--max-steps", type=int, help="cuts the resnet32 study short, to try it out")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    known = {name for study in args.studies for name in STUDIES[study][1]}
    if unknown := set(args.models or ()) - known:
        parser.error(f"--models has {sorted(unknown)}; these studies have {sorted(known)}")
    records = Records(args.results / "guide.jsonl")
    for study in args.studies:
        make_problem, models = STUDIES[study]
        models = {name: options for name, options in models.items() if name in (args.models or models)}
        lrs = (
            {name: frozen_learning_rate(args, records, name) for name in models} if study == "frozen" else {}
        )
        for seed in args.seeds:
            problem = make_problem(args, seed)
            key = {"study": study, "epochs": problem.epochs, "max_steps": problem.max_steps, "seed": seed}
            for name, options in models.items():
                tuned = replace(problem, lr=lrs.get(name, problem.lr))
                resumes = study == "resnet32" and problem.max_steps is None
                checkpoint = (
                    args.cache / f"guide-resnet32 {name} {problem.epochs} {seed}.pt" if resumes else None
                )
                measure = partial(train_and_measure, tuned, options, checkpoint)
                records.run(measure, model=name, lr=tuned.lr, **key)

    tables = {}
    for study, (_, models) in STUDIES.items():
        if rows := recorded(args, records, study, models):
            parts = {"accuracy": ACCURACY, "priors": PRIORS, "inside": INSIDE}
            tables |= {f"{study} {part}": table(rows, "model", columns) for part, columns in parts.items()}
    write_report(__file__, args.results, tables)
    if args.results.resolve() == Path(__file__).parent.resolve() and not args.epochs:
        rows = recorded(args, records, "frozen", BASELINES | RECIPES)
        fill_section(MANUAL_PAGE, "results", f"\n{table(rows, 'model', SUMMARY)}\n")


if __name__ == "__main__":
    main()
