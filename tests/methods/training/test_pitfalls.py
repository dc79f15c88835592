"""Data, paths and global state as users bring them to `fit`."""

import copy
import datetime
import errno
import itertools
import math
import random
import resource
import shutil
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

import uqkernels as uq
from tests.methods.helpers import assert_identical
from tests.methods.training.test_fit import Killed, Softmax, iris
from tests.releases.stored import every_file, outputs_file
from tests.support.calls import tensors_of
from tests.support.methods import CLASSES, FEATURES, batch_for, every_method, make, trained
from uqkernels.methods import GEM, Fisher8
from uqkernels.methods.batches import map_nested

# Some of these runs stop before their first epoch ends.
pytestmark = pytest.mark.filterwarnings("ignore:GEM's density has not been fitted")


def fit(*arguments, epochs=1, **options):
    return uq.fit(*arguments, epochs=epochs, progress=False, **options)


def batches_for(name, count=2):
    return [batch_for(name, seed=seed) for seed in range(count)]


def with_value(batch, value):
    x, target = copy.deepcopy(batch)
    (x[1] if isinstance(x, tuple) else x)[3, 0] = value
    return x, target


def assert_usable(model, name):
    assert all(x.isfinite().all() for x in tensors_of(model.predict(batch_for(name)[0])))


def stop_after(epochs):
    def stop(record):
        if record["epoch"] == epochs:
            raise Killed

    return stop


# Non-finite values


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("name", ["gem", "guide", "fisher8"])
def test_a_refused_batch_leaves_no_trace_in_a_batch_norm(name, value):
    def train(batches):
        model = make(name)
        model.backbone = nn.Sequential(nn.BatchNorm1d(FEATURES), model.backbone)
        model.prepare([good], [good])
        model.prepare = model.end_epoch = lambda *loaders: None
        with pytest.raises(FloatingPointError, match="step 2") if len(batches) > 1 else nullcontext():
            fit(model, batches, scheduler=None)
        return model

    good = batch_for(name)
    model = train([good, with_value(good, value)])
    assert_identical(model.state_dict(), train([good]).state_dict())
    assert_usable(model, name)


@every_method
def test_a_nan_in_the_validation_data_is_reported_and_the_model_stays_usable(name):
    model = make(name)
    with pytest.raises((FloatingPointError, ValueError, uq.UsageWarning), match=r"val_loader|finite"):
        fit(model, batches_for(name), [with_value(batch_for(name), math.nan)])
    assert_usable(model, name)


@pytest.mark.parametrize("error", [Killed, FloatingPointError])
def test_work_between_epochs_that_fails_halfway_or_fits_a_nan_is_undone(error):
    class Halfway(Softmax):
        def end_epoch(self, *loaders):
            self.total.fill_(math.nan)
            self.is_fitted = True
            if error is Killed:
                raise Killed

    model = Halfway()
    model.register_buffer("total", torch.ones(()))
    with pytest.raises(error):
        fit(model, iris())
    assert model.total == 1
    assert not hasattr(model, "is_fitted")


# Global state


@pytest.mark.parametrize("name", ["gem", "guide", "fisher8"])
def test_autocast_around_fit_trains_as_autocast_around_each_step(name):
    wanted, model, batches = make(name), make(name), batches_for(name)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        torch.manual_seed(0)
        fit(wanted, batches, batches, epochs=2)
    with torch.autocast("cpu", torch.bfloat16):
        model.predict(batches[0][0])
        torch.manual_seed(0)
        fit(model, batches, batches, epochs=2)
        assert_identical(*(tensors_of(each.predict(batches[0][0])) for each in (model, wanted)))
    assert_identical(model.state_dict(), wanted.state_dict())


def test_float16_without_a_scaler_is_pointed_out():
    with torch.autocast("cpu", torch.float16), pytest.warns(uq.UsageWarning, match="does not scale"):
        fit(Softmax(), iris())


@contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@every_method
@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: default_dtype(torch.float64),
        lambda: default_dtype(torch.bfloat16),
        lambda: uq.use_backend("reference"),
    ],
    ids=["no_grad", "inference_mode", "float64", "bfloat16", "reference"],
)
def test_a_global_mode_changes_neither_training_nor_resuming(name, mode, tmp_path):
    wanted, models, batches = make(name), [make(name), make(name, seed=1)], batches_for(name)
    torch.manual_seed(0)
    history = fit(wanted, batches, batches, epochs=2)
    torch.manual_seed(0)
    with mode():
        with pytest.raises(Killed):
            fit(models[0], batches, batches, epochs=2, checkpoint=tmp_path / "a", on_epoch_end=stop_after(1))
        resumed = fit(models[1], batches, batches, epochs=2, checkpoint=tmp_path / "a")
        prediction = tensors_of(models[1].predict(batches[0][0]))
    assert_close(resumed, history, rtol=1e-4, atol=1e-5)
    assert_close(prediction, tensors_of(wanted.predict(batches[0][0])), rtol=1e-3, atol=1e-4)


@every_method
def test_a_model_built_under_a_default_of_float64_takes_float32_data(name):
    batches = batches_for(name)
    with default_dtype(torch.float64):
        model = make(name)
        assert math.isfinite(fit(model, batches, batches)[0]["val_loss"])


# Batches


def _numpy(batch):
    return map_nested(lambda x: (x.double() if x.is_floating_point() else x).numpy(), batch, torch.is_tensor)


def _cached_under_inference_mode(batch):
    with torch.inference_mode():
        return map_nested(torch.clone, batch, torch.is_tensor)


@every_method
@pytest.mark.parametrize(
    "convert",
    [_numpy, _cached_under_inference_mode, lambda batch: {"label": batch[1], "image": batch[0]}],
)
def test_everyday_batches_train_alike(name, convert):
    model, batches = make(name), [convert(batch) for batch in batches_for(name, 3)]
    fit(model, batches[:2], batches[2:])
    assert_close(model.state_dict(), trained(name).state_dict(), rtol=1e-4, atol=1e-5)


def test_a_tokenizers_output_stays_whole():
    class Text(Softmax):
        def forward(self, x, target):
            assert list(x) == ["input_ids", "attention_mask"]
            return super().forward(x["input_ids"] * x["attention_mask"], target)

    batch = {"input_ids": torch.ones(2, 4), "attention_mask": torch.ones(2, 4), "labels": [0, 1]}
    assert len(fit(Text(), [batch])) == 1


def test_a_backbone_that_works_in_float64_gets_its_digits():
    class Elapsed(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("start", torch.tensor(1.7e9, dtype=torch.float64))

        def forward(self, x):
            assert (x - self.start).tolist() == [[1.0], [2.0]]
            return (x - self.start).float()

    fit(Fisher8(Elapsed(), 1), [(1.7e9 + np.array([[1.0], [2.0]]), np.array([0.0, 1.0]))])


@pytest.mark.parametrize(
    ("loader", "fix"),
    [
        (TensorDataset(*batch_for("gem")), r"DataLoader\(train_loader, batch_size"),
        (TensorDataset(*batch_for("fisher8")), r"DataLoader\(train_loader, batch_size"),
        ([(np.zeros(4), 1)], r"DataLoader\(train_loader, batch_size"),
        (batch_for("gem"), r"pass \[\(x, target\)\]"),
        ([{"image": torch.ones(2, 4), "label": torch.ones(2), "path": ["a", "b"]}], "collate_fn"),
    ],
)
def test_what_is_no_loader_is_shown_the_fix(loader, fix):
    with pytest.raises(TypeError, match=fix):
        fit(Softmax(), loader)


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        for count, batch in enumerate(itertools.cycle(self.batches)):
            assert count < 500, "the stream is being read to its end"
            yield batch


@every_method
def test_an_endless_stream_trains_for_max_steps(name):
    batches = batches_for(name)
    for stream in (iter(Stream(batches)), DataLoader(Stream(batches), batch_size=None)):
        model = make(name)
        optimizer = torch.optim.Adam(model.parameters())
        (record,) = uq.fit(model, stream, batches, max_steps=5, optimizer=optimizer, progress=False)
        assert math.isfinite(record["val_loss"])
        assert {int(state["step"]) for state in optimizer.state.values()} == {5}


def test_an_endless_validation_stream_is_cut_with_a_warning():
    with pytest.warns(uq.UsageWarning, match="only 100 of its batches"):
        fit(Softmax(), iris(), Stream(list(iris())), max_steps=2)


# Checkpoints

ROWS = TensorDataset(*batch_for("fisher8", 300))


def fold(index, **options):
    return DataLoader(Subset(ROWS, [i for i in range(300) if i // 30 != index]), 64, True, **options)


def sampled_fold(index):
    return DataLoader(ROWS, 64, sampler=SubsetRandomSampler(np.array(fold(index).dataset.indices)))


def own_optimizer(model, weight_decay=0.0, gamma=0.9):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, weight_decay=weight_decay)
    return {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)}


def relu_network():
    return Fisher8(nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.ReLU()), FEATURES, 2)


def wider_network():
    return Fisher8(nn.Sequential(nn.Linear(FEATURES, 9), nn.Tanh()), 9, 2)


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ({}, {"model": lambda: make("fisher8", loss="nll")}, "loss was 'fisher8' and is 'nll'"),
        ({}, {"model": relu_network}, "Tanh' and is '.*ReLU"),
        ({}, {"model": wider_network}, "size mismatch|feature_dim was 4"),
        ({}, {"train_loader": fold(1)}, "train_loader has other inputs"),
        ({"train_loader": sampled_fold(0)}, {"train_loader": sampled_fold(1)}, "other inputs"),
        ({"train_loader": list(fold(0))}, {"train_loader": list(fold(1))}, "other inputs"),
        ({"val_loader": fold(0)}, {"val_loader": fold(1)}, "val_loader has other inputs"),
        ({}, {"val_loader": fold(1)}, "val_loader was 'missing'"),
        ({}, {"train_loader": DataLoader(fold(0).dataset, 60)}, "batch_size was 64 and is 60"),
        ({}, {"train_loader": fold(0, drop_last=True)}, "batches was 5 and is 4"),
        ({}, {"max_grad_norm": 1.0}, "max_grad_norm was None"),
        ({"val_loader": fold(0)}, {"val_loader": fold(0), "patience": 1}, "early stopping"),
        ({"own": {}}, {"own": {"weight_decay": 0.1}}, "weight_decay was 0.0"),
        ({"own": {}}, {"own": {"gamma": 0.5}}, "gamma was 0.9"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_with_what_differs(tmp_path, first, second, named):
    def arguments(model=lambda: make("fisher8"), own=None, **options):
        model = model()
        options |= {} if own is None else own_optimizer(model, **own)
        return {"model": model, "train_loader": fold(0), "checkpoint": tmp_path / "run.pt", **options}

    fit(**arguments(**first))
    other, file = arguments(**second), (tmp_path / "run.pt").read_bytes()
    before = copy.deepcopy(other["model"].state_dict())
    with pytest.raises(ValueError, match=named):
        fit(**other, epochs=2)
    assert_identical(other["model"].state_dict(), before)
    assert (tmp_path / "run.pt").read_bytes() == file
    assert len(fit(**arguments(**first), epochs=2)) == 2


class Augmented(torch.utils.data.Dataset):
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index][0] + self.noise(), ROWS[index][1]


@pytest.mark.parametrize(
    "loader",
    [
        lambda: list(fold(0)),
        lambda: [(x * (1 + 1e-6 * random.random()), y) for x, y in fold(0)],
        lambda: DataLoader(Augmented(lambda: torch.rand(()) + random.random() + np.random.rand()), 100),
        lambda: DataLoader(Augmented(random.Random().random), 100),
        lambda: fold(0, num_workers=1),
    ],
    ids=["shuffled", "recomputed", "augmented", "own generator", "workers"],
)
def test_the_same_data_in_another_guise_resumes(tmp_path, loader):
    for epochs in (1, 2):
        model = make("fisher8", seed=epochs)
        assert len(fit(model, loader(), epochs=epochs, checkpoint=tmp_path / "run.pt")) == epochs


def test_lazy_layers_resume_whether_or_not_they_have_run(tmp_path):
    def lazy():
        return Fisher8(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), 3, 2)

    for epochs, model in enumerate([first := lazy(), first, lazy()], 1):
        assert len(fit(model, fold(0), epochs=epochs, checkpoint=tmp_path / "run.pt")) == epochs


def test_a_checkpoint_does_not_change_the_run(tmp_path):
    def run(**options):
        model = make("fisher8")
        random.seed(1)
        np.random.seed(1)
        noisy = Augmented(lambda: torch.rand(()) + random.random() + np.random.rand())
        return fit(model, DataLoader(noisy, 100, shuffle=True), **options)

    assert run(checkpoint=tmp_path / "run.pt") == run()


@every_file("checkpoints/fisher8.pt")
def test_a_format_1_checkpoint_with_longer_epochs_is_refused(path, tmp_path):
    arguments = torch.load(outputs_file(path))["arguments"]
    arguments["train_loader"].pop()
    with pytest.raises(ValueError, match="batches was 2 and is 1"):
        fit(make("fisher8"), **arguments, checkpoint=shutil.copy(path, tmp_path))


@every_file("checkpoints/fisher8.pt")
def test_a_format_1_checkpoint_with_numpy_in_its_history_resumes_into_format_2(path, tmp_path):
    state, arguments = torch.load(path), torch.load(outputs_file(path))["arguments"]
    state["history"][0] |= {"auroc": np.float64(0.5), "counts": np.arange(2)}
    torch.save(state, tmp_path / "run.pt")
    fit(make("fisher8"), **arguments, checkpoint=tmp_path / "run.pt")
    state = torch.load(tmp_path / "run.pt", weights_only=True)
    assert (state["uqkernels_checkpoint"], state["history"][0]["counts"]) == (2, [0, 1])


def test_a_finished_run_says_so_and_a_longer_one_trains_from_its_first_step(tmp_path):
    batch, path, model = list(iris())[:1], tmp_path / "run.pt", Softmax()
    history = fit(model, batch, epochs=2, checkpoint=path)
    with pytest.warns(uq.UsageWarning, match="nothing was trained"):
        assert fit(Softmax(), batch, epochs=2, checkpoint=path) == history
    fit(longer := Softmax(), batch, epochs=3, checkpoint=path)
    assert not torch.equal(longer.layers[1].weight, model.layers[1].weight)


def test_whatever_on_epoch_end_records_or_draws_survives_a_resume(tmp_path):
    def note(record):
        record |= {"auroc": np.float32(0.5), "rows": {np.int64(1): np.ones(2)}, "on": datetime.date.min}
        record["draw"] = torch.rand(())

    options = {"scheduler": None, "on_epoch_end": note}
    fit(Softmax(), iris(), epochs=2, checkpoint=tmp_path / "run.pt", **options)
    history = fit(Softmax(), iris(), epochs=3, checkpoint=tmp_path / "run.pt", **options)
    assert [history[1][key] for key in ("auroc", "rows", "on")] == [0.5, {1: [1, 1]}, "0001-01-01"]
    unbroken = fit(Softmax(), iris(), epochs=3, **options)
    assert [(x["loss"], x["draw"]) for x in history] == [(x["loss"], x["draw"]) for x in unbroken]


def test_state_that_could_not_be_read_back_is_reported_at_once(tmp_path):
    class Dated(Softmax):
        def get_extra_state(self):
            return datetime.date.min

    with pytest.warns(uq.UsageWarning, match="add_safe_globals.*datetime.date"):
        fit(Dated(), iris(), checkpoint=tmp_path / "run.pt")


def test_a_write_that_fails_is_an_os_error_and_leaves_the_last_checkpoint_alone(tmp_path):
    def train(**options):
        model = GEM(nn.Linear(FEATURES, 64), 64, CLASSES)
        return fit(model, batches_for("gem"), checkpoint=tmp_path / "run.pt", **options)

    train()
    before, limits = (tmp_path / "run.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in (100, len(before) // 2, len(before) - 200):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(OSError, match=r"run\.pt was left as it was") as caught:
                train(epochs=2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG
        assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("run.pt", before)]


@pytest.mark.parametrize(
    "spelling", ["~/ü b/run", Path("~/ü b/run"), "./x/../ü b/run", "ü b/run".encode(), "link"]
)
def test_the_spellings_of_a_path(spelling, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to("ü b/run")
    Path("elsewhere").mkdir()
    fit(
        Softmax(),
        iris(),
        epochs=2,
        checkpoint=spelling,
        on_epoch_end=lambda _: monkeypatch.chdir(tmp_path / "elsewhere"),
    )
    assert len(torch.load(tmp_path / "ü b" / "run")["history"]) == 2
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["elsewhere", "link", "run", "ü b"]
    assert (tmp_path / "link").is_symlink()


@pytest.mark.parametrize("path", [".", "runs/", "", "s3://bucket/run.pt", True])
def test_what_is_no_file_is_named(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((IsADirectoryError, ValueError, TypeError), match="checkpoint must"):
        fit(Softmax(), iris(), checkpoint=path)
    assert not list(tmp_path.iterdir())
