"""Every method under the real `Trainer`, against `fit`."""

import copy
import math

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.precision import MixedPrecision
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import uqkernels as uq
from tests.methods.helpers import assert_identical
from tests.methods.training.test_fit import Softmax, iris
from tests.methods.training.test_pitfalls import Stream, batches_for, fit, with_value
from tests.support.methods import FEATURES, batch_for, every_method, fixed_draws, make, trained
from uqkernels.integrations.lightning import LightningMethod

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in options.get("callbacks", ()))
    return lightning.Trainer(accelerator="cpu", enable_checkpointing=saves, **quiet, **options)


def loader(batches):
    """With a generator of its own, since a DataLoader draws a seed for each pass."""
    return DataLoader(batches, batch_size=None, generator=torch.Generator())


def loaders(name):
    batches = batches_for(name, 3)
    return loader(batches[:2]), loader(batches[2:])


@every_method
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_trainer_gives_the_model_and_the_records_of_fit(name, precision):
    mixed = torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16-mixed")
    with mixed:
        history = fit(wanted := make(name), *loaders(name), epochs=2, lr=0.01)
    module, run = LightningMethod(make(name), lr=0.01), trainer(max_epochs=2, precision=precision)
    run.fit(module, *loaders(name))
    assert_close(module.method.state_dict(), wanted.state_dict())
    logged = {key: float(run.callback_metrics[key]) for key in history[-1] if key != "epoch"}
    assert logged == pytest.approx({key: history[-1][key] for key in logged}, rel=1e-5, abs=1e-6)

    batches = batches_for(name)
    with mixed:
        expected = [wanted.predict(x) for x, _ in batches]
    found = run.predict(module, loader(batches))
    assert [type(x) for x in found] == [type(x) for x in expected]
    assert_close(found, expected)
    assert math.isfinite(run.test(module, loader(batches), verbose=False)[0]["test_loss"])


@every_method
def test_a_grad_scaler_may_skip_steps(name):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-120)
    model = make(name)
    before = copy.deepcopy(list(model.parameters()))
    model_parameter = next(model.parameters())
    overflows = iter([math.inf])
    model_parameter.register_hook(lambda gradient: gradient + next(overflows, 0))
    run = trainer(max_epochs=1, plugins=MixedPrecision("16-mixed", "cpu", scaler))
    run.fit(LightningMethod(model), *loaders(name))
    assert scaler.get_scale() == 128
    assert all(x.isfinite().all() for x in model.parameters())
    assert any(not torch.equal(x, y) for x, y in zip(model.parameters(), before, strict=True))


@every_method
@pytest.mark.parametrize("when", [{}, {"every_n_train_steps": 2}], ids=["epoch", "last step"])
def test_a_resumed_run_equals_an_unbroken_one(name, when, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    unbroken, resumed = LightningMethod(make(name)), LightningMethod(make(name, seed=1))
    with fixed_draws():
        trainer(max_epochs=2, callbacks=[saver]).fit(unbroken, *loaders(name))
        trainer(max_epochs=2).fit(resumed, *loaders(name), ckpt_path=tmp_path / "step=2.ckpt")
    # Lightning does not save the generator, from which GEM draws its outliers.
    assert_close(*(list(x.parameters()) for x in (resumed, unbroken)), atol=3e-3 * (name == "gem"), rtol=0)


def test_the_best_checkpoint_has_the_density_of_its_own_weights(tmp_path):
    saver, (train, val) = ModelCheckpoint(tmp_path, monitor="val_loss"), loaders("gem")
    run = trainer(max_epochs=9, callbacks=[saver, EarlyStopping("val_loss", min_delta=9, patience=1)])
    run.fit(LightningMethod(make("gem"), lr=0.1), train, val)
    assert run.current_epoch == 2
    model = LightningMethod.load_from_checkpoint(saver.best_model_path, method=make("gem", seed=1)).method
    saved = model.predict(batch_for("gem")[0])
    model.end_epoch(train, val)
    assert_identical(saved, model.predict(batch_for("gem")[0]))


class Counting(Softmax):
    """Notes each call, and how many batches it was given."""

    def forward(self, x, target):
        self.calls.append("step" if self.training else "val")
        return super().forward(x, target)

    def prepare(self, *loaders):
        self.calls.append(("prepare", *(x and len(list(x)) for x in loaders)))

    def end_epoch(self, *loaders):
        self.calls.append(("end", *(x and len(list(x)) for x in loaders)))


class StopAtOnce(lightning.Callback):
    def on_train_batch_end(self, trainer, *arguments):
        trainer.should_stop = True


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"max_epochs": 1}, [("prepare", 2, 1), "step", "step", ("end", 2, 1), "val"]),
        ({"max_steps": 1}, [("prepare", 2, 1), "step", ("end", 2, 1)]),
        ({"max_epochs": 5, "callbacks": [StopAtOnce()]}, [("prepare", 2, 1), "step", ("end", 2, 1), "val"]),
        ({"fast_dev_run": True}, [("prepare", 1, 1), "step", ("end", 1, 1), "val"]),
        (
            {"max_epochs": 1, "limit_val_batches": 0, "accumulate_grad_batches": 2},
            [("prepare", 2, None), "step", "step", ("end", 2, None)],
        ),
        (
            {
                "max_epochs": 2,
                "limit_train_batches": 1,
                "check_val_every_n_epoch": 2,
                "num_sanity_val_steps": 0,
            },
            [("prepare", 1, 1), "step", ("end", 1, 1), "step", ("end", 1, 1), "val"],
        ),
    ],
)
def test_the_order_of_the_work_under_the_trainers_options(options, calls):
    model = Counting().eval()
    trainer(**options).fit(LightningMethod(model), *loaders("gem"))
    assert model.calls == calls


def test_an_endless_stream_persistent_workers_and_several_validation_sets():
    model, (train, val) = Counting(), loaders("gem")
    trainer(max_steps=1).fit(LightningMethod(model), loader(Stream(list(train))), {"in": val, "out": train})
    assert model.calls == [("prepare", 100, 1), "step", ("end", 100, 1)]
    model = Counting()
    trainer(max_epochs=2).fit(LightningMethod(model), iris(num_workers=1, persistent_workers=True))
    assert model.calls == [("prepare", 5, None), *(["step"] * 5 + [("end", 5, None)]) * 2]


def test_work_between_epochs_sees_the_batches_as_a_data_module_transforms_them():
    class Shifted(lightning.LightningDataModule):
        def train_dataloader(self):
            return loader([batch_for("fisher8")])

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[0], batch[1] * 2

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0], batch[1] + 1000 * self.trainer.training

    model = make("fisher8")
    trainer(max_epochs=1).fit(LightningMethod(model), datamodule=Shifted())
    assert_close(model.target_mean, 2 * batch_for("fisher8")[1].mean(0) + 1000)


def test_predict_takes_batches_with_or_without_targets():
    model, (x, y) = trained("guide"), batch_for("guide")
    batches = [x, [x], (x, y), {"image": x}, {"image": x, "label": y}, x.double().numpy()]
    assert_close(
        trainer().predict(LightningMethod(model), loader(batches)), [model.predict(x)] * len(batches)
    )


def test_a_nan_batch_or_gradient_stops_the_run_and_spoils_nothing():
    model, batch = Softmax(), batch_for("gem")
    model.layers.insert(0, nn.BatchNorm1d(FEATURES))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(FloatingPointError, match="loss in epoch 1, step 1"):
        trainer(max_epochs=1).fit(LightningMethod(model), loader([with_value(batch, math.nan)]))
    assert_identical(model.state_dict(), before)
    model.layers[2].bias.register_hook(lambda gradient: gradient * math.inf)
    with pytest.raises(FloatingPointError, match="gradient"):
        trainer(max_epochs=1).fit(LightningMethod(model), loader([batch]))
    assert_identical(model.layers[2].bias, before["layers.2.bias"])


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="method must be"):
        LightningMethod(nn.Linear(1, 1))
    with pytest.warns(uq.UsageWarning, match="no known length"):
        trainer(max_epochs=-1, callbacks=[StopAtOnce()]).fit(LightningMethod(Softmax()), iris())
