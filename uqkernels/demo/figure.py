"""The demo's figure: the plots of `uqkernels.plot` on the models just trained, and the KL's accuracy."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

import uqkernels as uq
from uqkernels import plot
from uqkernels._extras import require
from uqkernels.demo import classifiers, fisher8, kernels, language_model
from uqkernels.demo.data import Split, diabetes, digits, words

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _scores(x: Tensor) -> uq.EvidentialUncertainty:
    return uq.dirichlet_uncertainty(classifiers.evidential_model(x.device)(x).detach(), return_probs=True)


def _noisy_digits(device: torch.device) -> Split:
    """Ten noisy copies of the test set, whose clean images leave too few errors to plot."""
    x, y = digits(device).test.x.repeat(10, 1), digits(device).test.y.repeat(10)
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(device)
    return Split((x + 0.4 * noise).clamp(0, 1), y)


def _histograms(ax: "Axes", device: torch.device) -> None:
    known, unseen = _scores(digits(device).test.x), _scores(digits(device).unseen)
    plot.score_histograms(known.vacuity, unseen.vacuity, bins=30, log=True, score_name="vacuity", ax=ax)


def _mosaic(ax: "Axes", device: torch.device) -> None:
    tiles = torch.cat([digits(device).test.x[:24], digits(device).unseen[:24]])
    image = tiles.view(6, 8, 8, 8).transpose(1, 2).reshape(48, 64)
    vacuity = _scores(tiles).vacuity.view(6, 8)
    plot.uncertainty_map(image, vacuity, alpha=0.7, log=True, score_name="vacuity", ax=ax)


def _reliability(ax: "Axes", device: torch.device) -> None:
    x, y = _noisy_digits(device)
    probs = _scores(x).probs
    assert probs is not None
    plot.reliability_diagram(probs, y, bins=10, ax=ax)


def _risk(ax: "Axes", device: torch.device) -> None:
    x, y = _noisy_digits(device)
    scores = _scores(x)
    for label, confidence in {"by confidence": scores.confidence, "by strength": scores.strength}.items():
        plot.risk_coverage(confidence, scores.prediction == y, label=label, ax=ax)


def _bands(ax: "Axes", device: torch.device) -> None:
    x, y = diabetes(device).test
    output = fisher8.trained_model(device).predict(x)
    plot.regression_bands(output.mean.argsort().argsort(), output.mean, output.std, y, ax=ax)
    ax.set(xlabel="test patients, in order of prediction", ylabel="progression")


def _kl_accuracy(ax: "Axes", device: torch.device) -> None:
    logits = torch.zeros(120, 10)
    logits[:, 0] = torch.linspace(0, 21, 120)
    alpha = logits.exp() + 1
    ax.plot(logits[:, 0], kernels.stock_kl(alpha.double()), color="0.8", linewidth=6, label="float64")
    ax.plot(logits[:, 0], uq.dirichlet_kl(alpha.to(device)).cpu(), label="uqkernels, float32")
    ax.plot(logits[:, 0], kernels.stock_kl(alpha), linewidth=1, label="torch.distributions, float32")
    ax.set(xlabel="largest of ten logits", ylabel="KL to the uniform Dirichlet", ylim=(-100, 300))
    ax.legend(loc="upper left")


def _text(ax: "Axes", device: torch.device) -> None:
    vocabulary, _, (context, ids) = words(device)
    entropy = uq.entropy(language_model.trained_teacher(device)(context[:70]))
    text = [vocabulary[index] for index in ids[:70].tolist()]
    text = [word if word in ".," else f" {word}" for word in text]
    plot.tokens(text, entropy, width=130, score_name="entropy before the word, in nats", ax=ax)


PANELS = {
    "Digits 0-6 against the unseen 7-9": _histograms,
    "Calibration on noisy digits": _reliability,
    "Rejecting noisy digits": _risk,
    "Known digits above, unseen below": _mosaic,
    "Fisher8 on the diabetes data": _bands,
    "The KL of a confident model": _kl_accuracy,
    "The language model on held-out text (… is a rare word)": _text,
}


def save(path: Path, device: torch.device) -> str:
    """Draws the figure and says what became of it; the rest of the demo stands without it."""
    try:
        figure = require("matplotlib.figure", "matplotlib", "the figure").Figure(
            (14, 10), layout="constrained"
        )
    except ImportError as error:
        return f"not saved: {error}"
    grid = figure.add_gridspec(3, 3, height_ratios=(2, 2, 1))
    for place, (title, draw) in zip(
        [*(grid[index] for index in range(6)), grid[2, :]], PANELS.items(), strict=False
    ):
        draw(figure.add_subplot(place, title=title), device)
    try:
        figure.savefig(path)
    except OSError as error:
        return f"not saved: {error}"
    return f"saved to {path.resolve()}"
