"""What an op's declaration consists of. Each op's own stands beside its public function, in uqkernels/ops/.

The checks, allocation, autograd, the registration with torch and csrc/generated/ all follow from it.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, get_args

from torch import Tensor

Value = Tensor | float | None
Inputs = tuple[Value, ...]  # a call's values, in the order of `Op.inputs`
Options = tuple[Any, ...]  # and of `Op.options`
Reduction = Literal["mean", "sum", "none"]
Finding = tuple[Tensor, str]  # a 0-d bool, and the warning if it is true
Look = Callable[[Mapping[str, Any], Mapping[str, Any]], Finding | None]


class Axes(Enum):
    """Which of the first input's axes an operand has."""

    ALL = (True, True, True)
    ROW_CLASS = (True, False, True)
    ROW_MEMBER = (True, True, False)
    ROW = (True, False, False)
    MEMBER = (False, True, False)
    CLASS = (False, False, True)
    SCALAR = (False, False, False)

    def __init__(self, has_rows: bool, has_members: bool, has_classes: bool) -> None:
        self.has_rows, self.has_members, self.has_classes = has_rows, has_members, has_classes


class Kind(Enum):
    DIFFERENTIABLE = "differentiable"
    CONSTANT = "constant"
    LABEL = "label"  # class indices; with a class axis, a floating number for each class
    MASK = "mask"


@dataclass(frozen=True)
class Operand:
    """An input or an output.

    Attributes:
        optional: the input may be None.
        shared_axes: a smaller shape that the input may have instead.
        expands_members: when given, the input sets the number of members, which all share the first input.
        enabled_by: the output exists only if this option is true.
        how_to_learn: for the warning about a constant that requires a gradient.
        look: of a first input; finds a likely mistake, given a few rows of the inputs and the options.
    """

    name: str
    axes: Axes
    kind: Kind = Kind.DIFFERENTIABLE
    optional: bool = False
    shared_axes: Axes | None = None
    expands_members: bool = False
    enabled_by: str | None = None
    how_to_learn: str = ""
    look: Look | None = None


@dataclass(frozen=True)
class Option:
    """An argument that is not a tensor.

    Attributes:
        type: as in torch's schemas.
        choices: the values that a "str" may have.
        check: raises if a value is out of range.
        default: for an option that is newer than its op. It is then a keyword at the end of the op's schema,
            so that the programs exported before it still run.
    """

    name: str
    type: Literal["int", "int?", "float", "bool", "str"]
    choices: tuple[str, ...] = ()
    check: Callable[[Any], object] | None = None
    default: bool | None = None


# The options that the runtime itself acts on.
DIM = Option("dim", "int")
MEMBER_DIM = Option("member_dim", "int?")  # None: one member, and no axis for it
OUTPUT_DIM = Option("output_dim", "int?")  # in place of those two, it makes the op pointwise
IGNORE_INDEX = Option("ignore_index", "int")
REDUCTION = Option("reduction", "str", get_args(Reduction))


@dataclass(frozen=True)
class Stats:
    """A group of float32 statistics that a forward pass saves for the backward pass; a struct in C++.

    Attributes:
        field_names: separated by spaces, as for `namedtuple`.
        enabled_by: the group is saved only if this option is true. Only an op's last group of member
            statistics may be so; C++ keeps it at the end of a row's statistics, so that it moves no other.
    """

    name: str
    field_names: str
    enabled_by: str | None = None

    @property
    def fields(self) -> list[str]:
        return self.field_names.split()


@dataclass(frozen=True, eq=False)
class Op:
    """An op's contract with every backend.

    Attributes:
        reference: its definition in float64 PyTorch. The op has this function's name in every language.
        inputs: the first fixes the shapes of all other operands.
        row_stats: saved for each row.
        member_stats: saved for each member of each row, after the row's own.
        fixed_members: their number, where the members are separate inputs and have no axis.
        light: a launch hint. The op keeps few values alive for a class, so a thread can hold more classes.
        has_sigmoid_form: its public function takes `sigmoid=True`, which the warning about one class shows.
    """

    reference: Callable[..., tuple[Tensor, ...]]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    options: tuple[Option, ...]
    row_stats: tuple[Stats, ...] = ()
    member_stats: tuple[Stats, ...] = ()
    fixed_members: int = 0
    light: bool = False
    has_sigmoid_form: bool = False

    @property
    def name(self) -> str:
        return self.reference.__name__

    @property
    def pointwise(self) -> bool:
        return self.options[0].name == OUTPUT_DIM.name

    @property
    def differentiable(self) -> bool:
        return self.inputs[0].kind is Kind.DIFFERENTIABLE

    @property
    def row_stat_names(self) -> tuple[str, ...]:
        return tuple([field for group in self.row_stats for field in group.fields])

    @property
    def member_stat_names(self) -> tuple[str, ...]:
        return tuple([field for group in self.member_stats for field in group.fields])

    @property
    def kernel_options(self) -> tuple[Option, ...]:
        """Those that a kernel reads. The others have settled the layout, or which outputs exist."""
        settled = [DIM.name, MEMBER_DIM.name, OUTPUT_DIM.name, *[x.enabled_by for x in self.outputs]]
        return tuple([option for option in self.options if option.name not in settled])

    def enabled_member_stats(self, named: Mapping[str, Any]) -> list[str]:
        """Their names, for a call with these options."""
        groups = [x for x in self.member_stats if x.enabled_by is None or named[x.enabled_by]]
        return [field for group in groups for field in group.fields]

    def stats_per_row(self, members: int, named: Mapping[str, Any]) -> int:
        per_member = len(self.enabled_member_stats(named))
        return len(self.row_stat_names) + per_member * (self.fixed_members or members)

    def schema_arguments(self, options: Options) -> tuple[list[Any], dict[str, Any]]:
        """The options as the registered op takes them: by position, and by keyword."""
        pairs = list(zip(self.options, options, strict=True))
        keywords = {option.name: value for option, value in pairs if option.default is not None}
        return [value for option, value in pairs if option.default is None], keywords

    def options_from(self, positional: Sequence[Any], keywords: Mapping[str, Any]) -> Options:
        """The reverse. Torch leaves out a keyword that has its default."""
        given = iter(positional)
        return tuple(
            [next(given) if x.default is None else keywords.get(x.name, x.default) for x in self.options]
        )

    def named_options(self, options: Options) -> dict[str, Any]:
        return {option.name: value for option, value in zip(self.options, options, strict=True)}

    def enabled_outputs(self, options: Options) -> tuple[Operand, ...]:
        """Those that a call returns. The ones that an option enables are declared last."""
        named = self.named_options(options)
        return tuple([x for x in self.outputs if x.enabled_by is None or named[x.enabled_by]])


class Deferred:
    """An input that stands for a tensor without being one. A call that has one is handed to it."""

    def _stand_in(self) -> Tensor:
        """A tensor of its shape, dtype and device that holds one number, for the checks."""
        raise NotImplementedError

    def _run(self, op: Op, inputs: tuple, options: Options) -> Sequence[Tensor]:
        raise NotImplementedError

    def _is_sharded(self) -> bool:
        """Whether it is made from DTensors."""
        return False


def is_dtensor(x: object) -> bool:
    """Tells without importing `DTensor`, which takes a second."""
    return isinstance(x, Tensor) and hasattr(x, "placements")


def is_sharded(x: object) -> bool:
    return x._is_sharded() if isinstance(x, Deferred) else is_dtensor(x)


#: Every op, by name. `registration.register` fills it.
OPS: dict[str, Op] = {}


def fingerprint() -> str:
    """A hash of all in the declarations that a compiled backend depends on."""
    declared = [
        (
            op.name,
            [(x.name, x.axes.name, x.kind.name) for x in (*op.inputs, *op.outputs)],
            [(x.name, x.type, x.choices) for x in op.kernel_options],
            (op.row_stat_names, op.member_stat_names, op.fixed_members),
        )
        for op in OPS.values()
    ]
    return f"{zlib.crc32(repr(sorted(declared)).encode()):08x}"
