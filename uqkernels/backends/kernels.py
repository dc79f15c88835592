"""What a kernel's signature consists of. Each stands beside its public function, in uqkernels/ops/.

Checks, allocation, layout and the torch registration are all derived from it.
"""

from collections.abc import Callable
from dataclasses import dataclass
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
    """The operands stand in the order of the enums in csrc/ops/, and the first fixes the others' shapes.

    `options` begins with the axes: `dim` and `member_dim`, or `output_dim` for a pointwise kernel.
    The forward pass saves `row_slots` numbers a row and `member_slots` numbers a member of each row.
    """

    name: str
    reference: Callable[..., tuple[Tensor, ...]]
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
