import copy
import importlib
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from tests.compat.compare import arguments, assert_same_as_peer, needs_torch_uncertainty
from tests.support.calls import logits

pytestmark = needs_torch_uncertainty

EVIDENCE = logits(16, 5).mul(4).round(decimals=1).index_fill(1, torch.tensor(2), 0)
TARGETS = torch.arange(16) % 5


def both(name):
    """Ours and theirs. The import takes seconds, so only the workers that run these tests pay for it."""
    ours = importlib.import_module("uqkernels.compat.torch_uncertainty")
    return getattr(ours, name), getattr(ours.losses, name, None) or getattr(ours.metrics, name)


@pytest.mark.parametrize("name", ["DECLoss", "DERLoss", "BetaNLL", "Entropy", "MutualInformation"])
def test_signatures_and_copies(name):
    ours, theirs = both(name)
    assert ours is not theirs
    for method in ["__init__", "forward", *(["update"] if hasattr(theirs, "update") else [])]:
        assert arguments(getattr(ours, method)) == arguments(getattr(theirs, method))
    made = ours(0.01) if name == "DERLoss" else ours()
    assert type(pickle.loads(pickle.dumps(made))) is type(copy.deepcopy(made)) is ours


@pytest.mark.parametrize("loss_type", ["log", "mse", "digamma"])
@pytest.mark.parametrize(
    ("options", "epoch"),
    [
        ({}, None),
        ({"reg_weight": 0.3, "reduction": "sum"}, 4),
        ({"annealing_step": 8, "reduction": "none"}, 0),
        ({"annealing_step": 8, "reduction": None}, 3),
        ({"annealing_step": 8, "reg_weight": 0.3}, 20),
    ],
)
def test_dec_loss(fused, loss_type, options, epoch):
    losses = (kind(loss_type=loss_type, **options) for kind in both("DECLoss"))
    assert_same_as_peer(*losses, EVIDENCE, TARGETS, epoch)


def _of_raw(loss, targets, independent=False, **options):
    from torch_uncertainty.utils.distributions import NormalInverseGamma

    def call(raw):
        dist = NormalInverseGamma(raw[0], raw[1].exp(), 1 + raw[2].exp(), raw[3].exp(), validate_args=False)
        return loss(torch.distributions.Independent(dist, 1) if independent else dist, targets, **options)

    return call


@pytest.mark.parametrize("reduction", ["mean", "sum", "none", None])
@pytest.mark.parametrize("shape", [(16, 1), (16, 3), (2, 1, 4, 4)])
def test_der_loss(fused, reduction, shape):
    losses = (_of_raw(kind(0.3, reduction), logits(*shape).cos()) for kind in both("DERLoss"))
    assert_same_as_peer(*losses, logits(4, *shape))


def test_der_loss_of_an_independent_as_the_regression_routine_passes_it(fused):
    (ours, theirs), targets = both("DERLoss"), logits(16, 1).cos()
    assert_same_as_peer(*(_of_raw(kind(0.3), targets, True) for kind in (ours, theirs)), logits(4, 16, 1))
    rows = _of_raw(theirs(0.3, "none"), targets)
    assert_same_as_peer(_of_raw(ours(0.3, "none"), targets, True), lambda x: rows(x)[:, 0], logits(4, 16, 1))


@pytest.mark.parametrize(("outputs", "independent"), [(1, False), (3, False), (1, True)])
def test_der_loss_leaves_ignored_rows_out(fused, outputs, independent):
    (ours, theirs), ignored = both("DERLoss"), torch.arange(16) % 3 == 0
    targets = logits(16, outputs).cos().masked_fill(ignored[:, None], torch.nan)
    masked = _of_raw(
        ours(0.3), targets, independent, ignore_mask=ignored if independent else ignored[:, None]
    )
    kept = _of_raw(theirs(0.3), targets[~ignored])
    assert_same_as_peer(masked, lambda raw: kept(raw[:, ~ignored]), logits(4, 16, outputs))


def test_dec_loss_takes_mixups_targets(fused):
    """The original refuses them, but its terms are written for any label distribution."""
    ours, theirs = (kind(reg_weight=0.3, reduction="none") for kind in both("DECLoss"))
    soft = logits(16, 5).cos().softmax(-1)
    assert_same_as_peer(
        lambda evidence: ours(evidence, soft),
        lambda evidence: theirs._log_loss(evidence, soft) + 0.3 * theirs._kldiv_reg(evidence, soft),
        EVIDENCE,
    )


def test_dec_loss_refuses_what_the_original_does():
    for kind in both("DECLoss"):
        with pytest.raises(ValueError, match="epoch"):
            kind(annealing_step=3)(EVIDENCE, TARGETS)
    with pytest.raises(ValueError, match=r"evidence must be \[batch, classes\]"):
        both("DECLoss")[0]()(torch.zeros(2, 4, 4, 4), torch.zeros(2, 4, 4, dtype=torch.long))


def train_in_the_routine(loss):
    """Each step's loss, and the final weights. One batch an epoch."""
    from lightning.pytorch import Trainer
    from torch_uncertainty.routines import ClassificationRoutine

    torch.manual_seed(0)
    model, losses = torch.nn.Linear(5, 5), []
    loss.register_forward_hook(lambda module, args, value: losses.append(value.detach()))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    routine = ClassificationRoutine(model, 5, loss, optim_recipe=optimizer)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = Trainer(accelerator="cpu", max_epochs=4, limit_val_batches=0, **quiet)
    trainer.fit(routine, DataLoader(TensorDataset(EVIDENCE, TARGETS), 16))
    return torch.stack(losses), model.weight


@pytest.mark.filterwarnings("ignore")
def test_annealing_works_inside_the_classification_routine(fused):
    ours, theirs = (train_in_the_routine(kind(annealing_step=2)) for kind in both("DECLoss"))
    assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    losses = ours[0]
    assert losses[0] + 0.1 < losses[1] < losses[2] - 0.1  # the KL's weight rises
    assert losses[3] < losses[2]  # and then stays


@pytest.mark.parametrize("options", [{}, {"beta": 0, "reduction": "sum"}, {"beta": 1, "reduction": "none"}])
def test_beta_nll(fused, options):
    mean, target, log_var = logits(3, 7, 2)
    variance = log_var.exp().index_fill(0, torch.tensor(0), 1e-8)  # below the clamp
    losses = [kind(**options) for kind in both("BetaNLL")]
    assert_same_as_peer(*losses, mean, target, variance)
    assert_same_as_peer(*losses, mean, target, variance[:, :1])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none", None])
@pytest.mark.parametrize(
    ("name", "shape"), [("Entropy", (9, 5)), ("Entropy", (9, 3, 5)), ("MutualInformation", (9, 3, 5))]
)
def test_metrics(fused, name, shape, reduction):
    z = logits(*shape)
    probs = z.masked_fill(z < -1, -torch.inf).softmax(-1)
    ours, theirs = (kind(reduction) for kind in both(name))
    for metric in (ours, theirs):
        metric.update(probs)
        metric.reset()
        metric.update(probs[:2])
    assert_close(ours(probs[2:]), theirs(probs[2:]))
    assert_close(ours.compute(), theirs.compute())


def test_mutual_information_resolves_close_estimators(fused):
    probs = torch.tensor([[[0.5001, 0.4999], [0.4999, 0.5001]]])
    ours, theirs = (kind()(probs).item() for kind in both("MutualInformation"))
    assert ours == pytest.approx(2e-8, rel=0.01)
    assert theirs != pytest.approx(2e-8, rel=0.5)
