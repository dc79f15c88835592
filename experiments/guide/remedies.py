"""Attempts to make GUIDE's three levels pay, compared on validation data. README.md has the outcome."""

from typing import Any

from torch import Tensor

from experiments.data import Batches
from uqkernels.methods import GUIDE
from uqkernels.methods.guide.gates import ClassGates


class StandardizedGates(ClassGates):
    def drivers(self) -> tuple[Tensor, Tensor]:
        drivers, known = super().drivers()
        share = known / known.sum().clamp(min=1)
        centred = drivers - (drivers * share).sum(-1, keepdim=True)
        return centred / (centred.square() * share).sum(-1, keepdim=True).sqrt().clamp(min=1e-4), known


class Standardized(GUIDE):
    """Gates driven by the z-scores of the class averages, which spreads them over their whole range."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        plain = self.gates
        self.gates = StandardizedGates(
            self.class_counts, len(self.heads), plain.policy, plain.gate_range, plain.momentum
        )


class HeldOutAverages(Standardized):
    """Class averages from the validation images, since a rare class's training images are memorised."""

    def end_epoch(self, train_loader: Batches, val_loader: Batches) -> None:
        self.gates.pending.zero_()
        for x, target in val_loader:
            output = self.predict(x.to(self.device))
            self.gates.observe(output.epistemic, output.aleatoric, target.to(self.device))
        super().end_epoch(train_loader, val_loader)


# Spelled out, so that the rows keep their meaning whatever the recommended recipe becomes.
PLAIN = {"main_loss": "per_expert", "slow_lr": 0.1, "align": False}
ALIGNED = {**PLAIN, "align": True}
REMEDIES = {
    "levels off": {**PLAIN, "levels": ()},
    "paper": {"recipe": "paper"},
    "per-expert loss, slow rate 0.1": PLAIN,
    "+ aligned": ALIGNED,
    "+ aligned, without level 1": {**ALIGNED, "levels": (2, 3)},
    "+ aligned, level 1 five times as strong": {
        **ALIGNED,
        "decorrelation_weight": 0.5,
        "diversity_weight": 1.0,
    },
    "+ aligned, temperature 4": {**ALIGNED, "temperature": 4.0},
    "+ aligned, slow rate 3": {**ALIGNED, "slow_lr": 3.0},
    "+ aligned, standardised": {**ALIGNED, "kind": Standardized},
    "+ aligned, standardised, held-out averages": {**ALIGNED, "kind": HeldOutAverages},
}
