"""Every method under torch's compiler, exporter, transforms, mixed precision, threads and pickling."""

import copy
import io
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.methods.helpers import assert_identical
from tests.support.calls import tensors_of
from tests.support.concurrency import in_forked_worker, in_threads
from tests.support.methods import NAMES, batch_for, every_method, fixed_draws, trained
from uqkernels.methods import ImageClassifierAdapter, apply_spectral_norm, etn
from uqkernels.methods.base import map_nested
from uqkernels.nn import gaussians


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def loss_and_gradients(run, batch, model=None):
    torch.manual_seed(0)
    loss = run(*batch).loss
    return loss.detach(), torch.autograd.grad(loss, list((model or run).parameters()))


def scores(model, x):
    return tensors_of(model.predict(x))


class Predictor(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model.predict(x)


@every_method
def test_one_graph_trains_on_every_batch_size(name):
    model, twin = trained(name).train(), trained(name).train()
    compiled = torch.compile(twin, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, rows in [("default", 13), ("fail_on_recompile", 21)]:
        with torch.compiler.set_stance(stance):
            found = loss_and_gradients(compiled, batch_for(name, rows))
        assert_close(found, loss_and_gradients(model, batch_for(name, rows)))
    for each in (model, twin):
        torch.manual_seed(0)
        each.end_epoch([batch_for(name)], [batch_for(name)])
    assert_close(twin.state_dict(), model.state_dict())


@every_method
def test_predict_is_one_graph(name):
    model, x = trained(name), batch_for(name)[0]
    compiled = torch.compile(model.predict, backend="eager", fullgraph=True)
    assert_close(tensors_of(compiled(x)), scores(model, x))


@every_method
def test_export_keeps_the_gradients(name):
    model, batch = trained(name), batch_for(name, seed=1)
    exported = torch.export.export(model, batch_for(name))
    assert "uqkernels" in str(exported.graph)
    assert_close(loss_and_gradients(exported.module(), batch, model), loss_and_gradients(model, batch))


@every_method
def test_an_exported_predictor_serves_other_batch_sizes(name, monkeypatch):
    # The second batch is beyond the size at which GEM and ETN start to work in blocks.
    monkeypatch.setattr(gaussians, "_BLOCK_ELEMENTS", 240)
    monkeypatch.setattr(etn.blocks, "_BLOCKING_THRESHOLD", 60)
    model, x, other = trained(name), batch_for(name)[0], batch_for(name, 50)[0]
    rows = map_nested(lambda _: {0: torch.export.Dim.DYNAMIC}, (x,), torch.is_tensor)
    exported = torch.export.export(Predictor(model), (x,), dynamic_shapes=rows)
    assert_close(tensors_of(exported.module()(other)), scores(model, other))


@every_method
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_a_grad_scaler_give_the_float32_gradient(name, dtype):
    model, batch = trained(name).train(), batch_for(name)
    wanted = torch.cat([x.flatten() for x in loss_and_gradients(copy.deepcopy(model), batch)[1]])
    scaler = torch.amp.GradScaler("cpu", 256.0)
    torch.manual_seed(0)
    with torch.autocast("cpu", dtype):
        loss = model(*batch).loss
    model.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(model.default_optimizer())
    found = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert (found - wanted).norm() < 8 * torch.finfo(dtype).eps * wanted.norm()


@every_method
def test_inference_mode_changes_nothing_and_training_goes_on_after_it(name):
    def run(mode):
        model = trained(name)
        with mode():
            batch = batch_for(name)
            results = scores(model, batch[0]), model(*batch).loss, model.train()(*batch).loss
            model.end_epoch([batch], [batch])  # Lightning's validation hooks run in this mode
        batch = batch_for(name)
        results += loss_and_gradients(model, batch)
        model.end_epoch([batch], [batch])
        return results, model.state_dict()

    assert_identical(run(torch.inference_mode), run(torch.no_grad))


@every_method
def test_activation_checkpointing(name):
    model, twin, batch = trained(name).train(), trained(name).train(), batch_for(name)
    for module in (*model.modules(), *twin.modules()):
        if isinstance(module, nn.utils.parametrize.ParametrizationList):
            module.eval()  # or torch's spectral norm takes one more power iteration while recomputing
    found = loss_and_gradients(lambda *batch: checkpoint(twin, *batch, use_reentrant=False), batch, twin)
    assert_close(found, loss_and_gradients(model, batch))


@every_method
def test_func_grad_and_vmap(name):
    model, batches = trained(name).train(), [batch_for(name, seed=seed) for seed in range(2)]
    stacked = torch.utils.data.default_collate(batches)

    def loss(parameters, *batch):
        return torch.func.functional_call(model, parameters, batch).loss

    parameters = {key: x.detach() for key, x in model.named_parameters()}
    with fixed_draws():
        wanted = [loss_and_gradients(copy.deepcopy(model), batch)[1] for batch in batches]
        found = torch.vmap(torch.func.grad(loss), (None, 0, 0))(parameters, *stacked)
    assert_close(
        list(found.values()), [torch.stack(x) for x in zip(*wanted, strict=True)], rtol=1e-4, atol=1e-5
    )
    assert_close(scores(pickled(model), batches[0][0]), scores(model, batches[0][0]))  # no wrapper was kept


@pytest.mark.parametrize("name", ["gem", "etn"])
def test_vmap_gives_each_batch_its_own_draws(name):
    model, batch = trained(name), batch_for(name, 2048)
    twice = torch.utils.data.default_collate([batch, batch])
    losses = torch.vmap(lambda *batch: model(*batch).loss, randomness="different")(*twice)
    assert losses[0] != losses[1]
    assert_close(losses, model(*batch).loss.expand(2), rtol=0.05, atol=0)


@every_method
def test_threads_share_a_model(name):
    model = trained(name)
    jobs = [(model, batch_for(name, 500, seed)[0]) for seed in range(4)]
    assert_identical(in_threads(scores, jobs), [scores(*job) for job in jobs])


def test_threads_share_an_adapter():
    class Meeting(nn.Module):
        """Holds each thread until both are here, so that their passes overlap for certain."""

        barrier = threading.Barrier(2)

        def forward(self, x):
            self.barrier.wait()
            return x

    adapter = ImageClassifierAdapter(nn.Sequential(Meeting(), nn.Linear(4, 3), Meeting()).eval())
    inputs = torch.randn(2, 5, 4)
    assert_identical([hidden for _, hidden in in_threads(adapter, [(x,) for x in inputs])], list(inputs))


def test_a_forked_worker_predicts():
    jobs = [(trained(name), batch_for(name, 4096)[0]) for name in NAMES]
    assert_close(*in_forked_worker(lambda: [scores(*job) for job in jobs]))


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@every_method
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, pickled, lambda model: pickled(pickled(copy.deepcopy(model)))]
)
def test_a_copy_made_in_mid_epoch_trains_on_alike_and_apart(name, clone):
    def finish_epoch(model):
        results = loss_and_gradients(model, batch)
        model.end_epoch([batch], [batch])
        return results, model.state_dict(), scores(model, batch[0])

    model, batch = trained(name).train(), batch_for(name)
    model(*batch_for(name, seed=1)).loss.backward()
    twin = clone(model)
    assert_identical(finish_epoch(twin), finish_epoch(model))
    states = model.state_dict(), twin.state_dict()
    addresses = [{x.data_ptr() for x in state.values()} for state in states]
    assert set.intersection(*addresses) <= {0}  # the address of an empty buffer


def test_a_pickled_convolution_stays_spectrally_normalised():
    layer, x = apply_spectral_norm(nn.ConvTranspose2d(2, 3, 3)).eval(), torch.randn(1, 2, 4, 4)
    twin = pickled(layer)
    with torch.no_grad():
        twin.parametrizations.weight.original.mul_(7)
    assert_close(twin(x), layer(x))
