"""The ops on `DTensor`s. docs/internals/sharding.md explains the design.

The modules in here load at the first such call, since importing `DTensor` takes a second.
"""

from collections.abc import Sequence

from torch import Tensor

from ...runtime import dispatch
from ...runtime.declaration import Op, Options


def _run(op: Op, inputs: tuple, options: Options) -> Sequence[Tensor]:
    from . import rules

    return rules.run(op, inputs, options)


dispatch.HANDLERS["sharded"] = _run
