"""Accuracy on many-, medium- and few-shot classes, under any test prior."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ._inputs import Integers, as_labels, as_prior, as_tensor, same_points


@dataclass(frozen=True)
class ShotAccuracy:
    """Means of the per-class accuracies, from 0 to 1. A group without a tested class is NaN.

    Attributes:
        overall: over all classes.
        many: over the classes with many training samples.
        medium: over those between.
        few: over those with few.

    Example:
        >>> from uqkernels import metrics
        >>> metrics.shot_accuracy([0, 0], [0, 1], class_counts=[500, 5])
        ShotAccuracy(overall=0.5, many=1.0, medium=nan, few=0.0)
    """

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
    ignore_index: int = -100,
) -> ShotAccuracy:
    """Accuracy by how many training samples a class had.

        a group's accuracy = Σ_c prior_c · accuracy_c / Σ_c prior_c

    A class that `target` lacks is left out.

    Args:
        prediction: `[...]`, class indices.
        target: `[...]`, class indices.
        class_counts: `[C]`, the number of training samples of each class.
        prior: `[C]`, the class frequencies of the test set for which to give the expected accuracy. With None
            the classes weigh equally, however often they occur in `target`.
        many_above: a class with more training samples than this is in `many`.
        few_below: a class with fewer is in `few`.
        ignore_index: inputs with this target are left out.

    Returns:
        A `ShotAccuracy`.

    Example:
        >>> from uqkernels import metrics
        >>> metrics.shot_accuracy([0, 1, 0, 2], [0, 1, 2, 2], class_counts=[500, 50, 5]).few
        0.5
    """
    counts = as_labels("class_counts", class_counts)
    prediction, target = (
        as_tensor("prediction", prediction, "integers"),
        as_tensor("target", target, "integers"),
    )
    if not same_points(prediction.shape, target.shape):
        raise ValueError(
            f"prediction has shape {list(prediction.shape)}, but target has {list(target.shape)}"
        )
    labelled = target.flatten().double() != ignore_index  # uint8 would wrap a negative index around
    prediction = as_labels("prediction", prediction.flatten()[labelled], len(counts))
    target = as_labels("target", target.flatten()[labelled], len(counts))
    if few_below > many_above + 1:
        raise ValueError(f"few_below ({few_below}) and many_above ({many_above}) make the groups overlap")
    tested = torch.bincount(target, minlength=len(counts)).double()
    accuracy = torch.bincount(target[prediction == target], minlength=len(counts)) / tested.clamp(min=1)
    weight = (tested > 0).double() * (1.0 if prior is None else as_prior(prior, len(counts)))
    many, few = counts > many_above, counts < few_below
    groups = (torch.ones_like(many), many, ~(many | few), few)
    return ShotAccuracy(*(float((weight * accuracy)[group].sum() / weight[group].sum()) for group in groups))
