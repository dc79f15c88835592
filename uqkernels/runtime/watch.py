"""The likely mistakes that show only in a call's values, found without slowing the calls that are healthy.

The CPU kernels glance at their logits and say when to look (csrc/cpu/glance.h). On a GPU a look is queued
now and then, and a later call reads its outcome once that has arrived.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from .._warnings import warn
from .declaration import Finding, Inputs, Kind, Look, Op, Operand, Options, Value
from .doubts import TWO_LOGITS
from .geometry import Geometry

_SAMPLE = 32  # rows, roughly
_GPU_INTERVAL = 100  # a GPU's calls 1, 100, 10,000 and so on are looked at

_in_flight: deque[tuple[torch.cuda.Event, Tensor, str]] = deque()


class Watch:
    """Over the calls of one launcher: of its first input's `look`, and of the axis of its soft labels."""

    def __init__(self, op: Op, inputs: Inputs, options: Options, *, kernel_glances: bool) -> None:
        first = cast(Tensor, inputs[0])
        self._op, self._named = op, op.named_options(options)
        self._geometry = Geometry.of(op, inputs, options)
        self._on_gpu, self._kernel_glances = first.is_cuda, kernel_glances
        self._calls, self._next_look = 0, 1
        self._look: Look | None = None
        self._labels_at: int | None = None
        if first.numel() and (first.is_cpu or first.is_cuda):
            self._look = op.inputs[0].look
            for i, (operand, x) in enumerate(zip(op.inputs, inputs, strict=True)):
                is_soft = operand.kind is Kind.LABEL and isinstance(x, Tensor) and x.is_floating_point()
                if is_soft and self._named["dim"] == -1 and cast(Tensor, x).dim() != 2:
                    self._labels_at = i

    @property
    def is_due(self) -> bool:
        """Whether to call it even if the kernel has reported nothing."""
        return self._labels_at is not None or (self._look is not None and not self._kernel_glances)

    def __call__(self, inputs: Inputs) -> None:
        if not self._on_gpu:
            return self._look_now(inputs)
        self._calls += 1
        if (_in_flight or self._calls >= self._next_look) and not torch.cuda.is_current_stream_capturing():
            self._look_without_waiting(inputs)

    def _look_now(self, inputs: Inputs) -> None:
        found = [message for is_true, message in self._findings(inputs) if is_true]
        # Labels keep their layout, so one batch that is right settles it.
        if (i := self._labels_at) is not None and not found and cast(Tensor, inputs[i]).any():
            self._labels_at = None
        for message in found:
            warn(message)

    def _look_without_waiting(self, inputs: Inputs) -> None:
        _report_what_has_arrived()
        if self._calls >= self._next_look:
            self._next_look *= _GPU_INTERVAL
            for is_true, message in self._findings(inputs):
                on_host, event = is_true.to("cpu", non_blocking=True), torch.cuda.Event()
                event.record(torch.cuda.current_stream(is_true.device))
                _in_flight.append((event, on_host, message))

    def _findings(self, inputs: Inputs) -> Iterator[Finding]:
        if self._look is not None:
            sample = {o.name: self._sample(o, x) for o, x in zip(self._op.inputs, inputs, strict=True)}
            if finding := self._look(sample, self._named):
                yield finding
        if (i := self._labels_at) is not None:
            yield _misread_labels(cast(Tensor, inputs[i]).detach())

    def _sample(self, operand: Operand, x: Value) -> Value:
        """Evenly spaced rows and members of a tensor, with size 1 along the axes that it lacks."""
        if not isinstance(x, Tensor):
            return x
        geometry = self._geometry
        sampled = [a for a, size in enumerate(geometry.shape) if size > 1 and a not in geometry.class_axes]
        each = max(2, round(_SAMPLE ** (1 / max(len(sampled), 1))))
        steps = [math.ceil(size / each) if a in sampled else 1 for a, size in enumerate(geometry.shape)]
        own = geometry.axes(geometry.axes_given(operand, x))
        return x.detach()[
            tuple(slice(None, None, step) if a in own else None for a, step in enumerate(steps))
        ]


def _misread_labels(target: Tensor) -> Finding:
    """Soft labels that do not sum to 1 along the last axis, where they were read, but would elsewhere."""
    target = target[:2] if target.dim() > 1 else target

    def sums_to_one(x: Tensor, axis: int) -> Tensor:
        sums = x.sum(axis, dtype=torch.float32)
        return (((sums - 1).abs() < 0.02) | (sums == 0)).all()

    if target.dim() == 1 or target.shape[1] == 1:
        return ((target == 0) | (target == 1)).all() & ~sums_to_one(target, -1), (
            "the class axis looks wrong: target holds a 0 or a 1 for each logit, but was read as soft labels "
            f"along the last axis. {TWO_LOGITS}"
        )
    return sums_to_one(target, 1) & ~sums_to_one(target, -1), (
        "the class axis looks wrong: target sums to 1 along axis 1, but was read along the last axis. "
        "Pass dim=1"
    )


def _report_what_has_arrived() -> None:
    for _ in range(len(_in_flight)):
        try:
            event, is_true, message = entry = _in_flight.popleft()
        except IndexError:  # another thread took it
            return
        if not event.query():
            _in_flight.append(entry)
        elif is_true:
            warn(message)
