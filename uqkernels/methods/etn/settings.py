"""ETN's settings and recipes; `ETN` has their defaults and meanings."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from ...runtime.checks import check_choice
from ..base import check_positive_int, check_range

Transform = Literal["scalar", "vector", "matrix"]
Activation = Literal["exp", "softplus"]
Direction = Literal["forward", "reverse"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    activation: Activation
    center: bool
    kl: Direction | None
    concentration: float
    prior_weight: float
    prior_mode: float
    prior_variance: float
    prior_from_temperature: bool
    initial_b: float
    samples: int
    width: int
    assume_finite: bool
    support: bool = False  # the default serves pickles from before this setting

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, get_args(Activation))
        check_choice("kl", self.kl, (*get_args(Direction), None))
        check_choice("support", self.support, (False, True))
        check_positive_int(samples=self.samples, width=self.width)
        check_range("non-negative", prior_weight=self.prior_weight)
        names = ("concentration", "prior_mode", "prior_variance", "initial_b")
        check_range("positive", **{name: getattr(self, name) for name in names})


# The support's arguments, as experiments/density chose them for frozen classifiers.
SUPPORT: dict[str, Any] = {
    "normalize": True,
    "covariance": "tied",
    "shrinkage": 0.01,
    "quantile": 0.05,
    "exponent": 3.0,
    "cap_quantile": 0.9,
}

RECIPES: dict[str, dict[str, object]] = {
    "recommended": {
        "activation": "exp",
        "center": True,
        "kl": None,
        "prior_weight": 1.0,
        "prior_from_temperature": True,
        "initial_b": 0.01,
    },
    "paper": {
        "activation": "softplus",
        "center": False,
        "kl": "forward",
        "prior_weight": 0.01,
        "prior_from_temperature": False,
        "initial_b": 1.0,
    },
}
