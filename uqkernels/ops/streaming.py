"""The decomposition of an ensemble whose members arrive one at a time."""

import math
from collections.abc import Mapping
from typing import Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from .._warnings import warn
from ..reference import streaming as reference
from ..runtime.backends.selection import requested
from ..runtime.checks import check_axis, check_tensor, number, scalar
from ..runtime.coercion import python_scalar
from ..runtime.declaration import DIM, OUTPUT_DIM, Axes, Kind, Op, Operand
from ..runtime.dispatch import is_eager, run
from ..runtime.doubts import voice
from ..runtime.launcher import launcher_for
from ..runtime.registration import register
from .common import FROM_LOGITS, TEMPERATURE, check_temperature_applies
from .results import Decomposition, DecompositionWithProbs

_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread over the unit interval as evenly as any can
_LARGEST_RATIO = 1e30  # of two weights, so that it is a float32
_MEMBER = (
    Operand("logits", Axes.ALL, Kind.CONSTANT),
    TEMPERATURE,
    Operand("weight_ratio", Axes.SCALAR, Kind.CONSTANT),  # the weight so far over the member's
    Operand("dither", Axes.SCALAR, Kind.CONSTANT),
)


def _operands(state: dict[str, Axes], prefix: str = "") -> tuple[Operand, ...]:
    return tuple(Operand(prefix + name, axes, Kind.CONSTANT) for name, axes in state.items())


# Each op maps a state to the next. Unlike any other op's, its outputs may be its inputs' own memory.
_STATE = {"probs": Axes.ALL, "aleatoric": Axes.ROW, "epistemic": Axes.ROW}
STREAMING_UPDATE = register(
    Op(
        reference.streaming_update,
        inputs=(*_MEMBER, *_operands(_STATE)),
        outputs=_operands(_STATE, "new_"),
        options=(DIM, FROM_LOGITS),
        fixed_members=1,
        has_sigmoid_form=True,
    )
)
_SIGMOID_STATE = dict.fromkeys(("probs", "complement", "aleatoric", "epistemic"), Axes.ALL)
SIGMOID_STREAMING_UPDATE = register(
    Op(
        reference.sigmoid_streaming_update,
        inputs=(*_MEMBER, *_operands(_SIGMOID_STATE)),
        outputs=_operands(_SIGMOID_STATE, "new_"),
        options=(OUTPUT_DIM, FROM_LOGITS),
    )
)


class StreamingDecomposition:
    """`uncertainty_decomposition` of members that arrive one at a time, and are never stored.

    It keeps the members' mean probabilities in float32, and two numbers a row. With `sigmoid` it keeps four
    numbers for each logit. Nothing gets a gradient.

    Args:
        temperature: a positive number or a 0-d tensor.
        from_logits: False takes probabilities, zeros included, and divides each row by its sum.
        sigmoid: makes each logit a Bernoulli of its own. There is then no class axis.
        dim: the class axis, shown last in the shapes of the methods.

    Attributes:
        count: the number of members so far.
        weight: the sum of their weights.

    Example:
        >>> import torch, uqkernels
        >>> stream = uqkernels.StreamingDecomposition()
        >>> for member in torch.tensor([[3.0, 0.0], [0.0, 3.0]]):
        ...     stream.update(member)
        >>> result = stream.compute()
        >>> result.total, result.aleatoric, result.epistemic
        (tensor(0.6931), tensor(0.1909), tensor(0.5023))
    """

    def __init__(
        self,
        *,
        temperature: Tensor | float = 1.0,
        from_logits: bool = True,
        sigmoid: bool = False,
        dim: int = -1,
    ) -> None:
        temperature = scalar("temperature", temperature, above=0)
        check_temperature_applies(temperature, from_logits)
        self.temperature = temperature.detach() if isinstance(temperature, Tensor) else temperature
        self.from_logits, self.sigmoid, self.dim = map(python_scalar, (from_logits, sigmoid, dim))
        self.reset()

    def reset(self) -> None:
        """Forgets all members and frees their memory. The next may have any shape."""
        self.count, self.weight = 0, 0.0
        self._state: dict[str, Tensor] = {}

    def update(self, logits: Tensor, weight: float = 1.0) -> None:
        """Adds a member, in one kernel that allocates nothing of its size.

        Args:
            logits: `[..., C]`, of the same shape for every member. Its dtype and strides may vary.
            weight: a number, at least 0. A member of weight 0 is left out.
        """
        if torch.compiler.is_dynamo_compiling():  # it would compile anew for each member's number
            return torch.compiler.disable(self.update)(logits, weight)
        check_tensor("logits", logits)
        weight = number("weight", weight, least=0)
        self._check_shape("logits", logits)
        if weight > 0:
            self._add(logits, weight, self.temperature, self.from_logits)
            self.count += 1

    def merge(self, other: "StreamingDecomposition") -> None:
        """Adds all the members of another stream, which stays as it is.

        Args:
            other: on any device, with the same `sigmoid`, class axis and shape; or empty.
        """
        if not isinstance(other, StreamingDecomposition):
            raise TypeError(f"other must be a StreamingDecomposition, got {type(other).__name__}")
        if not other.count:
            return
        self._check_axes("other", other.sigmoid, other.dim, other._state["probs"])
        self._check_shape("other", other._state["probs"])
        if not self.count:
            self._adopt(other._state, other.count, other.weight)
            return
        theirs = {name: x.to(self._state["probs"].device) for name, x in other._state.items()}
        total = self.weight + other.weight
        share = other.weight / total
        # Their mean joins as one member. The kernel takes all its entropy for aleatoric, so that is redone.
        # Not lerp, which would round the share to float32 before it takes 1 - share.
        aleatoric = self.weight / total * self._state["aleatoric"] + share * theirs["aleatoric"]
        within, count = share * theirs["epistemic"], other.count
        mean = (theirs["probs"] / theirs["complement"]).log() if self.sigmoid else theirs["probs"]
        self._add(mean, other.weight, 1.0, self.sigmoid)
        self._state["aleatoric"].copy_(aleatoric)
        self._state["epistemic"].add_(within)
        self.count += count

    def merged_across_ranks(
        self, process_group: "dist.ProcessGroup | None" = None
    ) -> "StreamingDecomposition":
        """A new stream with the members of all ranks, the same on each. This one stays as it is.

        Every rank must make the call, even with no members. The states are broadcast in turn, so a rank needs
        memory for two more of them, however many ranks there are.

        Args:
            process_group: None is the default group.

        Returns:
            A `StreamingDecomposition` with this one's settings.
        """
        like = {name: torch.empty_like(x, device="meta") for name, x in self._state.items()}
        device_type = self._state["probs"].device.type if self.count else None
        streams: list = [None] * dist.get_world_size(process_group)
        dist.all_gather_object(streams, (self._twin(like), device_type), process_group)
        merged = self._twin({}, count=0, weight=0.0)
        for rank, (stream, device_type) in enumerate(streams):
            is_own = rank == dist.get_rank(process_group)
            for name, x in stream._state.items():
                if is_own:
                    stream._state[name] = self._state[name].contiguous()
                else:
                    stream._state[name] = torch.empty(x.shape, dtype=x.dtype, device=device_type)
                dist.broadcast(stream._state[name], group=process_group, group_src=rank)
            merged.merge(stream)
            stream.reset()
        return merged

    @overload
    def compute(self, *, return_probs: Literal[True] = ...) -> DecompositionWithProbs: ...
    @overload
    def compute(self, *, return_probs: bool) -> Decomposition: ...
    def compute(self, *, return_probs: bool = True) -> Decomposition:
        """The decomposition of the members so far. More may follow, and will not change it.

        Args:
            return_probs: False spares the copy of the mean probabilities.

        Returns:
            A `Decomposition`. Each field is `[...]`, but `probs` is `[..., C]` or None. With `sigmoid`, all
            have a member's shape.
        """
        if not self.count:
            raise RuntimeError("there is no member yet; call update first, with a weight above 0")
        probs, aleatoric, epistemic = (self._state[name] for name in _STATE)
        most = math.log(2 if self.sigmoid else probs.shape[self.dim])
        epistemic = epistemic.clamp(max=min(most, math.log(self.count)))
        return Decomposition(
            (aleatoric + epistemic).clamp_max_(most),
            aleatoric.clamp(max=most),
            epistemic,
            probs.clamp(max=1) if return_probs else None,
        )

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the state and its settings, for `torch.save` or safetensors.

        Returns:
            Tensors by name.
        """
        numbers = {name: getattr(self, name) for name in ("count", "weight", "temperature", "sigmoid", "dim")}
        return {
            **{
                name: torch.tensor(float(x), dtype=torch.float64, device="cpu") for name, x in numbers.items()
            },
            **{name: x.clone(memory_format=torch.contiguous_format) for name, x in self._state.items()},
        }

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Replaces the state with a copy of a saved one. A load that fails changes nothing.

        Args:
            state_dict: from a stream with the same `sigmoid` and class axis.
        """
        names = ["count", "weight", "temperature", "sigmoid", "dim"]
        if missing := [name for name in names if name not in state_dict]:
            raise ValueError(f"state_dict is not a StreamingDecomposition's: it lacks {', '.join(missing)}")
        count, weight, temperature, sigmoid, dim = (state_dict[name].item() for name in names)
        names = list(_SIGMOID_STATE if sigmoid else _STATE) if count else []
        if missing := [name for name in names if name not in state_dict]:
            raise ValueError(f"state_dict has {count:.0f} members, but lacks {', '.join(missing)}")
        if count:
            self._check_axes("state_dict", bool(sigmoid), int(dim), state_dict["probs"])
        if not math.isclose(temperature, float(self.temperature), rel_tol=1e-6):
            warn(
                f"state_dict was saved under other settings than this stream's: temperature was "
                f"{temperature} and is {float(self.temperature)}. Build it with the saved one to go on."
            )
        self._adopt({name: state_dict[name] for name in names}, int(count), weight)

    def __repr__(self) -> str:
        settings = f"temperature={self.temperature}, from_logits={self.from_logits}, sigmoid={self.sigmoid}"
        return f"StreamingDecomposition({settings}, dim={self.dim}) of {self.count} members"

    def _add(self, logits: Tensor, weight: float, temperature: Tensor | float, from_logits: bool) -> None:
        eager = is_eager(logits)
        logits = (logits.as_subclass(Tensor) if eager else logits).detach()
        state = self._state
        if not state or state["probs"].device != logits.device:
            # Tensors of inference mode could not be updated outside it.
            with torch.inference_mode(False):
                state = {name: x.to(logits.device) for name, x in (state or self._zeros(logits)).items()}
        tensors = list(state.values())
        ratio = min(self.weight / weight, _LARGEST_RATIO)
        # It stays short of half an ulp, and is 0 for the first member, so that equal members stay equal.
        dither = (
            0.999 * ((self.count * _GOLDEN + 0.5) % 1 - 0.5) if tensors[0].dtype == torch.float32 else 0.0
        )
        op, axis = (SIGMOID_STREAMING_UPDATE, None) if self.sigmoid else (STREAMING_UPDATE, self.dim)
        inputs, options = (logits, temperature, ratio, dither, *tensors), (axis, from_logits)
        if eager and (launcher := launcher_for(op, inputs, options, requested())):
            voice(launcher.doubts)
            launcher.forward(inputs, tensors)
        else:
            for old, new in zip(tensors, run(op, inputs, options), strict=True):
                old.copy_(new)
        self._state, self.weight = state, self.weight + weight

    def _zeros(self, logits: Tensor) -> dict[str, Tensor]:
        """Laid out as the first member is, so that the kernel walks through all alike."""
        dtype = torch.float64 if logits.dtype == torch.float64 else torch.float32
        if self.sigmoid:
            return {name: torch.zeros_like(logits, dtype=dtype) for name in _SIGMOID_STATE}
        check_axis("dim", self.dim, "logits", logits)
        if logits.shape[self.dim] == 0:
            raise ValueError(f"logits must have at least one class along dim={self.dim}")
        models = {Axes.ALL: logits, Axes.ROW: logits.select(self.dim, 0)}
        return {name: torch.zeros_like(models[axes], dtype=dtype) for name, axes in _STATE.items()}

    def _adopt(self, state: Mapping[str, Tensor], count: int, weight: float) -> None:
        with torch.inference_mode(False):
            self._state = {name: x.detach().clone() for name, x in state.items()}
        self.count, self.weight = count, weight

    def _twin(self, state: dict[str, Tensor], **changes: float) -> "StreamingDecomposition":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _state=state, **changes)
        return twin

    def _check_shape(self, name: str, member: Tensor) -> None:
        if self.count and member.shape != self._state["probs"].shape:
            raise ValueError(
                f"{name} has shape {list(member.shape)}, but the members so far have shape "
                f"{list(self._state['probs'].shape)}; call reset() before the next input's members"
            )

    def _check_axes(self, name: str, sigmoid: bool, dim: int, probs: Tensor) -> None:
        if sigmoid != self.sigmoid:
            raise ValueError(f"{name} has sigmoid={sigmoid}, but this stream has sigmoid={self.sigmoid}")
        if not sigmoid and self.dim not in (dim % probs.dim(), dim % probs.dim() - probs.dim()):
            raise ValueError(f"{name} has its classes along dim={dim}, but this stream has dim={self.dim}")
