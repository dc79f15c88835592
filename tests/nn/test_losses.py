import copy
import inspect
import pickle
import re

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import uqkernels as uq
from tests.support.calls import logits, outputs_and_gradient

Z = logits(6, 3, 5)
LABELS = torch.tensor([0, 1, 2, 3, 4, 1])
MASK = torch.tensor([True, True, False, True, True, False])
EVIDENCE = {"activation": "softplus", "prior": 0.5, "clip": 2.0, "center": True}
ROWS = {"ignore_index": 3, "reduction": "sum", "dim": 0}


def gaussian(z):
    return (z[:, 0], z[:, 1], z[:, 2].detach()), {"mask": Z[:, 0] > -1}


def heads(z):
    return {"scale": z[:, 0, 0].exp(), "member_scale": z[..., 1].T.exp()}


# For each function: its module, a value other than the default for each setting, and a batch.
CASES = {
    uq.dirichlet_kl: (uq.nn.DirichletKL, {"dim": 0}, lambda z: ((z[:, 0].exp(), z[:, 1].exp()), {})),
    uq.evidential_loss: (
        uq.nn.EvidentialLoss,
        {
            "data_term": "brier",
            "kl_weight": 0.3,
            "kl_mask_target": False,
            "class_weight": torch.arange(1.0, 6),
            "label_smoothing": 0.1,
            **EVIDENCE,
            **ROWS,
        },
        lambda z: ((z[:, 0].T, LABELS), {"gate": z[:, 1].T.sigmoid(), "scale": z[:, 2, 0].exp()}),
    ),
    uq.mixture_loss: (
        uq.nn.MixtureLoss,
        {
            "kl_weight": torch.tensor(0.3),
            "kl_mask_target": True,
            "label_smoothing": 0.1,
            "member_dim": 1,
            **EVIDENCE,
            **ROWS,
        },
        lambda z: (
            (z[:, :1].transpose(0, 2), z[..., 2].T.exp(), LABELS),
            {"gate": z[:, 1].T.sigmoid(), **heads(z)},
        ),
    ),
    uq.mixture_target_kl: (
        uq.nn.MixtureTargetKL,
        {"concentration": 20.0, "reverse": True, "member_dim": 1, **EVIDENCE, **ROWS},
        lambda z: ((z[:, :1].transpose(0, 2), LABELS), heads(z)),
    ),
    uq.gaussian_nll: (uq.nn.GaussianNLL, {"beta": 0.5, "full": True, "reduction": "sum"}, gaussian),
    uq.evidential_regression_loss: (
        uq.nn.EvidentialRegressionLoss,
        {"reg_weight": 0.3, "activation": "identity", "reduction": "sum"},
        lambda z: ((z[:, 0], *(1 + z.exp()).unbind(1), z[:, 1].detach()), {"mask": Z[:, 0] > -1}),
    ),
    uq.fisher8_loss: (uq.nn.Fisher8Loss, {"normalize": "point", "output_dim": 1, "full": True}, gaussian),
    uq.js_divergence: (
        uq.nn.JSDivergence,
        {"beta": 0.2, "temperature": 2.0, "reduction": "sum", "dim": 0},
        lambda z: ((z[:, 0].T, z[:, 1].T), {"mask": MASK}),
    ),
    uq.kl_divergence: (
        uq.nn.KLDivergence,
        {"temperature": 2.0, "reduction": "sum", "dim": 0},
        lambda z: ((z[:, 0].T, z[:, 1].T), {"mask": MASK}),
    ),
}
every_loss = pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)


def on_batch(function, loss, **settings):
    def call(z):
        args, kwargs = CASES[function][2](z)
        return loss(*args, **kwargs, **settings)

    return outputs_and_gradient(call, Z)


def module_for(function):
    module, settings, _ = CASES[function]
    return module(**settings)


def assert_acts_as(function, module):
    assert_close(on_batch(function, module), on_batch(function, function, **CASES[function][1]))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_every_loss_has_a_module():
    losses = {name for name in uq.__all__ if re.search("_(loss|kl|nll|divergence)$", name)}
    assert losses == {function.__name__ for function in CASES}


@every_loss
def test_a_module_has_its_functions_arguments_and_defaults(function):
    module = CASES[function][0]
    settings = list(inspect.signature(module).parameters.values())
    _, *batch = inspect.signature(module.forward).parameters.values()
    wanted = list(inspect.signature(function).parameters.values())

    def described(parameters):
        return sorted((p.name, p.kind, p.default) for p in parameters)

    def positional(parameters):
        return [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]

    assert described(settings + batch) == described(wanted)
    assert positional(batch) == positional(wanted)
    assert {p.name for p in settings} - CASES[function][1].keys() <= {"process_group"}


@every_loss
def test_a_module_and_its_copies_hand_on_every_setting(function):
    module = module_for(function)
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin._settings().keys() == inspect.signature(type(module)).parameters.keys()
        assert_acts_as(function, twin)


@every_loss
def test_a_module_compiles_to_one_graph(function):
    counter = CompileCounterWithBackend("aot_eager")
    assert_acts_as(function, torch.compile(module_for(function), backend=counter, fullgraph=True))
    assert "uqkernels" in counter.graphs[0].code


@every_loss
def test_autocast_changes_nothing(function):
    module = module_for(function)
    assert_acts_as(function, torch.autocast("cpu")(module.forward))


def test_soft_labels():
    soft = Z[:, 1].softmax(-1)
    assert_close(uq.nn.EvidentialLoss()(Z[:, 0], soft), uq.evidential_loss(Z[:, 0], soft))
    assert_close(uq.nn.MixtureLoss(member_dim=1)(Z, None, soft), uq.mixture_loss(Z, None, soft, member_dim=1))


def test_tensor_settings_are_state_and_the_others_are_attributes():
    loss = uq.nn.EvidentialLoss(class_weight=torch.ones(5), prior=torch.nn.Parameter(torch.tensor(1.0)))
    assert list(loss.state_dict()) == ["prior", "class_weight"]
    assert loss.double().class_weight.dtype == torch.float64
    loss(Z[:, 0], LABELS).backward()
    assert loss.prior.grad != 0
    loss.reduction = "none"
    assert loss(Z[:, 0], LABELS).shape == (6,)
    assert "reduction='none'" in repr(loss)


def test_a_setting_that_would_go_stale_is_refused():
    with pytest.raises(ValueError, match="prior was computed"):
        uq.nn.EvidentialLoss(prior=torch.zeros((), requires_grad=True).exp())


def test_copies_share_the_process_group():
    group = dist.ProcessGroup(dist.HashStore(), 0, 1)
    loss = uq.nn.Fisher8Loss(process_group=group)
    twin = copy.deepcopy(loss)
    assert twin is not loss
    assert twin._settings()["process_group"] is group
    with pytest.raises(TypeError, match="save the state_dict"):
        pickle.dumps(loss)
