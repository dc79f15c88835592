"""GEM against softmax, plain EDL and the density alone.

mnist       a small CNN on MNIST, against KMNIST and Fashion-MNIST
cifar       frozen ResNet-18 features of CIFAR-10, against CIFAR-100
remedies    variations tried without any test data: seven CIFAR-10 classes known, three held back
pretrained  an ImageNet ResNet-18, briefly fine-tuned on CIFAR-10 under each kind of spectral normalisation
resnet18    the paper's full recipe: a spectrally normalised ResNet-18 from scratch, 100 epochs
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench import tables
from experiments.data import Batches, load_images, split_indices, take
from experiments.features import resnet18_features
from experiments.gem.models import CNN_FEATURES, Baseline, cifar_resnet18, pretrained_resnet18, small_cnn
from experiments.records import Records, argument_parser, mean_and_spread, table
from experiments.report import write_report
from uqkernels import active_backend, fit, metrics
from uqkernels.methods import GEM, Method, apply_spectral_norm

BATCH_SIZE = 128
Labelled = tuple[Tensor, Tensor]
# The sign that makes each score higher on in-distribution inputs.
SCORES = {"confidence": 1, "strength": 1, "epistemic": -1, "log_density": 1, "energy": -1}

VARIANTS = {
    f"{variant}, {recipe}": {"variant": variant, "recipe": recipe}
    for recipe in ("paper", "recommended")
    for variant in ("core", "mix", "fi")
}
STANDARDIZED = {"fi, paper, standardised ρ": {"recipe": "paper", "density": "standardized"}}
MODELS: dict[str, dict[str, dict[str, Any]]] = {
    "mnist": {
        "softmax": {"evidential": False},
        "plain EDL": {"evidential": True},
        **VARIANTS,
        **STANDARDIZED,
        **{f"fi, K = {heads}": {"num_heads": heads} for heads in (1, 2, 4)},
        "fi, no VOS": {"virtual_outliers": 0},
        "fi, no spectral norm": {"spectral_norm": False},
    },
    "cifar": {
        "softmax": {"evidential": False},
        "plain EDL": {"evidential": True},
        **VARIANTS,
        **STANDARDIZED,
    },
    "remedies": {
        "softmax": {"evidential": False},
        "core": {"variant": "core"},
        "mix": {"variant": "mix"},
        "mix, no head loss": {"variant": "mix", "head_weight": 0.0},
        "mix, balanced router": {"variant": "mix", "balance_weight": 0.1},
        "mix, balanced router, K = 8": {"variant": "mix", "balance_weight": 0.1, "num_heads": 8},
        "mix, density off": {"variant": "mix", "density": "off"},
    },
    "pretrained": {
        "no spectral norm": {"spectral_norm": False},
        "`keep_norm=False`": {"keep_norm": False},
        "`keep_norm=True`": {"keep_norm": True},
    },
    "resnet18": {"fi, paper": {"recipe": "paper"}, "fi, recommended": {}},
}


@dataclass(frozen=True)
class Experiment:
    backbone: Callable[[], nn.Module]
    feature_dim: int
    epochs: int
    lr: float
    train: Labelled
    val: Labelled
    test: Labelled
    ood: dict[str, Tensor]

    def shortened(self, batches: int) -> "Experiment":
        """One epoch, on that many batches of each set."""
        rows = batches * BATCH_SIZE
        train, val, test = ((x[:rows], y[:rows]) for x, y in (self.train, self.val, self.test))
        ood = {name: x[:rows] for name, x in self.ood.items()}
        return replace(self, epochs=1, train=train, val=val, test=test, ood=ood)


def split(data: Labelled, held_out: int) -> list[Labelled]:
    return [take(data, rows) for rows in split_indices(len(data[1]), held_out, seed=0)]


def load_experiment(name: str, data: Path, cache: Path) -> Experiment:
    images, features = partial(load_images, data), partial(resnet18_features, data, cache=cache)
    if name == "mnist":
        ood = {"kmnist": images("kmnist/test")[0], "fashion": images("fashion_mnist/test")[0]}
        return Experiment(
            small_cnn, CNN_FEATURES, 3, 3e-3, *split(images("mnist/train"), 5000), images("mnist/test"), ood
        )
    if name == "remedies":
        x, y = features("cifar10/train_10k")
        held_back = torch.isin(y, torch.tensor([3, 7, 9]))  # cat, horse, truck
        rest, test = split((x[~held_back], y[~held_back].unique(return_inverse=True)[1]), 1500)
        return Experiment(nn.Identity, 512, 10, 1e-3, *split(rest, 500), test, {"held_back": x[held_back]})
    if name == "pretrained":
        train, test = (
            take(images(f"cifar10/{x}"), torch.arange(n)) for x, n in (("train_10k", 2500), ("test_5k", 1000))
        )
        ood = {"cifar100": images("cifar100/test")[0][:1000]}
        return Experiment(pretrained_resnet18, 512, 2, 1e-3, *split(train, 500), test, ood)
    load, backbone, epochs = (features, nn.Identity, 10) if name == "cifar" else (images, cifar_resnet18, 100)
    train, val = split(load("cifar10/train_10k"), 1000)
    return Experiment(
        backbone,
        512,
        epochs,
        1e-3,
        train,
        val,
        load("cifar10/test_5k"),
        {"cifar100": load("cifar100/test")[0]},
    )


def build(experiment: Experiment, keep_norm: bool | None = None, **options: Any) -> Method:
    backbone, classes = experiment.backbone(), int(experiment.train[1].max()) + 1
    if "evidential" in options:
        return Baseline(backbone, experiment.feature_dim, classes, **options)
    if options.get("spectral_norm", True):
        apply_spectral_norm(backbone, keep_norm=keep_norm)
    return GEM(backbone, experiment.feature_dim, classes, **options)


def predict(model: Method, inputs: Tensor) -> dict[str, Tensor]:
    results = [model.predict(batch.to(model.device)) for batch in inputs.split(250)]
    fields = [result if isinstance(result, dict) else vars(result) for result in results]
    return {name: torch.cat([batch[name] for batch in fields]).cpu() for name in fields[0]}


@torch.no_grad()
def head_agreement(model: GEM, inputs: Tensor) -> float:
    """The share of inputs to which all heads give the same class."""
    features = torch.cat([model.backbone(batch.to(model.device)) for batch in inputs.split(250)])
    votes = torch.stack([head(features).argmax(1) for head in model.heads])
    return (votes == votes[0]).all(0).double().mean().item()


def measure(experiment: Experiment, options: dict[str, Any], **fit_options: Any) -> dict[str, Any]:
    model = build(experiment, **options)
    train, val = (
        Batches(*experiment.train, batch_size=BATCH_SIZE, shuffle=True),
        Batches(*experiment.val, batch_size=250),
    )
    last_epoch = fit(
        model, train, val, epochs=experiment.epochs, lr=experiment.lr, progress=False, **fit_options
    )[-1]
    if isinstance(model, Baseline) and not model.evidential:
        model.fit_density(train)

    inputs, labels = experiment.test
    known = predict(model, inputs)
    result: dict[str, Any] = {
        "backend": active_backend(model.device),
        "accuracy": 100 * (known["probs"].argmax(1) == labels).double().mean().item(),
        "nll": metrics.nll(known["probs"], labels),
        "ece": metrics.ece(known["probs"], labels),
    }
    if isinstance(model, GEM):
        result["least_used_head"] = known["weights"].mean(0).min().item()
        result["top_weight"] = known["weights"].amax(1).mean().item()
        result["heads_agree"] = head_agreement(model, inputs[:1000])
        result["clipped"] = last_epoch["clipped"]
        result["rho_above_half"] = (known["rho"] > 0.5).double().mean().item()
    for name, outliers in experiment.ood.items():
        unknown = predict(model, outliers)
        for score in [score for score in SCORES if score in known]:
            pair = SCORES[score] * known[score], SCORES[score] * unknown[score]
            result[f"{name}_{score}"] = 100 * metrics.auroc(*pair)
            result[f"{name}_{score}_aupr"] = 100 * metrics.aupr(*pair)
    return result


def report(records: Records, name: str, sets: list[str], max_steps: int | None) -> dict[str, str]:
    rows = [
        row
        for model in MODELS[name]
        for row in records.select(experiment=name, max_steps=max_steps, model=model)
    ]
    columns = {"accuracy": 2, "nll": 3, "ece": 3, "top_weight": 2, "heads_agree": 2, "cpu_seconds": 0}
    found = {name: table(rows, "model", columns)}
    for ood in sets:
        own = [{key.removeprefix(f"{ood}_"): value for key, value in row.items()} for row in rows]
        found[f"{name} against {ood}"] = table(own, "model", dict.fromkeys((*SCORES, "strength_aupr"), 1))
    return found


def overview(records: Records) -> str:
    """The manual's table."""
    lines = {
        "softmax, `confidence`": ("softmax", "confidence"),
        "softmax, the density alone": ("softmax", "log_density"),
        "plain `evidential_loss`": ("plain EDL", "strength"),
        'GEM, `"core"`': ("core, recommended", "strength"),
        'GEM, `"fi"`': ("fi, recommended", "strength"),
        'GEM, `"fi"`, `recipe="paper"`': ("fi, paper", "strength"),
    }
    columns = {
        "MNIST accuracy": ("mnist", "accuracy"),
        "against KMNIST": ("mnist", "kmnist_{}"),
        "against Fashion-MNIST": ("mnist", "fashion_{}"),
        "CIFAR-10 accuracy": ("cifar", "accuracy"),
        "against CIFAR-100": ("cifar", "cifar100_{}"),
    }

    def cell(model: str, score: str, name: str, field: str) -> str:
        rows = records.select(experiment=name, max_steps=None, model=model)
        return mean_and_spread([row[field.format(score)] for row in rows], 1)

    rows = [[title, *(cell(*line, *column) for column in columns.values())] for title, line in lines.items()]
    return tables.table(["", *columns], rows)


def main() -> None:
    parser = argument_parser(__doc__, __file__)
    parser.add_argument("--experiments", nargs="+", choices=MODELS, default=["mnist", "cifar", "remedies"])
    parser.add_argument("--models", nargs="+", help="only these rows of the table")
    parser.add_argument(
        "--max-steps", type=int, help="try it out: one epoch, on this many batches of each set"
    )
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    records = Records(args.results / "gem.jsonl")
    for name in args.experiments:
        experiment = load_experiment(name, args.data, args.cache)
        if args.max_steps is not None:
            experiment = experiment.shortened(args.max_steps)
        key = {"experiment": name, "max_steps": args.max_steps}
        models = [model for model in MODELS[name] if not args.models or model in args.models]
        if not models:
            parser.error(f"--models for {name} must be among {list(MODELS[name])}")
        for seed in args.seeds:
            for model in models:
                options = {"device": args.device}
                if name == "resnet18" and args.max_steps is None:
                    options["checkpoint"] = args.cache / f"gem-resnet18 {model} {seed}.pt"
                run = partial(measure, experiment, MODELS[name][model], **options)
                records.run(run, **key, model=model, seed=seed)
        found = report(records, name, list(experiment.ood), args.max_steps)
        if args.max_steps is None and name != "resnet18":
            write_report(__file__, args.results, found)
        else:
            print(*(f"\n{title}\n\n{text}" for title, text in found.items()), sep="\n")
    if args.results.resolve() == Path(__file__).parent:
        tables.fill_section(Path(__file__).parents[2] / "docs/gem.md", "results", f"\n{overview(records)}\n")


if __name__ == "__main__":
    main()
