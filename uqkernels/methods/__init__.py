"""Published uncertainty methods as thin modules over the fused ops, and a loop that trains them."""

from uqkernels.methods.base import Method, MethodOutput
from uqkernels.methods.training import fit

__all__ = [
    "Method",
    "MethodOutput",
    "fit",
]
