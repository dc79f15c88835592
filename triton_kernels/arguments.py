"""What kernels take: (x, y, saved, call) in a forward pass, (x, dy, dx, saved, call) in a backward pass.

`x`, `y`, `dy` and `dx` are named tuples with a field for each operand of the op's declaration, None if
it is absent. `call` has the fields of `Sizes`, the op's options, and the constants of its `Setup`.

`None` and `tl.constexpr` fields are settled at compile time. In Triton 3.6 they stay so only while
their tuple is handed from function to function: never assign one of these tuples, or return it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


def encode(number: int) -> int:
    """Triton compiles anew when an integer in a tuple is 1, stops being a multiple of 16 or outgrows 32
    bits, and has no switch against that. An encoded number is always a 64-bit multiple of 16."""
    return (number + (1 << 32)) << 4


@triton.jit
def decode(encoded):
    return (encoded >> 4) - (1 << 32)


@triton.constexpr_function
def is_among(names, name):
    """`names` is a list in one string, which Triton can treat as a constant."""
    return name in names.split(",")


class Operand(NamedTuple):
    """A tensor as three row axes × members × classes. Strides are encoded, and count `multiple`s."""

    data: Tensor
    outer: int
    middle: int
    inner: int
    member: int
    klass: int
    step: int  # `klass` times a vector for each lane. Seeing that, the compiler would multiply for each load
    multiple: tl.constexpr
    dense_rows: tl.constexpr  # the `inner` stride is one element, whatever its field says
    dense_classes: tl.constexpr  # the same for `klass`
    peeled: tl.constexpr  # peeling aligns its rows, as it does the first input's


class Number(NamedTuple):
    """A Python float in place of a 0-d tensor."""

    value: float
    data: None = None


class Reduction(NamedTuple):
    """In place of the loss in a reducing forward pass: each program leaves a loss and a weight."""

    partials: Tensor
    total: Tensor
    saved: Tensor
    programs: int  # encoded
    factor_index: int  # encoded; where in `saved` the mean's factor goes
    mean: tl.constexpr


class Saved(NamedTuple):
    """The saved statistics: first those of a row, then each member's, a plane of all rows for each."""

    planes: Operand  # its member stride steps from plane to plane
    factor_index: int  # encoded, as in Reduction
    row_stats: tl.constexpr  # the declared names
    member_stats: tl.constexpr


class Sizes(NamedTuple):
    middle: int  # encoded, like the next four
    inner: int
    members: int
    classes: int
    splits: int
    steps: (
        int  # tiles along the classes; encoded only for points, so that a loop of one step is compiled away
    )
    class_count: float
    log_classes: float  # the most that an entropy can be
    log_members: float  # and a JSD
    peel_strides: tuple[int, ...] | None  # encoded; of the first input's row axes
    parts: tl.constexpr  # 2 if rows are peeled: their edges, then their aligned body
    inner_multiple: tl.constexpr  # what `inner` and `classes` count
    class_multiple: tl.constexpr
    tile_unroll: tl.constexpr
    tile_members: tl.constexpr
    tile_rows: tl.constexpr
    tile_lanes: tl.constexpr
    tile_vector: tl.constexpr
    most_splits: tl.constexpr
    inputs: tl.constexpr  # the names of those that are given, for code that ops with other inputs share


class Setup(NamedTuple):
    """What an op adds to a plain launch. Its optional host function `<op>_setup(call)` returns one."""

    constants: Mapping[str, Any] = {}  # further fields of `call`, such as numbers that need double precision
    measure: Any = None  # a kernel that runs before the forward one, with the same arguments
    workspace: int = 0  # floats for each row of each program, as `y.workspace`
    finishes: bool = (
        False  # the forward kernel only finishes what `measure` summed, the loss's total included
    )
    needs_every_register: bool = False  # these options would spill at a light op's limit
