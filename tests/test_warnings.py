"""A usage warning names the user's line, is shown once for each, and obeys Python's filters."""

import warnings

import pytest
import torch

import uqkernels as uq
from uqkernels import _warnings


@pytest.fixture(autouse=True)
def _nothing_shown_yet(monkeypatch):
    monkeypatch.setattr(_warnings, "_shown", set())


def test_it_is_shown_once_for_each_line_whatever_its_numbers():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for step in range(3):
            _warnings.warn(f"step {step - 1.5} is odd")
            _warnings.warn(f"step {step} is odd")
            with warnings.catch_warnings():  # clears Python's own record
                pass
    assert [str(x.message) for x in shown] == ["step -1.5 is odd", "step 0 is odd"]


@pytest.mark.parametrize("_", range(2))
def test_filters_see_every_one(_):
    for _ in range(2):
        with pytest.warns(uq.UsageWarning, match="odd"):
            _warnings.warn("odd")
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with pytest.raises(uq.UsageWarning):
                _warnings.warn("odd")


def test_it_names_the_line_outside_torchs_modules():
    module = torch.nn.Identity()
    module.forward = _warnings.warn
    with pytest.warns(uq.UsageWarning) as shown:
        torch.nn.Sequential(module)("odd")
    assert shown[0].filename == __file__


def test_it_leaves_a_graph_whole():
    def function(x):
        _warnings.warn("odd")
        return x + 1

    assert torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(())) == 1
