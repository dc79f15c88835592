"""What the launchers of plain tensors share, and the launcher of the reference."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from .autograd import Passes, Upstream
from .backends import reference
from .checks import check_labels
from .declaration import Inputs, Op, Options
from .doubts import doubts_about
from .storage import check_storages, reaches_of
from .torch_private import tensor_guard
from .watch import Watch


class EagerPasses(Passes):
    """Passes that read plain tensors where they lie, and so can also look at their values.

    Attributes:
        doubts: for `dispatch.run` to voice. A caller that has cut the inputs up has no use for them.
    """

    reads_memory = True

    def __init__(self, op: Op, inputs: Inputs, options: Options, *, kernel_glances: bool = False) -> None:
        super().__init__(op, inputs, options)
        self.reaches = reaches_of([operand.name for operand in op.inputs], inputs)
        self.guards = [(i, tensor_guard(cast(Tensor, inputs[i]))) for i in self.tensor_positions]
        self._layouts = layouts_of(inputs)
        self.doubts = doubts_about(op, inputs, options)
        self._watch = Watch(op, inputs, options, kernel_glances=kernel_glances)
        self._watch_is_due = self._watch.is_due

    def _check_unchanged(self, layouts: list[tuple]) -> None:
        for operand, now, before in zip(self.op.inputs, layouts, self._layouts, strict=True):
            if now[:-1] != before[:-1]:
                raise RuntimeError(
                    f"{operand.name} changed from {before[:-1]} to {now[:-1]} between the forward and the "
                    f"backward pass of {self.op.name}"
                )

    def _look_at(self, inputs: Inputs) -> None:
        self._watch(inputs)
        self._watch_is_due = self._watch.is_due


class ReferenceLauncher(EagerPasses):
    """Saves the inputs, as a Launcher does, so that checkpointing may recompute on any backend."""

    def forward(
        self, inputs: Inputs, out: Sequence[Tensor] | None = None, quiet: bool = False
    ) -> tuple[list[Tensor], None]:
        if cast(Tensor, inputs[0]).is_cpu:
            check_labels(self.op, inputs, self.options)
        if self._watch_is_due and not quiet:
            self._look_at(inputs)
        outputs = reference.evaluate(self.op, inputs, self.options)
        # Views made inside a custom Function could not be modified in place by the caller.
        return [x.clone() for x in outputs] if out is None else copied(outputs, out), None

    def backward(
        self,
        inputs: Inputs,
        stats: object,
        upstream: Upstream,
        needs_grad: tuple[bool, ...],
        out: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        check_storages([f"the gradient of {operand.name}" for operand in self.op.outputs], upstream)
        return copied(reference.gradients(self.op, inputs, self.options, upstream, needs_grad), out)

    def for_restored(self, inputs: Inputs) -> Passes:
        self._check_unchanged(layouts_of(inputs))
        check_storages([operand.name for operand in self.op.inputs], inputs)
        return self


def layouts_of(inputs: Inputs) -> list[tuple]:
    return [(x.shape, x.dtype, x.device, x.stride()) if isinstance(x, Tensor) else () for x in inputs]


def copied(results: list[Tensor], out: Sequence[Tensor] | None) -> list[Tensor]:
    return results if out is None else [buffer.copy_(x) for buffer, x in zip(out, results, strict=True)]
