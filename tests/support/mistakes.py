"""For tests that make the mistakes of docs/warnings.md on purpose. Elsewhere those warnings are errors."""

import warnings
from contextlib import contextmanager

import pytest

import uqkernels

EXTREME_INPUTS = "every logit|only one class|the class axis looks wrong"

extreme_inputs = pytest.mark.filterwarnings(f"ignore:{EXTREME_INPUTS}:uqkernels.UsageWarning")
dropped_gradients = pytest.mark.filterwarnings("ignore:no gradient for:uqkernels.UsageWarning")


@contextmanager
def allowing_extreme_inputs():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", EXTREME_INPUTS, uqkernels.UsageWarning)
        yield
