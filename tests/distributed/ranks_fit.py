"""`fit` under DDP on two ranks, against one process on the whole batches."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.support.methods import CLASSES, FEATURES, batch_for, every_method, fixed_draws, make
from uqkernels import fit
from uqkernels.methods import Fisher8, Method, MethodOutput
from uqkernels.methods.base import map_nested
from uqkernels.methods.ranks import gather


@pytest.fixture(autouse=True)
def _no_draws():
    """Random numbers are dealt out by row, so a row would get other ones on another rank."""
    with fixed_draws():
        yield


def rows_of(batch, rows):
    return map_nested(lambda x: x[rows], batch, torch.is_tensor)


def with_void_rows(name, batch, void):
    """GUIDE has no such rows. GEM's batch also gets outliers."""
    x, target = batch
    if name == "fisher8":
        mask = ~void[:, None] & torch.tensor([[True, True], [True, False]]).repeat(len(void) // 2, 1)
        return x, target.masked_fill(~mask, math.nan), mask
    return batch if name == "guide" else (x, target.masked_fill(void, -100))


def uneven_epoch(name, rank):
    """Whole batches, and this rank's part: unequal rows, then only void ones, none, and no batch at all."""
    index = torch.arange(16)
    voids, cuts = [index % 5 == 0, index >= 9, index < 0, index == 3], [5, 9, 0, 16]
    whole = [with_void_rows(name, batch_for(name, seed=seed), void) for seed, void in enumerate(voids)]
    own = [
        rows_of(batch, slice(cut, None) if rank else slice(cut))
        for batch, cut in zip(whole, cuts, strict=True)
    ]
    return whole, own[:3] if rank else own


def train(model, *loaders, **options):
    # Adam would hide a gradient of the wrong size.
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    return fit(model, *loaders, **{"epochs": 2, "optimizer": optimizer, "progress": False, **options})


def assert_same_on_both_ranks(value, group):
    assert_close(*gather(value, group), rtol=0, atol=0)


def assert_one_process_agrees(group, rank, build, whole, own):
    alone = build(0)
    wanted = train(alone, *whole)
    model = build(rank)  # DDP copies the first rank's weights, but not its generator
    history = train(DDP(model), *own)
    assert_close(model.state_dict(), alone.state_dict(), rtol=1e-4, atol=1e-5)
    assert_close(history, wanted, rtol=1e-4, atol=1e-5)
    assert_same_on_both_ranks((model.state_dict(), history), group)
    assert model.process_group is None


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gem", {"balance_weight": 0.1}),
        ("gem", {"variant": "core", "covariance": "diagonal"}),
        ("gem", {"variant": "mix", "covariance": "tied", "density_in_training": True}),
        ("gem", {"class_weight": [1.0, 4.0, 0.5]}),
        ("etn", {"support": True}),
        ("etn", {"recipe": "paper", "transform": "vector", "concentration": 20.0}),
        ("guide", {"slow_lr": 10.0}),
        ("guide", {"recipe": "paper", "levels": (2,)}),
        *[("fisher8", {"loss": loss}) for loss in ("fisher8", "nll", "beta_nll", "faithful")],
    ],
)
def test_uneven_shares_give_the_update_of_one_process(group, rank, name, options):
    whole, own = uneven_epoch(name, rank)
    val = [batch_for(name, rows, seed=rows) for rows in (7, 20, 12)]
    loaders = (whole, val), (own, val[1:] if rank else val[:1])
    assert_one_process_agrees(group, rank, lambda seed: make(name, seed, **options), *loaders)


@pytest.mark.parametrize("idle", [0, 1])
@every_method
def test_a_rank_without_any_data(group, rank, name, idle):
    loaders = [batch_for(name), batch_for(name, seed=1)], [batch_for(name, seed=2)]
    own = ([], []) if rank == idle else loaders
    assert_one_process_agrees(group, rank, lambda seed: make(name, seed), loaders, own)


def test_gems_own_outliers_keep_their_weight_and_its_density_needs_no_validation_set(group, rank):
    (x, y), outliers = batch_for("gem", 40), 3 * batch_for("gem", 9, seed=1)[0]
    own = (x[10:], y[10:], outliers[:1]) if rank else (x[:10], y[:10], outliers[1:])

    def build(seed):
        return make("gem", seed, outlier_entropy_weight=1.0, virtual_outliers=1)

    assert_one_process_agrees(group, rank, build, [[(x, y, outliers)]], [[own]])


def test_a_compiled_step_of_your_own_loop(group, rank):
    """Fisher8 uses both kinds of pooling: the op's, and that of every method's means."""
    whole, own = uneven_epoch("fisher8", rank)
    gradients = []
    for compiled in (False, True):
        model = make("fisher8")
        model.process_group = group
        model.prepare(own, own)
        wrapped = DDP(torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)
        wrapped(*own[0]).loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_close(*gradients)
    assert copy.deepcopy(model).process_group is None
    with pytest.raises(ValueError, match="must be wrapped"):
        train(model, whole)
    with pytest.raises(ValueError, match="before wrapping"):
        train(wrapped, own, device="cpu")


def test_target_moments_keep_their_digits(group, rank):
    times = 1.7e9 + torch.arange(10, dtype=torch.float64) ** 2
    model = Fisher8(nn.Identity(), 1).double()
    model.process_group = group
    model.fit_targets([(None, times[3:] if rank else times[:3])])
    assert_close(model.target_mean[0], times.mean(), rtol=1e-15, atol=0)
    assert_close(model.target_std[0], times.std(correction=0), rtol=1e-7, atol=0)


def test_input_moments_and_calibration_pool_the_ranks_rows(group, rank):
    (x, y), (held_x, held_y) = batch_for("fisher8", rows=32), batch_for("fisher8", rows=30, seed=1)
    alone, shared = (make("fisher8", standardize_inputs=True) for _ in range(2))
    train(alone, [(50 * x, y)])
    train(DDP(shared), [(50 * x[rank::2], y[rank::2])])
    alone.calibrate([(50 * held_x, held_y)])
    shared.process_group = group
    shared.calibrate([(50 * held_x, held_y)] if rank else [])
    assert_close(shared.predict(50 * x).upper, alone.predict(50 * x).upper, rtol=1e-4, atol=0)


class Softmax(Method):
    """A user's method, which knows nothing of ranks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.BatchNorm1d(FEATURES), nn.Dropout(0.2), nn.Linear(FEATURES, CLASSES))
        self.seen = []

    def forward(self, x, target, extra=0.0):
        self.seen.append(x)
        return MethodOutput(F.cross_entropy(self.layers(x), target) + extra, {})


def test_a_users_method_ends_alike_on_both_ranks_behind_one_progress_bar(group, rank, capsys):
    model, records = Softmax(), []
    own = [batch_for("guide", seed=2 * rank + step) for step in range(2 + rank)]
    history = train(DDP(model), own, own, progress=True, on_epoch_end=records.append)
    assert records == history
    assert math.isfinite(history[-1]["loss"])
    assert_same_on_both_ranks((model.state_dict(), history), group)
    assert ("6/6" in capsys.readouterr().err) == (rank == 0)


def test_a_distributed_sampler_shuffles_anew(group):
    model, dataset = Softmax(), TensorDataset(*batch_for("guide"))
    train(DDP(model), DataLoader(dataset, 8, sampler=DistributedSampler(dataset)))
    assert not torch.equal(*model.seen)


def test_a_loss_that_one_rank_finds_infinite_stops_both(group, rank):
    with pytest.raises(FloatingPointError, match="non-finite loss in epoch 1, step 1"):
        train(DDP(Softmax()), [(*batch_for("guide"), math.inf if rank else 0.0)])


def test_no_data_on_any_rank_is_an_error_on_both(group):
    with pytest.raises(ValueError, match="train_loader is empty"):
        train(DDP(Softmax()), [])
    with pytest.raises(ValueError, match="val_loader yielded no batches"):
        train(DDP(Softmax()), [batch_for("guide")], [])


def test_only_the_first_rank_touches_the_checkpoint_and_both_resume_exactly(group, rank, tmp_path):
    def run(**options):
        model = Softmax()
        torch.manual_seed(rank)
        history = train(DDP(model), [batch_for("guide", seed=rank)], scheduler=None, **options)
        return model.state_dict(), history

    path = tmp_path / "run.pt"  # each rank has its own folder, as on two machines
    run(epochs=1, checkpoint=path)
    assert path.exists() == (rank == 0)
    assert_close(run(epochs=3, checkpoint=path), run(epochs=3), rtol=0, atol=0)

    if rank == 0:
        with pytest.raises(ValueError, match="2 ranks"):
            train(Softmax(), [batch_for("guide")], scheduler=None, checkpoint=path)
        path.write_text("notes")
    with pytest.raises(ValueError, match="not a readable checkpoint"):
        run(checkpoint=path)
