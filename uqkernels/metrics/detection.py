"""How well a score tells two groups apart.

`positive` holds the scores of the group that should score higher: the in-distribution inputs, or the
correctly classified ones. So negate a score that rises with uncertainty. Only ranks matter, so scores may
have any scale, infinities included.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._warnings import warn
from ._inputs import Values, as_array, as_tensor, sklearn_metrics

SPLIT_BY_LABEL = "scores[labels == 1], scores[labels != 1]"


def auroc(positive: Values, negative: Values) -> float:
    """The area under the ROC curve: P(positive > negative) + P(positive = negative) / 2.

    Args:
        positive: `[...]`, the scores of the group that should score higher, such as in-distribution inputs.
        negative: `[...]`, the scores of the other group, such as out-of-distribution inputs; of any size.

    Returns:
        A number between 0 and 1; chance is 0.5.

    Example:
        >>> from uqkernels import metrics
        >>> metrics.auroc([0.9, 0.4], [0.5, 0.1])
        0.75
    """
    return float(sklearn_metrics().roc_auc_score(*_labels_and_ranks("auroc", positive, negative)))


def aupr(positive: Values, negative: Values) -> float:
    """The area under the precision-recall curve: the mean of the precision at each positive's score.

    Args:
        positive: `[...]`, the scores of the group that should score higher, such as in-distribution inputs.
        negative: `[...]`, the scores of the other group, such as out-of-distribution inputs; of any size.

    Returns:
        A number between 0 and 1. Chance is the positives' share, so it depends on the groups' sizes.

    Example:
        >>> from uqkernels import metrics
        >>> round(metrics.aupr([0.9, 0.4], [0.5, 0.1]), 4)  # (1 + 2/3) / 2
        0.8333
    """
    return float(sklearn_metrics().average_precision_score(*_labels_and_ranks("aupr", positive, negative)))


def fpr_at_tpr(positive: Values, negative: Values, *, tpr: float = 0.95) -> float:
    """The share of negatives that pass the highest threshold which keeps `tpr` of the positives.

    Args:
        positive: `[...]`, the scores of the group that should score higher, such as in-distribution inputs.
        negative: `[...]`, the scores of the other group, such as out-of-distribution inputs; of any size.
        tpr: the true positive rate, in (0, 1].

    Returns:
        The false positive rate, between 0 and 1; lower is better.

    Example:
        >>> from uqkernels import metrics
        >>> metrics.fpr_at_tpr([0.9, 0.4], [0.5, 0.1])
        0.5
    """
    if not 0 < tpr <= 1:
        raise ValueError(f"tpr must be in (0, 1], got {tpr}")
    labels, ranks = _labels_and_ranks("fpr_at_tpr", positive, negative)
    false_rates, true_rates, _ = sklearn_metrics().roc_curve(labels, ranks, drop_intermediate=False)
    return float(false_rates[np.searchsorted(true_rates, tpr)])


def check_two_groups(example: str, **groups: Values) -> None:
    """Other libraries take one array of scores and one of labels, in either order."""
    named = [(name, as_tensor(name, values)) for name, values in groups.items()]
    fix = f"{' and '.join(groups)} are both scores, of two groups: call {example}"
    for (name, one), (_, other) in (named, named[::-1]):
        if one.dtype == torch.bool and other.dtype != torch.bool:
            raise TypeError(f"{name} is boolean, as labels are, but {fix}")
    for (name, one), (_, other) in (named, named[::-1]):
        of_classes = other.dim() > 1 and other.shape[-1] > 1 and other.shape[:-1] == one.shape
        if (of_classes and other.is_floating_point() and not one.is_floating_point()) or (
            one.numel() == other.numel() and _is_binary(one.double())
        ):
            warn(f"one group of scores looks like labels: {name}. But {fix}")
            return


def _is_binary(values: Tensor) -> bool:
    """Whether they are 0s and 1s, or −1s and 1s, with some of each."""
    others = values[values != 1]
    return 0 < len(others) < values.numel() and bool((others == 0).all() or (others == -1).all())


def _labels_and_ranks(
    metric: str, positive: Values, negative: Values
) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
    positives, negatives = as_array("positive", positive).ravel(), as_array("negative", negative).ravel()
    check_two_groups(f"{metric}({SPLIT_BY_LABEL})", positive=positive, negative=negative)
    _, ranks = np.unique(np.concatenate([positives, negatives]), return_inverse=True)
    return np.arange(len(ranks)) < len(positives), ranks
