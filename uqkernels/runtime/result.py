"""What every result with several fields can do, so that other libraries can walk it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

ResultT = TypeVar("ResultT", bound="Result")


class Result(Mapping[str, Any]):
    """The base of a dataclass of tensors that share their leading axes, the rows.

    It is a mapping of the fields that are not None, since that is what collate functions and other libraries
    know how to walk. So `len` counts fields and iteration gives their names. Any other index selects rows.
    """

    __dataclass_fields__: Any
    __eq__, __hash__ = object.__eq__, object.__hash__  # a Mapping would compare tensors, and have no hash

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in self.__dataclass_fields__ if getattr(self, name) is not None])

    def __len__(self) -> int:
        return len(list(self.__iter__()))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.__dataclass_fields__ and getattr(self, name) is not None

    @overload
    def __getitem__(self, index: str) -> Any: ...
    @overload
    def __getitem__(self: ResultT, index: int | slice | Tensor | list | tuple) -> ResultT: ...
    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, str):
            return _select_rows(self, index if isinstance(index, tuple) else (index,))
        if index not in self:
            raise KeyError(index)
        return getattr(self, index)

    def to(self: ResultT, *args: Any, **kwargs: Any) -> ResultT:
        """Moves every field. A dtype applies to the floating ones alone, as in `Module.to`.

        Args:
            args, kwargs: as for `Tensor.to`.

        Returns:
            A result of the same type.
        """

        def move(x: Tensor) -> Tensor:
            moved = x.to(*args, **kwargs)
            return moved if x.is_floating_point() or moved.dtype == x.dtype else x.to(moved.device)

        return _map(move, self)

    def cpu(self: ResultT) -> ResultT:
        """Moves every field to the CPU.

        Returns:
            A result of the same type.
        """
        return self.to("cpu")

    def detach(self: ResultT) -> ResultT:
        """Detaches every field from autograd's graph.

        Returns:
            A result of the same type.
        """
        return _map(lambda x: x.detach(), self)

    @classmethod
    def cat(cls: type[ResultT], results: Sequence[ResultT]) -> ResultT:
        """Joins the results of several batches along their first axis.

        Args:
            results: of one type and with the same fields, such as those of Lightning's `Trainer.predict`.

        Returns:
            A result of their type.
        """
        if not results or any(list(x) != list(results[0]) for x in results):
            raise ValueError("results must hold at least one result, and all must have the same fields")
        return _map(lambda *parts: torch.cat(parts), *results)

    def as_channels(self) -> dict[str, Tensor]:
        """The floating fields of a call with `dim=1`, as MONAI's sliding window blends them.

        Returns:
            By name, each `[B, 1, ...]`, or `[B, C, ...]` if it has classes. Class indices are left out,
            since they cannot be averaged.
        """
        rank = len(_row_shape(self))
        fields = {name: x for name, x in self.items() if isinstance(x, Tensor) and x.is_floating_point()}
        return {name: x.unsqueeze(1) if x.dim() == rank else x for name, x in fields.items()}


def register_result(cls: type[ResultT]) -> type[ResultT]:
    """Decorates a `@dataclass(frozen=True, eq=False)` that derives from `Result`.

    It becomes a pytree, for torch.compile, export and vmap. It also takes the two ways in which libraries
    rebuild what they have walked: Accelerate and `default_collate` call the class with one mapping, and
    Lightning assigns to the fields of a copy. It stays declared frozen so that frozen subclasses are legal.
    """
    del cls.__setattr__, cls.__delattr__
    from_fields = cls.__init__
    required = [x.name for x in dataclasses.fields(cls) if x.default is dataclasses.MISSING]  # type: ignore[arg-type]
    absent = dict.fromkeys(required)  # a mapping leaves out the fields that are None

    @functools.wraps(from_fields)
    def __init__(self: ResultT, *args: Any, **kwargs: Any) -> None:
        if len(args) == 1 and not kwargs and isinstance(args[0], Mapping):
            from_fields(self, **{**absent, **args[0]})
        else:
            from_fields(self, *args, **kwargs)

    cls.__init__ = __init__  # type: ignore[method-assign, assignment]
    torch.export.register_dataclass(cls, serialized_type_name=f"uqkernels.{cls.__name__}")
    return cls


def _map(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """`first`, with `function` of each of its tensors and of their counterparts in the others."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if not isinstance(first, Mapping):
        return first
    fields = {name: _map(function, first[name], *[x[name] for x in others]) for name in first}
    return dataclasses.replace(first, **fields) if isinstance(first, Result) else fields  # type: ignore[type-var]


def _row_shape(result: Result) -> torch.Size:
    """That of the field with the fewest axes."""
    shapes = [x.shape for x in result.values() if isinstance(x, Tensor)]
    return shapes[[len(x) for x in shapes].index(min([len(x) for x in shapes]))]


def _select_rows(result: ResultT, index: tuple) -> ResultT:
    rows = _row_shape(result)
    # The leading axes that the index speaks of. An ellipsis stands for axes of rows, and never of classes.
    count = sum([_axes_indexed(x) for x in index])
    if places := [i for i, x in enumerate(index) if x is Ellipsis]:
        index = (*index[: places[0]], *[slice(None)] * (len(rows) - count), *index[places[0] + 1 :])
        count = max(count, len(rows))
    if count > len(rows):
        raise IndexError(f"too many indices for a result whose rows have shape {list(rows)}")

    def select(x: Tensor) -> Tensor:
        if x.shape[:count] != rows[:count]:
            raise IndexError(
                f"a field of shape {list(x.shape)} has its classes among the indexed axes of the rows, "
                f"{list(rows)}; index the fields one by one"
            )
        return x[index]

    return _map(select, result)


def _axes_indexed(index: Any) -> int:
    if index is None or index is Ellipsis:
        return 0
    if isinstance(index, (int, slice)):
        return 1
    index = torch.as_tensor(index)
    return index.dim() if index.dtype == torch.bool else 1
