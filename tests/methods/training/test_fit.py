import math
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_iris
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from uqkernels.methods import Method, MethodOutput, fit


class Softmax(Method):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Dropout(0.05), nn.Linear(4, 3))
        self.calls = []

    def forward(self, x, target):
        loss = F.cross_entropy(self.layers(x), target)
        return MethodOutput(loss, {"data": loss.detach()})

    def prepare(self, train_loader, val_loader=None):
        self.calls.append("prepare")

    def end_epoch(self, train_loader, val_loader=None):
        self.calls.append("end_epoch")


class Killed(Exception):
    pass


def iris(**options):
    x, y = load_iris(return_X_y=True)
    return DataLoader(TensorDataset(torch.tensor(x).float(), torch.tensor(y)), batch_size=32, **options)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_fit_trains_calls_the_hooks_and_reports(capsys):
    model, loader = Softmax(), iris(shuffle=True)
    history = fit(model, loader, iris(), epochs=15, lr=0.1)
    assert model.calls == ["prepare"] + ["end_epoch"] * 15
    assert [record["epoch"] for record in history] == list(range(1, 16))
    assert history[-1]["data"] == history[-1]["loss"] < history[0]["loss"]
    assert history[-1]["val_loss"] < math.log(3) / 2
    assert history[-1]["val_loss"] == pytest.approx(model(*loader.dataset.tensors).loss.item())
    assert "75/75" in capsys.readouterr().err


@pytest.mark.parametrize(("scheduler", "final_rate"), [("default", 0), (None, 0.1), ("own", 0.1 / 2**7)])
def test_the_schedule_is_stepped_per_batch_up_to_max_steps(scheduler, final_rate):
    model = Softmax()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if scheduler == "own":
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    options = {"optimizer": optimizer, "scheduler": scheduler, "progress": False}
    assert len(fit(model, iris(), epochs=9, max_steps=7, **options)) == 2
    assert optimizer.param_groups[0]["lr"] == pytest.approx(final_rate)


def test_max_grad_norm_bounds_the_step():
    model, start = Softmax(), Softmax()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    fit(model, iris(), epochs=1, max_steps=1, optimizer=optimizer, max_grad_norm=0.01, progress=False)
    before, after = (nn.utils.parameters_to_vector(m.parameters()) for m in (start, model))
    assert (after - before).norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_run_killed_while_saving_resumes_bit_for_bit(tmp_path, monkeypatch, own_generator):
    def train(**options):
        model = Softmax()
        loader = iris(shuffle=True, generator=torch.Generator().manual_seed(1) if own_generator else None)
        return model, fit(model, loader, epochs=4, lr=np.float64(0.01), progress=False, **options)

    def die_halfway(state, file):
        file.write(b"half a checkpoint")
        raise Killed

    def break_the_third_save(record):
        if record["epoch"] == 2:
            monkeypatch.setattr(torch, "save", die_halfway)

    path = tmp_path / "runs" / "iris.pt"
    with pytest.raises(Killed):
        train(checkpoint=path, on_epoch_end=break_the_third_save)
    monkeypatch.undo()
    resumed, history = train(checkpoint=path)
    unbroken, unbroken_history = train()
    assert resumed.calls == ["end_epoch"] * 2
    assert history == unbroken_history
    assert_same_weights(resumed, unbroken)


@pytest.mark.parametrize("content", [b"", b"notes", "state_dict"])
def test_a_foreign_file_is_neither_read_nor_overwritten(tmp_path, content):
    path = tmp_path / "weights.pt"
    torch.save(Softmax().state_dict(), path) if content == "state_dict" else path.write_bytes(content)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="not a readable checkpoint"):
        fit(Softmax(), iris(), epochs=1, checkpoint=path, progress=False)
    assert path.read_bytes() == before


@pytest.mark.parametrize("change", [{"scheduler": None}, {"lr": 0.5}])
def test_a_checkpoint_of_another_setup_is_refused(tmp_path, change):
    options = {"epochs": 1, "checkpoint": tmp_path / "run.pt", "progress": False}
    fit(Softmax(), iris(), **options)
    with pytest.raises(ValueError, match="is from a run of"):
        fit(Softmax(), iris(), **change, **options)


def test_an_unwritable_checkpoint_fails_before_any_work(tmp_path):
    model = Softmax()
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        fit(model, iris(), epochs=1, checkpoint=tmp_path / "file" / "run.pt", progress=False)
    assert model.calls == []


def test_a_non_finite_loss_stops_before_it_reaches_the_weights():
    model = Softmax()
    with pytest.raises(FloatingPointError, match=r"loss in epoch 1, step 1 \(parts: data\)"):
        fit(model, [(torch.full((2, 4), math.nan), torch.tensor([0, 1]))], epochs=1, progress=False)
    assert_same_weights(model, Softmax())


def test_a_non_finite_gradient_stops_too():
    model = Softmax()
    model.layers[1].bias.register_hook(lambda gradient: gradient * math.inf)
    with pytest.raises(FloatingPointError, match="non-finite gradient"):
        fit(model, iris(), epochs=1, progress=False)
    assert_same_weights(model, Softmax())


def test_a_newer_state_dict_is_refused():
    with pytest.raises(ValueError, match="format 3"):
        Softmax().load_state_dict({**Softmax().state_dict(), "format_version": torch.tensor(3)})


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="pip install tqdm"):
        fit(Softmax(), iris(), epochs=1)


def foreign_optimizer():
    return torch.optim.SGD(Softmax().parameters())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": nn.Linear(4, 3)}, TypeError, "model must be"),
        ({"epochs": 0}, ValueError, "epochs must be a positive integer"),
        ({"train_loader": []}, ValueError, "train_loader is empty"),
        ({"train_loader": [torch.ones(2, 4)]}, TypeError, r"must yield \(x, target\)"),
        ({"train_loader": iter(list(iris()))}, ValueError, "has no len"),
        ({"train_loader": iter(list(iris())), "scheduler": None}, ValueError, "more than once"),
        ({"lr": 0.1, "optimizer": foreign_optimizer()}, ValueError, "not both"),
        ({"scheduler": "cosine"}, TypeError, "scheduler must be"),
        ({"scheduler": torch.optim.lr_scheduler.StepLR(foreign_optimizer(), 1)}, ValueError, "another"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        fit(**{"model": Softmax(), "train_loader": iris(), "epochs": 2, "progress": False, **options})
