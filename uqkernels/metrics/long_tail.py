"""Accuracy on many-, medium- and few-shot classes, under any test prior."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Integers = Tensor | np.ndarray | Sequence[int]


@dataclass(frozen=True)
class ShotAccuracy:
    """Means of the per-class accuracies, from 0 to 1. A group without a tested class is NaN."""

    overall: float
    many: float
    medium: float
    few: float


def shot_accuracy(
    prediction: Integers,
    target: Integers,
    class_counts: Integers,
    *,
    prior: Tensor | Sequence[float] | None = None,
    many_above: int = 100,
    few_below: int = 20,
) -> ShotAccuracy:
    """Accuracy by how many training samples (`class_counts`) a class had.

    Classes weigh equally, however often they occur in `target`, or by `prior`: that is the accuracy expected
    on a test set with those class frequencies. A class that `target` lacks is left out.
    """
    counts = as_class_counts(class_counts)
    prediction = as_labels("prediction", prediction, len(counts))
    target = as_labels("target", target, len(counts))
    if prediction.shape != target.shape:
        raise ValueError(f"prediction has {len(prediction)} entries, but target has {len(target)}")
    if few_below > many_above + 1:
        raise ValueError(f"few_below ({few_below}) and many_above ({many_above}) make the groups overlap")
    tested = torch.bincount(target, minlength=len(counts)).double()
    accuracy = torch.bincount(target[prediction == target], minlength=len(counts)) / tested.clamp(min=1)
    weight = (tested > 0) * (1.0 if prior is None else as_prior(prior, len(counts)))
    many, few = counts > many_above, counts < few_below
    groups = (torch.ones_like(many), many, ~(many | few), few)
    return ShotAccuracy(*(float((weight * accuracy)[group].sum() / weight[group].sum()) for group in groups))


def as_labels(name: str, values: Integers, num_classes: int | None = None) -> Tensor:
    """`values` as a non-empty int64 vector on the CPU, non-negative and below `num_classes` if given."""
    try:
        labels = values.cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except TypeError as error:
        raise TypeError(f"{name} must hold integers, got {np.array(values).dtype}") from error
    if labels.dim() != 1 or len(labels) == 0:
        raise ValueError(f"{name} must be a non-empty vector, got shape {list(labels.shape)}")
    if labels.is_floating_point():
        raise TypeError(f"{name} must hold integers, got {labels.dtype}")
    labels = labels.long()
    if labels.min() < 0:
        raise ValueError(f"{name} must not be negative, got {int(labels.min())}")
    if num_classes is not None and labels.max() >= num_classes:
        raise ValueError(f"{name} holds class {int(labels.max())}, but classes end at {num_classes - 1}")
    return labels


def as_class_counts(class_counts: Integers) -> Tensor:
    return as_labels("class_counts", class_counts)


def as_prior(prior: Tensor | Sequence[float], num_classes: int) -> Tensor:
    """`prior` as float64 class probabilities on the CPU; counts are divided by their sum."""
    shares = torch.as_tensor(prior, dtype=torch.float64, device="cpu")
    if shares.shape != (num_classes,):
        raise ValueError(f"prior must have shape [{num_classes}], got {list(shares.shape)}")
    if not (shares.isfinite().all() and shares.min() >= 0 and shares.sum() > 0):
        raise ValueError("prior must be finite, non-negative and not all zero")
    return shares / shares.sum()
