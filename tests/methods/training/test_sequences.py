"""Any sequence of fit, interrupt, change and resume gives an unbroken run's model, an error or a warning."""

import copy
import math
import shutil
import tempfile
import warnings
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, StackDataset, Subset, TensorDataset

import uqkernels as uq
from tests.methods.helpers import assert_identical
from tests.methods.training.test_pitfalls import fit
from tests.support.calls import tensors_of
from tests.support.methods import FEATURES, NAMES, batch_for, make
from uqkernels.methods.batches import map_nested

OTHER_SETTING = {
    "gem": {"clip": 5.0},
    "etn": {"center": False},
    "guide": {"momentum": 0.5},
    "fisher8": {"loss": "nll"},
}
# What a user may change between two calls, and what the refusal of each has to mention.
CHANGES = {
    "other_setting": "the method's",
    "other_fold": "train_loader has other",
    "larger_batches": "batch_size",
    "higher_lr": "lr was",
    "stops_early": "early stopping",
}
FAULTS = ("step", "nan", "end_epoch", "write", "on_epoch_end")
MODES = {"plain": nullcontext, "no_grad": torch.no_grad, "inference": torch.inference_mode}


class Interrupt(BaseException):
    """As Ctrl-C, which would also stop pytest."""


class Sessions(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.path = self.folder / "run.pt"
        self.choices = dict.fromkeys(CHANGES, False)
        self.saved_choices = self.model = None
        self.planned = []  # for each epoch in the checkpoint, the `epochs` of the call that trained it

    def teardown(self):
        shutil.rmtree(self.folder)

    @initialize(name=st.sampled_from(NAMES), stops_early=st.booleans(), mixed=st.booleans())
    def start(self, name, stops_early, mixed):
        self.name, self.mixed, self.choices["stops_early"] = name, mixed, stops_early

    @rule(what=st.sampled_from(list(CHANGES)))
    def change(self, what):
        self.choices[what] = not self.choices[what]

    @precondition(lambda self: self.planned and self.choices != self.saved_choices)
    @rule(keep_checkpoint=st.booleans())
    def follow_the_refusals_advice(self, keep_checkpoint):
        if keep_checkpoint:
            self.choices = dict(self.saved_choices)
        else:
            self.path.unlink()
            self.planned = []

    @rule(
        epochs=st.integers(1, 5),
        patience=st.integers(1, 3),
        fault=st.none() | st.sampled_from(FAULTS),
        at=st.integers(1, 3),
        same_object=st.booleans(),
        mode=st.sampled_from(list(MODES)),
    )
    def call_fit(self, epochs, patience, fault, at, same_object, mode):
        if not (self.planned and same_object and self.built_with == self.choices["other_setting"]):
            self.model = self.build(seed=len(self.planned))
            self.built_with = self.choices["other_setting"]
        options = {"epochs": epochs, "patience": patience if self.choices["stops_early"] else None}
        options |= {"lr": self.lr, "checkpoint": self.path}
        if self.planned and self.choices != self.saved_choices:
            self.expect_refusal(options)
            return

        def note(record):
            self.saved_choices = dict(self.choices)
            self.planned.append(epochs)
            if fault == "on_epoch_end":
                count_down()

        def count_down(error=Interrupt):
            if (calls := calls_so_far.pop() + 1) == at:
                raise error
            calls_so_far.append(calls)

        calls_so_far, done_before, loaders = [0], len(self.planned), self.loaders()
        with ExitStack() as stack:
            caught = stack.enter_context(warnings.catch_warnings(record=True))
            warnings.filterwarnings("always", "checkpoint holds a finished run")
            self.plant(fault, count_down, stack)
            stack.enter_context(MODES[mode]())
            stack.enter_context(self.precision())
            try:
                history = fit(self.model, *loaders, on_epoch_end=note, **options)
            except {"nan": (FloatingPointError, ValueError), "write": OSError}.get(fault, Interrupt):
                assert not calls_so_far  # it was the planted fault
                return
        assert calls_so_far, "the fault went unreported"
        is_warned = any(warning.category is uq.UsageWarning for warning in caught)
        assert is_warned == (len(history) == done_before)
        assert len(history) == self.due_length(history, done_before, epochs, options["patience"])
        assert_identical((history, self.model.state_dict()), self.unbroken_run())

    @precondition(lambda self: self.model is not None)
    @rule(damaged=st.booleans())
    def load_into_a_new_model(self, damaged):
        state = safetensors.torch.load(safetensors.torch.save(self.model.state_dict()))
        other = self.build(seed=9)
        wanted = copy.deepcopy((other if damaged else self.model).state_dict())
        if damaged:
            state[list(dict(other.named_parameters()))[-1]] = torch.zeros(9, 9)
            outcome = pytest.raises(RuntimeError, match="size mismatch")
        elif self.built_with != self.choices["other_setting"]:
            outcome = pytest.warns(uq.UsageWarning, match=next(iter(OTHER_SETTING[self.name])))
            wanted["settings_json"] = other.state_dict()["settings_json"]
        else:
            outcome = nullcontext()
        with outcome:
            other.load_state_dict(state)
        assert_identical(dict(other.state_dict()), dict(wanted))

    @invariant()
    def the_folder_holds_the_last_whole_epoch_and_nothing_else(self):
        assert list(self.folder.iterdir()) == [self.path] * bool(self.planned)
        if self.planned:
            assert len(torch.load(self.path, weights_only=True)["history"]) == len(self.planned)

    @invariant()
    def the_model_is_usable(self):
        if self.model is not None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", uq.UsageWarning)  # that it has yet to be fitted
                prediction = self.model.predict(batch_for(self.name)[0])
            assert all(x.isfinite().all() for x in tensors_of(prediction))

    @property
    def lr(self):
        return 0.1 if self.choices["higher_lr"] else 0.02

    def build(self, seed):
        model = make(self.name, seed, **(OTHER_SETTING[self.name] if self.choices["other_setting"] else {}))
        if self.name != "etn":
            model.backbone = nn.Sequential(model.backbone, nn.BatchNorm1d(FEATURES), nn.Dropout(0.1))
        return model

    def loaders(self):
        x, target = batch_for(self.name, 30)
        rows = StackDataset(TensorDataset(*x) if self.name == "etn" else x, target)
        fold = Subset(rows, range(6, 30) if self.choices["other_fold"] else range(24))
        batch_size = 24 if self.choices["larger_batches"] else 12
        return DataLoader(fold, batch_size, shuffle=True), [batch_for(self.name, seed=1)]

    def precision(self, **options):
        return torch.autocast("cpu", torch.bfloat16, enabled=self.mixed, **options)

    def plant(self, fault, count_down, stack):
        def spoil(model, batch):
            try:
                return count_down() if model.training else None
            except Interrupt:
                return map_nested(lambda x: x * math.nan, batch[0], torch.is_tensor), batch[1]

        def then_fail(function, error):
            return lambda *arguments: (function(*arguments), count_down(error))

        if fault == "step":
            stack.enter_context(self.model.register_forward_hook(lambda *_: count_down()))
        elif fault == "nan":
            stack.enter_context(self.model.register_forward_pre_hook(spoil))
        elif fault == "end_epoch":
            failing = then_fail(self.model.end_epoch, Interrupt)
            stack.enter_context(mock.patch.object(self.model, "end_epoch", failing))
        elif fault == "write":
            stack.enter_context(mock.patch.object(torch, "save", then_fail(torch.save, OSError(28, "full"))))

    def expect_refusal(self, options):
        before = copy.deepcopy(self.model.state_dict()), self.path.read_bytes()
        with pytest.raises(ValueError, match="is from a run of") as caught:
            fit(self.model, *self.loaders(), **options)
        for what, mention in CHANGES.items():
            assert (mention in str(caught.value)) == (self.choices[what] != self.saved_choices[what])
        assert_identical(self.model.state_dict(), before[0])
        assert self.path.read_bytes() == before[1]

    @staticmethod
    def due_length(history, done, epochs, patience):
        losses = [record["val_loss"] for record in history]
        while done < epochs and not (
            patience and done and losses.index(min(losses[:done])) < done - patience
        ):
            done += 1
        return done

    def unbroken_run(self):
        """One call without a checkpoint, in which each epoch has the learning rates that it had."""
        model, loaders = self.build(seed=0), self.loaders()
        optimizer, batches = model.default_optimizer(self.lr), len(loaders[0])
        decays = [model.default_scheduler(model.default_optimizer(), n * batches) for n in self.planned]
        decays.append(decays[-1])  # the scheduler steps once more after the last batch
        scheduler = LambdaLR(optimizer, lambda step: decays[step // batches].lr_lambdas[0](step))
        options = {"optimizer": optimizer, "scheduler": scheduler, "epochs": len(self.planned)}
        with self.precision(cache_enabled=False):
            history = fit(model, *loaders, patience=99 if self.choices["stops_early"] else None, **options)
        return history, model.state_dict()


TestSessions = Sessions.TestCase
# An example is some twenty epochs, so it gets a quarter of the profile's number.
TestSessions.settings = settings(max_examples=max(settings().max_examples // 4, 1), stateful_step_count=14)
