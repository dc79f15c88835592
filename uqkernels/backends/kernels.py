"""The signature of every kernel.

Checks, allocation, layout and the torch registration are all derived from these. The operands stand
in the order of the enums in csrc/ops/; the first input fixes the shape of the others.
"""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from torch import Tensor

Value = Tensor | float | None
Options = tuple[Any, ...]


class Axes(Enum):
    """Which of the first input's axes an operand has: (row axes, member axis, class axis)."""

    ALL = (True, True, True)
    ROW_CLASS = (True, False, True)
    ROW_MEMBER = (True, True, False)
    ROW = (True, False, False)
    MEMBER = (False, True, False)
    CLASS = (False, False, True)
    SCALAR = (False, False, False)


class Kind(Enum):
    DIFFERENTIABLE = "differentiable"
    CONSTANT = "constant"
    LABEL = "label"  # class indices; with a class axis, a floating number for each class
    MASK = "mask"


@dataclass(frozen=True)
class Operand:
    name: str
    axes: Axes
    kind: Kind = Kind.DIFFERENTIABLE
    optional: bool = False  # an input that may be None, or the output behind `return_probs`
    shared_axes: Axes | None = None  # the smaller shape that it may have instead


@dataclass(frozen=True, eq=False)
class Kernel:
    """`options` begins with the axes: `dim` and `member_dim`, or `output_dim` for a pointwise kernel.

    The forward pass saves `row_slots` numbers a row and `member_slots` numbers a member of each row.
    """

    name: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    options: tuple[str, ...]
    row_slots: int = 0
    member_slots: int = 0

    @property
    def pointwise(self) -> bool:
        return self.options[0] == "output_dim"

    def named_inputs(self, inputs: tuple[Value, ...]) -> dict[str, Value]:
        return {operand.name: value for operand, value in zip(self.inputs, inputs, strict=True)}

    def named_options(self, options: Options) -> dict[str, Any]:
        return dict(zip(self.options, options, strict=True))


def _per_row(*names: str) -> tuple[Operand, ...]:
    return tuple(Operand(name, Axes.ROW) for name in names)


def _annealed(name: str) -> Operand:
    return Operand(name, Axes.SCALAR, Kind.CONSTANT)


def _with_soft_labels(loss: Kernel, row_slots: int, member_slots: int = 0) -> Kernel:
    """The same loss for a distribution over the classes: a floating target, smoothing, or both."""
    soft_target = replace(_TARGET, axes=Axes.ROW_CLASS, shared_axes=Axes.ROW)
    inputs = tuple(soft_target if operand is _TARGET else operand for operand in loss.inputs)
    options = (*loss.options, "label_smoothing")
    return Kernel(f"soft_{loss.name}", inputs, loss.outputs, options, row_slots, member_slots)


_LOGITS = Operand("logits", Axes.ALL)
_TARGET = Operand("target", Axes.ROW, Kind.LABEL)
_GATE = Operand("gate", Axes.ROW_CLASS, optional=True)
_WEIGHTS = Operand("weights", Axes.ROW_MEMBER, optional=True, shared_axes=Axes.MEMBER)
_PROBS = Operand("probs", Axes.ROW_CLASS, optional=True)
_EVIDENCE = (_LOGITS, Operand("scale", Axes.ROW, optional=True), Operand("prior", Axes.SCALAR))
_HEADS = (*_EVIDENCE, Operand("member_scale", Axes.ROW_MEMBER, optional=True))
_GAUSSIAN = (
    Operand("mean", Axes.ALL),
    Operand("log_var", Axes.ALL),
    Operand("target", Axes.ALL, Kind.CONSTANT),
    Operand("mask", Axes.ALL, Kind.MASK, optional=True),
)

DIRICHLET_KL = Kernel("dirichlet_kl", (Operand("alpha", Axes.ALL),), _per_row("kl"), ("dim",), row_slots=1)
DIRICHLET_PAIR_KL = Kernel(
    "dirichlet_pair_kl",
    (Operand("alpha", Axes.ALL), Operand("other", Axes.ALL, shared_axes=Axes.CLASS)),
    _per_row("kl"),
    ("dim",),
    row_slots=9,
)
EVIDENTIAL_LOSS = Kernel(
    "evidential_loss",
    (
        *_EVIDENCE,
        _GATE,
        _TARGET,
        _annealed("kl_weight"),
        Operand("class_weight", Axes.CLASS, Kind.CONSTANT, optional=True),
    ),
    _per_row("loss"),
    ("dim", "activation", "clip", "data_term", "kl_mask_target", "ignore_index", "reduction"),
    row_slots=5,
)
MIXTURE_LOSS = Kernel(
    "mixture_loss",
    (*_HEADS, _WEIGHTS, _GATE, _TARGET, _annealed("kl_weight")),
    _per_row("loss"),
    ("dim", "member_dim", "activation", "clip", "kl_mask_target", "ignore_index", "reduction"),
    row_slots=3,
    member_slots=6,
)
SOFT_EVIDENTIAL_LOSS = _with_soft_labels(EVIDENTIAL_LOSS, row_slots=10)
SOFT_MIXTURE_LOSS = _with_soft_labels(MIXTURE_LOSS, row_slots=6, member_slots=5)
MIXTURE_TARGET_KL = Kernel(
    "mixture_target_kl",
    (*_HEADS, _TARGET),
    _per_row("loss"),
    ("dim", "member_dim", "activation", "clip", "concentration", "reverse", "ignore_index", "reduction"),
    member_slots=9,
)
MIXTURE_UNCERTAINTY = Kernel(
    "mixture_uncertainty",
    (*_HEADS, _WEIGHTS, _GATE),
    (
        Operand("prediction", Axes.ROW, Kind.LABEL),
        Operand("confidence", Axes.ROW, Kind.CONSTANT),
        *_per_row("entropy", "total", "aleatoric", "epistemic", "strength", "vacuity"),
        _PROBS,
    ),
    ("dim", "member_dim", "activation", "clip", "return_probs"),
    row_slots=3,
    member_slots=6,
)
FISHER_PROXY = Kernel(
    "fisher_proxy",
    (Operand("logits", Axes.ALL, Kind.CONSTANT), Operand("target", Axes.ROW, Kind.LABEL, optional=True)),
    (Operand("proxy", Axes.ROW_MEMBER, Kind.CONSTANT),),
    ("dim", "member_dim", "ignore_index"),
)
FISHER_PRECONDITION = Kernel(
    "fisher_precondition",
    (Operand("mean", Axes.ALL, Kind.CONSTANT), Operand("log_var", Axes.ALL, Kind.CONSTANT), *_GAUSSIAN[2:]),
    (Operand("mean_signal", Axes.ALL, Kind.CONSTANT), Operand("log_var_signal", Axes.ALL, Kind.CONSTANT)),
    ("output_dim", "normalize"),
)
FISHER8_LOSS = Kernel(
    "fisher8_loss",
    _GAUSSIAN,
    (Operand("loss", Axes.ALL),),
    ("output_dim", "normalize", "full", "reduction"),
    row_slots=4,
)
GAUSSIAN_NLL = Kernel(
    "gaussian_nll", _GAUSSIAN, (Operand("loss", Axes.ALL),), ("output_dim", "beta", "full", "reduction")
)
ENTROPY = Kernel("entropy", (_LOGITS, _annealed("temperature")), _per_row("entropy"), ("dim",), row_slots=3)
UNCERTAINTY_DECOMPOSITION = Kernel(
    "uncertainty_decomposition",
    (
        _LOGITS,
        _annealed("temperature"),
        Operand("weights", Axes.ROW_MEMBER, Kind.CONSTANT, optional=True, shared_axes=Axes.MEMBER),
    ),
    (*_per_row("total", "aleatoric", "epistemic"), _PROBS),
    ("dim", "member_dim", "from_logits", "return_probs"),
    member_slots=5,
)
JS_DIVERGENCE = Kernel(
    "js_divergence",
    (
        Operand("p_logits", Axes.ALL),
        _annealed("temperature"),
        Operand("q_logits", Axes.ALL),
        Operand("mask", Axes.ROW, Kind.MASK, optional=True),
    ),
    _per_row("loss"),
    ("dim", "beta", "reduction"),
    row_slots=10,
)

KERNELS = tuple(value for value in list(globals().values()) if isinstance(value, Kernel))
