"""The error for a label that is out of range. Only CPU tensors get it: it has to read them."""

from typing import cast

from torch import Tensor

from .kernels import Kernel, Kind, Options, Value


def check_labels(kernel: Kernel, inputs: tuple[Value, ...], options: Options) -> None:
    for operand, value in zip(kernel.inputs, inputs, strict=True):
        if operand.kind is Kind.LABEL and isinstance(value, Tensor) and not value.is_floating_point():
            classes = cast(Tensor, inputs[0]).shape[options[0]]
            ignore_index = kernel.named_options(options)["ignore_index"]
            labels = value.long()
            bad = labels[((labels < 0) | (labels >= classes)) & (labels != ignore_index)]
            if bad.numel():
                raise ValueError(
                    f"{operand.name} holds {bad[0].item()}, which is neither a class in [0, {classes}) "
                    f"nor ignore_index ({ignore_index})"
                )
