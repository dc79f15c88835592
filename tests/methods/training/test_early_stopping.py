import copy
import math

import pytest
import torch

import uqkernels as uq
from tests.methods.helpers import assert_identical
from tests.methods.training.test_fit import Killed, Softmax, iris
from tests.methods.training.test_pitfalls import batches_for, fit, stop_after
from tests.support.methods import every_method, make
from uqkernels.methods import MethodOutput


class Scripted(Softmax):
    """Its validation loss after each epoch is given, and its part `negated` runs the other way."""

    def __init__(self, losses):
        super().__init__()
        self.losses = torch.tensor(losses)
        self.register_buffer("epoch", torch.tensor(0))

    def forward(self, x, target):
        loss = super().forward(x, target).loss if self.training else self.losses[self.epoch - 1]
        return MethodOutput(loss, {"negated": -loss.detach()})

    def end_epoch(self, train_loader, val_loader=None):
        self.epoch += 1


@pytest.mark.parametrize(
    ("losses", "options", "length", "best"),
    [
        ([3.0, 2.0, 2.5, 1.0, 1.0, 4.0, 0.0], {}, 6, 4),
        ([3.0, 1.0, 2.0], {}, 3, 2),
        ([3.0, 2.0, 1.0], {}, 3, 3),
        ([1.0, 3.0, 2.0, 0.0, 9.0], {"monitor": "negated"}, 4, 2),
    ],
)
def test_the_run_stops_after_patience_and_keeps_its_best_epoch(losses, options, length, best):
    model, states = Scripted(losses), []
    options["on_epoch_end"] = lambda record: states.append(copy.deepcopy(model.state_dict()))
    history = fit(model, iris(), iris(), epochs=len(losses), patience=2, **options)
    assert [record["val_loss"] for record in history] == losses[:length]
    assert_identical(model.state_dict(), states[best - 1])


def test_a_resumed_run_remembers_its_best_epoch_and_more_patience_continues_it(tmp_path):
    def run(**options):
        model = Scripted([2.0, 1.0, 3.0, 3.0, 0.5, 3.0])
        return fit(model, iris(), iris(), epochs=6, **options), model.state_dict()

    path = tmp_path / "run.pt"
    with pytest.raises(Killed):
        run(patience=2, checkpoint=path, on_epoch_end=stop_after(3))
    assert_identical(run(patience=2, checkpoint=path), run(patience=2))
    with pytest.warns(uq.UsageWarning, match="nothing was trained"):
        assert run(patience=2, checkpoint=path)[1]["epoch"] == 2
    assert_identical(run(patience=3, checkpoint=path), run(patience=3))


def test_an_interrupted_run_keeps_its_best_epoch_too():
    model = Scripted([2.0, 1.0, 3.0, 0.0])
    with pytest.raises(Killed):
        fit(model, iris(), iris(), epochs=4, patience=2, on_epoch_end=stop_after(3))
    assert model.epoch == 2


def test_a_non_finite_epoch_is_never_the_best():
    model = Scripted([1.0, math.nan, -math.inf])
    with pytest.warns(uq.UsageWarning, match="non-finite loss"):
        fit(model, iris(), iris(), epochs=3, patience=5)
    assert model.epoch == 1
    with pytest.raises(FloatingPointError, match="val_loader"):
        fit(Scripted([math.nan]), iris(), iris(), patience=5)


@every_method
def test_the_best_epoch_includes_what_was_fitted_between_epochs(name):
    def make_worse(record):
        states.append(copy.deepcopy(model.state_dict()))
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.3)

    model, batches, states = make(name), batches_for(name, 3), []
    history = fit(model, batches[:2], batches[2:], epochs=4, patience=2, on_epoch_end=make_worse)
    best = min(history, key=lambda record: record["val_loss"])["epoch"]
    assert best < len(history)
    assert_identical(model.state_dict(), states[best - 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "need a val_loader"),
        ({"patience": 0, "val_loader": iris()}, "patience must be a positive integer"),
        ({"patience": 1, "val_loader": iris(), "monitor": "nll"}, r"one of \['loss', 'data'\]"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(Softmax(), iris(), **options)
