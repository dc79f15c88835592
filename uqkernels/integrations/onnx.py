"""A method's `predict`, or any module that calls the ops, as an ONNX model with named outputs."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._extras import require
from ..methods.base import Method, evaluating
from ..methods.batches import leaves, map_nested

__all__ = ["export"]


def export(
    model: nn.Module,
    x: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    adapter: Any = None,
    dynamic_axes: tuple[int, ...] = (0,),
    **options: Any,
) -> "torch.onnx.ONNXProgram":
    """Exports `model.predict(x)` of a method, or `model(x)` of another module, in evaluation mode.

    The graph has only standard ONNX operators, so running it needs neither uqkernels nor torch. A result's
    fields become outputs of the same names, and a method with a threshold adds `rejected`. The input is
    called `x`; several are `x_0`, `x_1` and so on, or have their keys as names.

    This is `torch.onnx.export` with those choices made, and needs the `onnx` extra.

    Args:
        model: a `Method`, or a module that returns a result, a dict of tensors or tensors.
        x: an example of at least two inputs: a tensor, or a tuple or dict of tensors.
        path: where to save the model. Weights of over 2 GB go into a second file beside it.
        adapter: ETN's. The graph then holds the frozen model too, and `x` is that model's input.
        dynamic_axes: the axes of each tensor in `x` whose size may change, where it has them: the batch, and
            perhaps the length of a text or the sides of an image.
        options: keywords of the call, such as `level=0.9`. They are fixed in the graph.

    Returns:
        torch's `ONNXProgram`.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from uqkernels.integrations import onnx
        >>> from uqkernels.methods import Fisher8
        >>> program = onnx.export(Fisher8(nn.Identity(), 4), torch.zeros(2, 4), level=0.9)
        >>> [output.name for output in program.model.graph.outputs]
        ['mean', 'std', 'lower', 'upper']
    """
    require("onnxscript", "onnxscript", "integrations.onnx.export")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Method or another nn.Module, got {type(model).__name__}")
    # Contiguous copies: the tracer would keep a view's strides, and take a tensor given twice for one input.
    tensors = [leaf.detach().clone(memory_format=torch.contiguous_format) for leaf in leaves(x)]
    if not tensors:
        raise TypeError(f"x must be a tensor, or a tuple or dict of tensors, got {type(x).__name__}")
    axes = [[axis for axis in dynamic_axes if -t.dim() <= axis < t.dim()] for t in tensors]
    if any(t.shape[axis] < 2 for t, own in zip(tensors, axes, strict=True) for axis in own):
        raise ValueError(f"x needs at least 2 entries along {dynamic_axes=}, or export would fix their size")
    if isinstance(x, Mapping) and len(x) == len(tensors):
        input_names = list(x)
    else:
        input_names = ["x"] if len(tensors) == 1 else [f"x_{i}" for i in range(len(tensors))]

    call = _Call(model, adapter, x, options)
    with evaluating(call):
        outputs = call(*tensors)  # eagerly first, where a mistake has a plain message
        shapes = tuple(
            {axis % t.dim(): torch.export.Dim.DYNAMIC for axis in own}
            for t, own in zip(tensors, axes, strict=True)
        )
        program = torch.onnx.export(
            call,
            tuple(tensors),
            input_names=input_names,
            output_names=list(outputs),
            dynamic_shapes=(shapes,),
            verbose=False,
        )
    assert program is not None
    # The exporter may already have given an inner value the name of an output, such as `mean`.
    require("onnx_ir.passes.common", "onnxscript", "integrations.onnx.export").NameFixPass()(program.model)
    if path is not None:
        program.save(os.path.expanduser(path))
    return program


class _Call(nn.Module):
    """From the tensors of `x`, in order, to a flat dict of tensors."""

    def __init__(self, model: nn.Module, adapter: Any, x: Any, options: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.adapter, self.options = model, adapter, options
        self.frozen = None if adapter is None else adapter.model  # so that its weights count as ours
        self.layout = map_nested(lambda _: Tensor, x, torch.is_tensor)

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        given = iter(tensors)
        x = map_nested(lambda _: next(given), self.layout, lambda item: item is Tensor)
        x = x if self.adapter is None else self.adapter(x)
        if not isinstance(self.model, Method):
            return _named(self.model(x, **self.options), "")
        prediction = self.model.predict(x, **self.options)
        if self.model.rejection_threshold is None:
            return _named(prediction, "")
        return {**_named(prediction, ""), "rejected": self.model.rejects(prediction)}


def _named(value: Any, name: str) -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {name or "output": value}
    if isinstance(value, tuple | list):
        value = {f"{'' if name else 'output_'}{index}": item for index, item in enumerate(value)}
    items = value.items() if isinstance(value, Mapping) else ()
    parts = [_named(item, f"{name}_{key}" if name else key) for key, item in items]
    return {key: tensor for part in parts for key, tensor in part.items()}
