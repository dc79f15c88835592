import copy
import math
import pickle

import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from torch.testing import assert_close

from uqkernels import UsageWarning, metrics
from uqkernels.methods import Fisher8, fit


def draw(rows):
    """Heavy tails in one output and none in the other, so that no Gaussian interval suits both."""
    x = torch.randn(rows, 3)
    return x, x[:, :2] + torch.stack([torch.randn(rows) ** 3, 10 * torch.rand(rows)], 1)


def fresh():
    return Fisher8(nn.Identity(), 3, 2)


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = fresh()
    fit(model, [draw(64)], epochs=3, progress=False)
    return model


@pytest.mark.parametrize("level", [0.5, 0.9, 0.99])
def test_each_output_is_covered_at_its_level_and_the_gaussian_stays(model, level):
    x, y = draw(20_000)
    before = model.predict(x, level=level)
    model.calibrate([draw(5000), draw(5000)])
    after = model.predict(x, level=level)
    inside = ((after.lower <= y) & (y <= after.upper)).double()
    assert_close(inside.mean(0).tolist(), [level] * 2, rtol=0, atol=4 * math.sqrt(level * (1 - level) / 6000))
    assert_close((after.mean, after.std), (before.mean, before.std), rtol=0, atol=0)
    measured = metrics.interval_coverage(
        after.mean, after.std, y, level=level, calibration_scores=model.calibration_scores
    )
    assert measured == pytest.approx(inside.mean().item(), abs=1e-4)


def test_the_width_is_an_order_statistic_of_each_outputs_own_points(model):
    x = torch.randn(9, 3)
    gaussian, scores = model.predict(x), torch.tensor([3.0, 9, 1, 4, 8, 2, 7, 6, 5])[:, None].expand(9, 2)
    mask = scores <= torch.tensor([9, 4])
    model.calibrate([(x, (gaussian.mean - scores * gaussian.std).where(mask, math.nan), mask)])
    for level, widths in ((0.5, [5.0, 3.0]), (0.8, [8.0, 4.0])):
        assert_close(model.predict(x, level=level).upper, gaussian.mean + torch.tensor(widths) * gaussian.std)
    with pytest.raises(ValueError, match="needs at least 9 calibration rows, but there are 4"):
        model.predict(x, level=0.9)


def test_it_travels_with_the_weights(model):
    x, uncalibrated, other = torch.randn(4, 3), copy.deepcopy(model), fresh()
    with torch.inference_mode():
        model.calibrate([draw(30)])
    for source in (model, uncalibrated, model):
        nn.Sequential(other).load_state_dict(load(save(nn.Sequential(source).state_dict())))
        assert_close(other.predict(x).upper, source.predict(x).upper, rtol=0, atol=0)
    model.load_state_dict(other.state_dict())
    assert_close(pickle.loads(pickle.dumps(model)).predict(x).upper, other.predict(x).upper)

    with pytest.raises(RuntimeError, match="size mismatch"):
        other.load_state_dict(Fisher8(nn.Identity(), 5, 2).state_dict())
    assert_close(other.predict(x).upper, model.predict(x).upper)


@pytest.mark.parametrize("broken", [0, 1])
def test_a_nan_is_refused_and_the_last_calibration_stays(model, broken):
    model.calibrate([draw(30)])
    before, batch = model.calibration_scores.clone(), draw(40)
    batch[broken][3, 0] = math.nan
    with pytest.raises(ValueError, match=("not finite in 1 of", "target holds NaN")[broken]):
        model.calibrate([batch])
    assert torch.equal(model.calibration_scores, before)


def test_steps_in_the_wrong_order_are_noticed(model):
    training, held_out, other = draw(40), draw(40), fresh()
    with pytest.raises(RuntimeError, match="fit_targets"):
        other.calibrate([held_out])
    fit(other, [training], epochs=1, progress=False)
    with pytest.warns(UsageWarning, match="given the training rows"):
        other.calibrate([tuple(part.flip(0) for part in training)])

    model.calibrate([held_out])
    model(*training)  # in evaluation mode, as for a validation loss
    model.predict(held_out[0])
    model.train()(*training)
    other.load_state_dict(model.state_dict())
    for stale in (model, other):
        with pytest.warns(UsageWarning, match="trained after calibrate"):
            stale.predict(held_out[0])
        stale.calibrate([held_out])
        stale.predict(held_out[0])


def test_any_level_passes_through_one_compiled_function(model):
    x, compiled = torch.randn(4, 3), torch.compile(model.predict, fullgraph=True, backend="eager")
    for _ in range(2):
        for level in (0.5, 0.8, 0.9):
            assert_close(compiled(x, level=level).upper, model.predict(x, level=level).upper)
        model.calibrate([draw(30)])
