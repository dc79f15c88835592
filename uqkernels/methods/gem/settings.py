"""GEM's settings and recipes; `GEM` has their defaults and meanings."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch

from ...nn.gaussians import Covariance
from ...runtime.checks import check_choice
from ..base import IGNORE_INDEX, check_positive_int, check_range

Variant = Literal["core", "mix", "fi"]
Density = Literal["standardized", "raw", "off"]
FisherLabels = Literal["pseudo", "true"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    # The networks.
    num_heads: int | None
    width: int
    spectral_norm: bool
    gate_range: tuple[float, float]
    clip: float
    epsilon: float

    # The density.
    density: Density
    density_in_training: bool
    density_exponent: float
    covariance: Covariance
    shrinkage: float

    # The loss of every variant.
    kl_weight: float
    head_weight: float
    balance_weight: float

    # The loss of "fi".
    fisher_weight: float
    fisher_labels: FisherLabels
    energy_weight: float
    outlier_energy_weight: float
    energy_margin: float
    entropy_weight: float
    outlier_entropy_weight: float
    virtual_outliers: int

    # The labels. The defaults serve pickles from before these settings.
    class_weight: tuple[float, ...] | None = None
    ignore_index: int = IGNORE_INDEX
    dim: int = -1

    def __post_init__(self) -> None:
        check_positive_int(num_heads=1 if self.num_heads is None else self.num_heads, width=self.width)
        check_choice("density", self.density, get_args(Density))
        check_choice("fisher_labels", self.fisher_labels, get_args(FisherLabels))
        check_range("positive", clip=self.clip, epsilon=self.epsilon, density_exponent=self.density_exponent)
        weights = {name: value for name, value in vars(self).items() if name.endswith("_weight")}
        del weights["class_weight"]
        check_range("non-negative", **weights)
        if len(self.gate_range) != 2 or not 0 < self.gate_range[0] <= self.gate_range[1]:
            raise ValueError(f"gate_range must be (low, high) with 0 < low ≤ high, got {self.gate_range}")
        if type(self.virtual_outliers) is not int or self.virtual_outliers < 0:
            raise ValueError(f"virtual_outliers must be a count for each step, got {self.virtual_outliers!r}")


def checked_class_weight(class_weight: Any, num_classes: int) -> tuple[float, ...] | None:
    if class_weight is None:
        return None
    weights = torch.as_tensor(class_weight, dtype=torch.float64, device="cpu")
    if (
        weights.shape != (num_classes,)
        or not (weights.isfinite() & (weights >= 0)).all()
        or not weights.any()
    ):
        raise ValueError(
            f"class_weight must be {num_classes} finite, non-negative numbers, not all 0; got {class_weight}"
        )
    return tuple(weights.tolist())


RECIPES = {
    "recommended": {"density": "standardized", "density_in_training": False, "head_weight": 1.0},
    "paper": {"density": "raw", "density_in_training": True, "head_weight": 0.0},
}
