import copy

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from tests.methods.helpers import reloaded
from tests.methods.test_torch_integration import pickled
from uqkernels import UsageWarning
from uqkernels.methods import apply_spectral_norm


def test_a_pretrained_network_keeps_its_function_or_there_is_a_warning():
    torch.manual_seed(0)
    network = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    stages, x = nn.Sequential(*list(network.children())[:6]), torch.randn(2, 3, 32, 32)
    wanted = stages(x)
    with pytest.warns(UsageWarning, match="keep_norm=True"):
        rescaled = apply_spectral_norm(copy.deepcopy(stages))
    assert (rescaled(x) - wanted).norm() > 0.3 * wanted.norm()
    assert_close(apply_spectral_norm(stages, keep_norm=True)(x), wanted, rtol=1e-4, atol=1e-4)


def test_a_kept_norm_holds_through_training_and_saving():
    def make():
        return apply_spectral_norm(nn.Linear(8, 6), keep_norm=True)

    torch.manual_seed(0)
    norm = torch.linalg.matrix_norm(nn.Linear(8, 6).weight, 2)
    torch.manual_seed(0)
    layer, x = make(), torch.randn(16, 8)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for _ in range(30):
        optimizer.zero_grad()
        (layer(x) - 9 * x[:, :6]).square().mean().backward()
        optimizer.step()
    for _ in range(100):  # each pass refines torch's estimate, which lags behind large steps
        layer(x)
    assert_close(torch.linalg.matrix_norm(layer.eval().weight, 2), norm, rtol=0.03, atol=0)
    assert_close([pickled(layer)(x), reloaded(layer, make().eval())(x)], [layer(x)] * 2)


@pytest.mark.parametrize("init", [nn.init.kaiming_normal_, nn.init.xavier_uniform_, nn.init.orthogonal_])
def test_fresh_weights_raise_no_warning(init):
    torch.manual_seed(0)
    layers = [nn.Linear(m, n) for m in (1, 2, 8, 300) for n in (1, 3, 16, 200)] + [nn.Conv2d(3, 64, 7)]
    for layer in layers:
        init(layer.weight)
    apply_spectral_norm(nn.Sequential(*layers))
    assert all(nn.utils.parametrize.is_parametrized(layer) for layer in layers)
