"""GEM on feature maps, with void labels and class weights."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.methods.helpers import assert_same_gradients, reloaded
from uqkernels import UsageWarning, fit
from uqkernels.methods import GEM

VOID = 255


def make(variant="fi", **options):
    torch.manual_seed(0)
    return GEM(nn.Identity(), 4, 3, variant, width=8, **options).eval()


def maps(inputs=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (inputs, 5, 7), generator=generator)
    x = 4 * torch.eye(4)[labels] + torch.randn(inputs, 5, 7, 4, generator=generator)
    return x.movedim(-1, 1), labels.masked_fill(torch.rand(labels.shape, generator=generator) < 0.2, VOID)


def pixels(x, labels):
    return x.movedim(1, -1)[labels != VOID], labels[labels != VOID]


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("core", {}),
        ("mix", {"balance_weight": 0.1}),
        ("fi", {"class_weight": [1, 5, 0.5], "recipe": "paper"}),
    ],
)
def test_a_map_is_its_labelled_pixels(variant, options):
    (x, labels), val = maps(), maps(seed=1)
    model, flat = make(variant, dim=1, ignore_index=VOID, **options), make(variant, **options)
    outliers = [5 * x[:2]] if variant == "fi" else []
    batch = x, labels[:, None].byte(), *outliers
    flat_batch = *pixels(x, labels), *(y.movedim(1, -1).flatten(0, 2) for y in outliers)
    outputs = []
    for each, train, held_out in ((model, batch, val), (flat, flat_batch, pixels(*val))):
        torch.manual_seed(1)
        each.end_epoch([train], [held_out])
        output = each(*train)
        outputs.append((output.parts, torch.autograd.grad(output.loss, list(each.parameters()))))
    assert_close(*outputs)

    result = model.predict(x)
    assert (result.probs.shape, result.weights.shape) == ((6, 3, 5, 7), (6, model.num_heads, 5, 7))
    found = {
        name: (y.movedim(1, -1) if y.ndim == 4 else y)[labels != VOID] for name, y in vars(result).items()
    }
    assert_close(found, vars(flat.predict(flat_batch[0])))


@pytest.mark.parametrize("variant", ["core", "fi"])
def test_a_class_weight_counts_a_row_that_many_times(variant):
    x, y = pixels(*maps())
    y[:9] = -100
    model = make(variant, class_weight=torch.tensor([2.0, 0.0, 1.0]), virtual_outliers=0)
    rows = torch.cat([(y == label).nonzero()[:, 0] for label in (0, 0, 2)])
    found, wanted = model(x, y).parts, make(variant, virtual_outliers=0)(x[rows], y[rows]).parts
    assert_close(*({name: parts[name] for name in ("evidential", "heads")} for parts in (found, wanted)))


def test_equal_class_weights_change_no_gradient():
    model, plain, batch = make("mix", class_weight=[3, 3, 3]), make("mix"), pixels(*maps())
    plain.energy, plain.gate, plain.router, plain.heads = model.energy, model.gate, model.router, model.heads
    assert_same_gradients(model, model(*batch).loss, plain(*batch).loss)


def test_a_state_dict_loads_under_other_class_weights():
    with torch.device("meta"):
        model = make("core", class_weight=[1, 2, 3])
    with pytest.warns(UsageWarning, match="class_weight was None"):
        model.load_state_dict(make("core").state_dict(), assign=True)
    batch = pixels(*maps())
    assert_close(model(*batch).loss, make("core", class_weight=[1, 2, 3])(*batch).loss)


def test_it_segments_and_flags_pixels_unlike_any_class():
    options = {"dim": 1, "ignore_index": VOID, "class_weight": [1.0, 2.0, 1.0]}
    model, (x, labels) = make(**options), maps(seed=9)
    fit(model, [maps(seed=seed) for seed in range(8)], epochs=3, lr=0.03, progress=False)
    x[:, 3, 0] += 12
    result = reloaded(model, make(**options)).predict(x)
    assert (result.prediction == labels)[:, 1:][labels[:, 1:] != VOID].float().mean() > 0.95
    assert result.strength[:, 0].max() < result.strength[:, 1:].quantile(0.01)
    assert model(x, torch.full_like(labels, VOID)).parts["evidential"] == 0


def test_a_forgotten_dim_is_named():
    with pytest.raises(ValueError, match="a feature map needs dim=1"):
        make()(*maps())
    with pytest.warns(UsageWarning, match="Pass dim=1"):
        make()(torch.zeros(2, 4, 4, 4), torch.zeros(2, 4, 4, dtype=torch.long))
