"""Runs the demo's parts in turn."""

from pathlib import Path

import torch

from uqkernels.demo import classifiers, etn, figure, fisher8, gem, guide, kernels, language_model
from uqkernels.runtime.backends import selection

PARTS = {
    "Evidential classifier": classifiers.evidential,
    "Mixture of heads": classifiers.mixture,
    "Ensemble": classifiers.ensemble,
    "Language model": language_model.run,
    "Fisher8 regressor": fisher8.run,
    "GEM-FI": gem.run,
    "ETN": etn.run,
    "GUIDE": guide.run,
    "Speed of distillation": kernels.distillation_speed,
    "Speed of the Dirichlet KL": kernels.speed,
    "Accuracy of the Dirichlet KL": kernels.accuracy,
}


def main(figure_path: Path, device: torch.device) -> None:
    backend = selection.resolve(selection.requested(), device)
    print("Backend:", "reference" if backend is None else f"{backend.name} ({backend.describe()})")
    for title, part in PARTS.items():
        print(f"\n{title}", flush=True)
        print(*(f"  {line}" for line in part(device)), sep="\n")
    print(f"\nFigure\n  {figure.save(figure_path, device)}")
