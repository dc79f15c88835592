"""The operands and options that the families' signatures share."""

from dataclasses import replace

from ..backends.kernels import Axes, Kernel, Kind, Operand

CHOICES = {
    "activation": ("exp", "softplus", "relu", "identity"),
    "data_term": ("log", "brier", "mse", "digamma"),
    "normalize": ("batch", "point", "none"),
    "reduction": ("mean", "sum", "none"),
}
# In the words of torch's schemas.
OPTION_TYPES = {
    **dict.fromkeys(CHOICES, "str"),
    **dict.fromkeys(("dim", "ignore_index"), "int"),
    **dict.fromkeys(("member_dim", "output_dim"), "int?"),
    **dict.fromkeys(("clip", "beta", "concentration", "label_smoothing"), "float"),
    **dict.fromkeys(("kl_mask_target", "reverse", "return_probs", "from_logits", "full"), "bool"),
}

LOGITS = Operand("logits", Axes.ALL)
EVIDENCE = (LOGITS, Operand("scale", Axes.ROW, optional=True), Operand("prior", Axes.SCALAR))
GATE = Operand("gate", Axes.ROW_CLASS, optional=True)
TARGET = Operand("target", Axes.ROW, Kind.LABEL)
KL_WEIGHT = Operand("kl_weight", Axes.SCALAR, Kind.CONSTANT)
PROBS = Operand("probs", Axes.ROW_CLASS, optional=True)


def per_row(*names: str) -> tuple[Operand, ...]:
    return tuple(Operand(name, Axes.ROW) for name in names)


def with_soft_target(loss: Kernel) -> tuple[Operand, ...]:
    """Its inputs, with a target that may also be a distribution over the classes."""
    soft_target = replace(TARGET, axes=Axes.ROW_CLASS, shared_axes=Axes.ROW)
    return tuple(soft_target if operand is TARGET else operand for operand in loss.inputs)
