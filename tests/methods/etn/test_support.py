import copy

import pytest
import torch
from torch.testing import assert_close

from tests.methods.helpers import assert_identical, reloaded
from tests.methods.test_torch_integration import Predictor
from uqkernels import LinearLogits, UsageWarning, fit
from uqkernels.methods import ETN

WEIGHT = torch.eye(3, 6)


def batch(rows=200, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (rows,), generator=generator)
    hidden = 2 * WEIGHT[labels] + torch.randn(rows, 6, generator=generator) * torch.tensor(
        [1, 1, 1, 1, 1, 0.1]
    )
    return (hidden @ WEIGHT.T, hidden), labels


def trained(transform="scalar", **options):
    torch.manual_seed(0)
    model = ETN(6, 3, transform, width=8, samples=5, **{"support": True, **options})
    fit(model, [batch()], epochs=2, lr=0.05, progress=False)
    return model


@pytest.mark.parametrize("transform", ["scalar", "matrix"])
def test_the_support_scales_the_evidence_and_nothing_else(transform):
    model, plain, (z, h) = trained(transform), trained(transform, support=False), batch(seed=1)[0]
    z[0, 0], h[1:9, 5] = -torch.inf, 30  # the logits cannot see the second
    result, before = model.predict((z, h)), plain.predict((z, h))
    prior = model.b.detach() * z.isfinite().sum(1)
    assert_close(result.strength, prior + model.support(h, before.strength) * (before.strength - prior))
    assert_identical(result.prediction, z.argmax(1))
    assert result.vacuity[1:9].min() > 0.999 > 0.1 > before.vacuity[1:9].max()
    assert_close(model.support.cap, plain.predict(batch()[0]).strength.kthvalue(180).values)
    fresh = ETN(6, 3, transform, width=8, samples=5, support=True)
    assert_identical(vars(reloaded(model, fresh).predict((z, h))), vars(result))


def test_sequences_unstored_logits_numpy_and_export_agree():
    model, (z, h) = trained(), batch(12, seed=1)[0]
    wanted, sequences = model.predict((z, h)), h.view(3, 4, 6)
    for logits in (z.view(3, 4, 3), LinearLogits(sequences, WEIGHT)):
        assert_close(model.predict((logits, sequences)).strength, wanted.strength.view(3, 4))
    assert_close(vars(model.predict((z.double().numpy(), h.double().numpy()))), vars(wanted))

    rows = {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(
        Predictor(model), ((z[:5], h[:5]),), dynamic_shapes=((rows, rows),)
    ).module()
    z[0, 0] = -torch.inf  # a program cannot narrow a row, and says so
    found = exported((z, h)).strength
    assert found[0].isnan()
    assert_close(found[1:], wanted.strength[1:])


def test_a_vocabulary_gets_one_gaussian():
    torch.manual_seed(0)
    model, z, h = ETN(6, 5000, samples=2, support=True), torch.randn(40, 5000), torch.randn(40, 6) + 3
    model.prepare([((z, h), z.argmax(1).roll(1))])
    assert model.support.gaussians.means.shape == (1, 6)
    assert model.predict((z, -h)).strength.max() < model.predict((z, h)).strength.median()


@pytest.mark.parametrize("place", ["logits", "hidden", "validation"])
def test_a_nan_is_refused_and_the_model_is_as_it_was(place):
    model, ((z, h), y), val = trained(), batch(seed=1), batch(seed=2)
    before = copy.deepcopy(model.state_dict())
    {"logits": z, "hidden": h, "validation": val[0][1]}[place][0, 0] = torch.nan
    with pytest.raises((ValueError, FloatingPointError), match="finite"):
        model.prepare([((z, h), y)], [val])
    assert_identical(model.state_dict(), before)
    y[0] = val[1][0] = -100  # such as padding
    model.prepare([((z, h), y)], [val])
    assert model.predict(batch()[0]).probs.isfinite().all()


@pytest.mark.parametrize("options", [{}, {"recipe": "paper", "support": True}])
def test_a_forgotten_prepare_warns(options):
    model, fresh = ETN(6, 3, **options), ETN(6, 3, **options).state_dict()
    model.prepare([batch()])
    model.predict(batch()[0])
    model.load_state_dict(fresh)
    with pytest.warns(UsageWarning, match="has not been prepared"):
        model.predict(batch()[0])
