"""`LinearLogits`: an output layer's logits, which the ops make a chunk at a time and never store."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..runtime.checks import check_tensor, integer, number
from ..runtime.declaration import is_dtensor
from ..runtime.dispatch import is_pending
from ..runtime.storage import check_storage
from ..runtime.torch_private import dispatch_mode_count
from .chunked import ChunkedLogits
from .heads import read_head
from .projection import Projection

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(eq=False, repr=False)
class LinearLogits(ChunkedLogits):
    """Stands for an output layer's logits, `[..., V]`. The ops take it in their place, and never store them.

        logits = softcap · tanh(logit_scale · (hidden @ weight.T + bias) / softcap)

    Rows can be indexed as a tensor's, and `[..., :V]` drops the end of a padded vocabulary. Gradients reach
    every tensor that requires one, unless it is made under `torch.no_grad()`.

    With `DTensor`s for `hidden` and `weight`, as in tensor parallelism, each rank makes only its own classes.
    A `DTensor` weight beside plain hidden states, as in FSDP2, is gathered now; every rank must take part.

    Attributes:
        hidden: `[..., D]`.
        weight: `[V, D]`.
        bias: `[V]`, or None.
        logit_scale: a positive factor, as in Cohere's models.
        softcap: bounds the logits, as in Gemma 2. None leaves out the tanh.
        chunk_rows: how many rows' logits exist at once. None fits them and their gradient into 512 MiB on the
            CPU, and into 2 GiB on a GPU.
        dtype: of the matmuls and the logits. None takes what `F.linear` would give now, autocast included.
        adapters: pairs of `[..., r]` and `[V, r]` whose products join `hidden @ weight.T`; see `from_module`.
        classes: for a weight that is split over ranks, how many of its first classes `[..., :V]` has kept.

    Example:
        >>> import torch, uqkernels
        >>> hidden, weight = torch.zeros(2, 5, 16), torch.randn(1000, 16, requires_grad=True)
        >>> logits = uqkernels.LinearLogits(hidden, weight)
        >>> logits[:, :-1].shape, uqkernels.entropy(logits[:, -1]).detach()
        (torch.Size([2, 4, 1000]), tensor([6.9078, 6.9078]))
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    _: KW_ONLY
    logit_scale: float = 1.0
    softcap: float | None = None
    chunk_rows: int | None = None
    dtype: torch.dtype = None  # type: ignore[assignment]
    adapters: tuple[tuple[Tensor, Tensor], ...] = ()
    classes: int | None = None

    def __post_init__(self) -> None:
        if is_pending(self.hidden):
            self.hidden = self.hidden.clone()  # which waits for it
        if self._is_sharded():
            self._gather_parameters()
        _check_term("hidden", self.hidden, "weight", self.weight)
        if self.bias is not None:
            _check_operand("bias", self.bias, self.hidden)
            if self.bias.shape != self.weight.shape[:1]:
                raise ValueError(
                    f"bias must have shape {list(self.weight.shape[:1])} to go with weight of shape "
                    f"{list(self.weight.shape)}, got {list(self.bias.shape)}"
                )
        for hidden, weight in self.adapters:
            _check_term("adapters[i][0]", hidden, "adapters[i][1]", weight)
            if (*hidden.shape[:-1], weight.shape[0]) != (
                *self.shape[:-1],
                self.weight.shape[0],
            ) or hidden.device != self.device:
                raise ValueError(f"adapters must give logits of shape {list(self.shape)} on {self.device}")
        self.logit_scale = number("logit_scale", self.logit_scale, above=0)
        if self.softcap is not None:
            self.softcap = number("softcap", self.softcap, above=0)
        if self.chunk_rows is not None:
            self.chunk_rows = integer("chunk_rows", self.chunk_rows, least=1)
        if self.classes is not None and not (
            is_dtensor(self.weight) and integer("classes", self.classes, least=0) <= self.weight.shape[0]
        ):
            raise ValueError("classes is set by indexing; write logits[..., :V]")
        if self.dtype is None:
            self.dtype = _dtype_in_linear(self.hidden)
            for name, x in (("weight", self.weight), ("bias", self.bias)):
                if x is not None and _dtype_in_linear(x) != self.dtype:
                    raise TypeError(
                        f"{name} is {x.dtype}, but hidden is {self.hidden.dtype}; cast one, or use autocast"
                    )
        elif self.dtype not in _FLOATS:
            raise TypeError(f"dtype must be float32, bfloat16, float16 or float64, got {self.dtype}")
        self.hidden, self.weight = _in_graph(self.hidden), _in_graph(self.weight)
        self.bias = None if self.bias is None else _in_graph(self.bias)
        self.adapters = tuple([(_in_graph(hidden), _in_graph(weight)) for hidden, weight in self.adapters])

    def _gather_parameters(self) -> None:
        """FSDP2's shards become whole parameters. A tensor-parallel layer's stay as they are."""
        from .sharded.layout import unshard

        check_tensor("hidden", self.hidden)
        self.weight = unshard(self.weight, self.hidden)
        self.bias = None if self.bias is None else unshard(self.bias, self.hidden)
        self.adapters = tuple([(hidden, unshard(weight, hidden)) for hidden, weight in self.adapters])

    @classmethod
    def from_module(
        cls,
        hidden: Tensor,
        head: nn.Module,
        *,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        chunk_rows: int | None = None,
    ) -> "LinearLogits":
        """Stands for `head(hidden)`. It refuses a head that is quantised, uses DoRA or has hooks.

        The hooks of `ColwiseParallel` and `fully_shard` are understood.

        Args:
            hidden: `[..., D]`.
            head: an `nn.Linear`, with or without PEFT's LoRA adapters.
            logit_scale, softcap, chunk_rows: as for the class.

        Returns:
            The logits, `[..., V]`.
        """
        check_tensor("hidden", hidden)
        hidden, weight, bias, adapters = read_head(hidden, head)
        return cls(
            hidden,
            weight,
            bias,
            logit_scale=logit_scale,
            softcap=softcap,
            chunk_rows=chunk_rows,
            adapters=adapters,
        )

    @property
    def shape(self) -> torch.Size:
        """That of `hidden`, with V in place of D."""
        return self.hidden.shape[:-1] + (self.weight.shape[:1] if self.classes is None else (self.classes,))

    @property
    def device(self) -> torch.device:
        """That of `hidden` and `weight`."""
        return self.hidden.device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.hidden.dim()

    def detach(self) -> "LinearLogits":
        """Cuts every tensor off from autograd, as for a teacher.

        Returns:
            The same logits, which cost no gradient's matmul.
        """
        return self._map(Tensor.detach, Tensor.detach, self.classes)

    def materialize(self) -> Tensor:
        """Computes and stores all the logits, as ordinary differentiable PyTorch code.

        Returns:
            `[..., V]`.
        """
        dtype = self.dtype
        with torch.autocast("cpu" if self.hidden.is_meta else self.device.type, enabled=False):
            bias = None if self.bias is None else self.bias.to(dtype)
            logits = F.linear(self.hidden.to(dtype), self.weight.to(dtype), bias)
            for hidden, weight in self.adapters:
                logits = logits + F.linear(hidden.to(dtype), weight.to(dtype))
        if self.classes is not None:
            logits = logits[..., : self.classes]
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def __getitem__(self, index: Any) -> "LinearLogits":
        index = index if isinstance(index, tuple) else (index,)
        names_classes = any(x is Ellipsis for x in index) or sum(map(_axes_taken, index)) >= self.ndim
        classes: Any = slice(None)
        if names_classes and index[-1] is not Ellipsis:
            index, classes = index[:-1], index[-1]
        if not isinstance(classes, slice):
            raise IndexError(
                "the class axis of LinearLogits must stay last and takes only a slice, as in [..., :V]; "
                f"got {type(classes).__name__}"
            )
        rows = (*index, slice(None))
        if self._is_sharded():
            return self._index_sharded(rows, classes)
        # Autograd would copy the weight's gradient even for a slice that keeps every class.
        keeps_all = classes.start is None and classes.step is None
        keeps_all = keeps_all and (classes.stop is None or classes.stop >= self.weight.shape[0])
        return self._map(lambda x: x[rows], lambda x: x if keeps_all else x[classes])

    def _index_sharded(self, rows: tuple, classes: slice) -> "LinearLogits":
        """A slice of the weight would gather it. Each rank drops its own classes past the end, in the op."""
        from .sharded.layout import index_rows

        start, stop, step = classes.indices(self.shape[-1])
        if start == 0 and step == 1 and is_dtensor(self.weight):
            kept = None if stop == self.weight.shape[0] else stop
            return self._map(lambda x: index_rows(x, rows), lambda x: x, kept)
        return self._map(lambda x: index_rows(x, rows), lambda x: x[start:stop:step])

    def __repr__(self) -> str:
        return f"LinearLogits(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def _map(self, on_rows: Any, on_classes: Any, classes: int | None = None) -> "LinearLogits":
        return LinearLogits(
            on_rows(self.hidden),
            on_classes(self.weight),
            None if self.bias is None else on_classes(self.bias),
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            chunk_rows=self.chunk_rows,
            dtype=self.dtype,
            adapters=tuple([(on_rows(hidden), on_classes(weight)) for hidden, weight in self.adapters]),
            classes=classes,
        )

    def _tensors(self) -> list[Tensor | None]:
        return [self.hidden, self.weight, self.bias, *[x for term in self.adapters for x in term]]

    def _is_sharded(self) -> bool:
        return any(is_dtensor(x) for x in self._tensors())

    def _parts(self) -> Projection:
        terms = ((self.hidden, self.weight), *self.adapters)
        return Projection(terms, self.bias, self.logit_scale, self.softcap, self.dtype, self.chunk_rows)

    def _stand_in(self) -> Tensor:
        return torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)


torch.export.register_dataclass(LinearLogits, serialized_type_name="uqkernels.LinearLogits")


def _in_graph(x: Tensor) -> Tensor:
    """As a matmul made now would leave it: cut off without grad mode, and otherwise behind a node."""
    if not torch.is_grad_enabled():
        return x.detach()
    # DDP's find_unused_parameters does not see a parameter that leaves `forward` as itself.
    return x.view_as(x) if isinstance(x, nn.Parameter) else x


def _axes_taken(index: Any) -> int:
    if isinstance(index, Tensor) and index.dtype == torch.bool:
        return index.dim()
    return 0 if index is None else 1


def _dtype_in_linear(x: Tensor) -> torch.dtype:
    kind = x.device.type
    if x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def _check_operand(name: str, x: Tensor, hidden: Tensor) -> None:
    check_tensor(name, x)
    check_storage(name, x)
    is_traced = is_compiling() or dispatch_mode_count()
    if not is_traced and type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_dtensor(x):
        raise TypeError(
            f"{name} must be an ordinary tensor or a DTensor, not quantised; got {type(x).__name__}"
        )
    if x.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {x.dtype}")
    if x.device != hidden.device:
        raise ValueError(f"{name} is on {x.device}, but hidden is on {hidden.device}")


def _check_term(hidden_name: str, hidden: Tensor, weight_name: str, weight: Tensor) -> None:
    _check_operand(hidden_name, hidden, hidden)
    _check_operand(weight_name, weight, hidden)
    if hidden.dim() == 0:
        raise ValueError(f"{hidden_name} must have shape [..., D], got []")
    if weight.dim() != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"{weight_name} must have shape [V, {hidden.shape[-1]}] to go with {hidden_name} of shape "
            f"{list(hidden.shape)}, got {list(weight.shape)}"
        )
