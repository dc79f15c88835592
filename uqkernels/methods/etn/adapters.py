"""Getting ETN's input, the pair (logits, last hidden state), out of a frozen model.

An adapter is not a module, so its model never enters a state_dict or an optimiser. It runs the model in
evaluation mode without gradients, and leaves its modes, flags and hooks as it found them.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from ..base import Loader, batches_on, evaluating, to_device


class Adapter:
    """Called on a batch of a model's inputs, returns logits [N, num_classes] and states [N, hidden_dim]."""

    def __init__(self, model: nn.Module, head: nn.Module | None = None) -> None:
        if head is None:
            layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
            head = layers[-1] if layers else None
        if not isinstance(head, nn.Linear | nn.Conv2d):
            raise TypeError(f"head must be the Linear or Conv2d layer that gives the logits, got {head!r}")
        self.model, self.head = model, head
        linear = isinstance(head, nn.Linear)
        self.hidden_dim: int = getattr(head, "in_features" if linear else "in_channels")
        self.num_classes: int = getattr(head, "out_features" if linear else "out_channels")

    def __call__(self, inputs: Any) -> tuple[Tensor, Tensor]:
        """Runs the model in evaluation mode, without gradients.

        Args:
            inputs: a batch of N, as the adapter's class describes. It is moved to the model's device.

        Returns:
            The logits `[N, num_classes]` and the hidden states `[N, hidden_dim]`.
        """
        with evaluating(self.model):
            return self._logits_and_hidden(to_device(inputs, self._device))

    def cache(self, loader: Loader, batch_size: int = 64) -> DataLoader[Any]:
        """Runs the model once over a data set, and keeps its outputs in main memory.

        Args:
            loader: yields `(inputs, target)` batches.
            batch_size: of the loader that is returned.

        Returns:
            A shuffling loader of `((logits, hidden), target)` batches, for `fit`.
        """
        batches = batches_on(self._device, loader, "loader")
        rows = [[part.cpu() for part in (*self(inputs), target)] for inputs, target, *_ in batches]
        logits, hidden, targets = (torch.cat(column) for column in zip(*rows, strict=True))
        dataset: StackDataset[Any] = StackDataset(TensorDataset(logits, hidden), targets)  # type: ignore[arg-type]
        return DataLoader(dataset, batch_size, shuffle=True)

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    def _logits_and_hidden(self, inputs: Any) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _run(
        self, *args: Any, _narrow: Callable[[Tensor], Tensor] = lambda state: state, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """The model's logits and the head's input, which `_narrow` may cut down before the head sees it."""
        seen, thread = [], threading.get_ident()

        def record(_: nn.Module, head_args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            if threading.get_ident() != thread:  # another caller's pass through the shared model
                return head_args
            seen.append(_narrow(head_args[0]))
            return seen[-1], *head_args[1:]

        with self.head.register_forward_pre_hook(record):
            output = self.model(*args, **kwargs)
        logits = getattr(output, "logits", output)
        if not seen or not isinstance(logits, Tensor) or logits.shape[-1] != self.head.weight.shape[0]:
            raise ValueError(
                f"{type(self.model).__name__} did not return logits made by {self.head}; "
                "it needs a classification head, and head= names that layer"
            )
        return logits, seen[-1]


class ImageClassifierAdapter(Adapter):
    """ETN's input from a timm or torchvision classifier, or any module that maps a tensor to logits.

    Args:
        model: maps `[N, ...]` to logits `[N, C]`.
        head: the layer that gives the logits, whose input is the hidden state. None means the model's last
            linear or convolutional layer.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from uqkernels.methods import ImageClassifierAdapter
        >>> model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
        >>> logits, hidden = ImageClassifierAdapter(model)(torch.rand(4, 1, 8, 8))
        >>> logits.shape, hidden.shape
        (torch.Size([4, 10]), torch.Size([4, 32]))
    """

    def _logits_and_hidden(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        if getattr(inputs, "dtype", None) == torch.float64:  # as NumPy makes them
            dtypes = [weight.dtype for weight in self.model.parameters() if weight.is_floating_point()]
            inputs = inputs if torch.float64 in dtypes else inputs.to(dtypes[0])
        logits, hidden = self._run(inputs)
        if isinstance(self.head, nn.Conv2d):
            hidden = hidden.mean((2, 3))
        return logits, hidden


class SequenceClassifierAdapter(Adapter):
    """ETN's input from a Hugging Face sequence classifier.

    Call it on a tokenizer's output, `[N, tokens]` tensors that are padded on either side.

    Args:
        model: such as one from `AutoModelForSequenceClassification`.
        head: the layer that gives the logits, whose input is the hidden state. None means the model's last
            linear or convolutional layer.

    Example:
        >>> import torch
        >>> from transformers import GPT2Config, GPT2ForSequenceClassification
        >>> from uqkernels.methods import SequenceClassifierAdapter
        >>> config = GPT2Config(n_embd=12, n_layer=1, num_labels=3, pad_token_id=0)
        >>> adapter = SequenceClassifierAdapter(GPT2ForSequenceClassification(config))
        >>> ids = torch.tensor([[5, 6, 7], [8, 9, 0]])
        >>> [x.shape for x in adapter({"input_ids": ids, "attention_mask": (ids > 0).long()})]
        [torch.Size([2, 3]), torch.Size([2, 12])]
    """

    def _logits_and_hidden(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        tokens, last = _pad_right(inputs)
        logits, hidden = self._run(**tokens)
        # A decoder scores every position and keeps the last.
        return logits, _at(hidden, last).squeeze(1) if hidden.ndim == 3 else hidden


class LanguageModelAdapter(Adapter):
    """ETN's input from a Hugging Face language model: the logits of the first token that it would generate.

    Call it on a tokenizer's output, `[N, tokens]` tensors that are padded on either side. If that also holds
    `num_choices` `[N]`, a row keeps that many answers, and the rest get a logit of -inf.

    Args:
        model: a causal or seq2seq model with a language-modelling head.
        answer_ids: the C tokens that serve as classes. None means the whole vocabulary.

    Example:
        >>> import torch
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from uqkernels.methods import LanguageModelAdapter
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=12, n_layer=1))
        >>> adapter = LanguageModelAdapter(model, answer_ids=[32, 33, 34, 35])
        >>> ids = torch.tensor([[5, 6, 7], [8, 9, 0]])
        >>> [x.shape for x in adapter({"input_ids": ids, "attention_mask": (ids > 0).long()})]
        [torch.Size([2, 4]), torch.Size([2, 12])]
    """

    def __init__(self, model: Any, answer_ids: Sequence[int] | None = None) -> None:
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        if head is None:
            raise TypeError(f"model must have a language-modelling head, got {type(model).__name__}")
        super().__init__(model, head)
        self.answer_ids = None if answer_ids is None else [int(token) for token in answer_ids]
        if self.answer_ids is not None:
            distinct = {token for token in self.answer_ids if 0 <= token < self.num_classes}
            if len(distinct) != len(self.answer_ids) or not distinct:
                raise ValueError(
                    f"answer_ids must be distinct token ids below {self.num_classes}, got {self.answer_ids}"
                )
            self.num_classes = len(self.answer_ids)
        self._decoder_start = _decoder_start(model) if model.config.is_encoder_decoder else None

    def _logits_and_hidden(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        tokens, last = _pad_right(inputs)
        num_choices = tokens.pop("num_choices", None)
        if self._decoder_start is not None:
            tokens["decoder_input_ids"] = torch.full_like(last, self._decoder_start).unsqueeze(1)
            last = torch.zeros_like(last)
        # The head sees one position, so no [N, tokens, vocabulary] tensor is built.
        logits, hidden = self._run(**tokens, use_cache=False, _narrow=lambda state: _at(state, last))
        logits = logits[:, 0] if self.answer_ids is None else logits[:, 0, self.answer_ids]
        if num_choices is not None:
            logits = _keep_first(logits, torch.as_tensor(num_choices, device=logits.device))
        return logits, hidden[:, 0]


def _pad_right(inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Tensor]:
    """The inputs with their padding moved to the right, and each row's last position.

    Left padding shifts the positions, and most models take no account of that outside `generate`.
    """
    if not isinstance(inputs, Mapping) or not isinstance(inputs.get("attention_mask"), Tensor):
        raise TypeError('inputs must be a tokenizer\'s output with attention_mask; use return_tensors="pt"')
    real = inputs["attention_mask"].bool()
    if real.ndim != 2 or not (torch.compiler.is_exporting() or real.any(1).all()):
        raise ValueError("attention_mask must be [N, tokens], with at least one token in every row")
    places = torch.arange(real.shape[1], device=real.device)
    order = torch.where(real, places, places + real.shape[1]).argsort(1)  # ONNX has no stable sort
    tokens = {
        name: value.gather(1, order) if isinstance(value, Tensor) and value.shape == real.shape else value
        for name, value in inputs.items()
        if name != "labels"  # a collator's, from which the model would compute a loss
    }
    return tokens, real.sum(1) - 1


def _at(states: Tensor, position: Tensor) -> Tensor:
    return states.gather(1, position.to(states.device)[:, None, None].expand(-1, 1, states.shape[2]))


def _decoder_start(model: Any) -> int:
    for config in (model.generation_config, model.config):
        if getattr(config, "decoder_start_token_id", None) is not None:
            return config.decoder_start_token_id
    raise ValueError("model has no decoder_start_token_id in its configuration")


def _keep_first(logits: Tensor, num_choices: Tensor) -> Tensor:
    rows, classes = logits.shape
    in_range = torch.compiler.is_exporting() or ((num_choices >= 1) & (num_choices <= classes)).all()
    if num_choices.shape != (rows,) or not in_range:
        raise ValueError(f"num_choices must hold {rows} counts from 1 to {classes}, got {num_choices}")
    return logits.masked_fill(torch.arange(classes, device=logits.device) >= num_choices[:, None], -torch.inf)
