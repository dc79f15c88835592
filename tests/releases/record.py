"""`python -m tests.releases.record` adds this version's folder. Run it once, at the release's commit.

A folder is never rewritten. When a format or a module's path changes, the package converts old files on load.
"""

import json
import shutil
from contextlib import suppress

import numpy as np
import torch
from torch import nn

import uqkernels as uq
from tests.releases import api
from tests.releases.stored import EPOCHS, FOLDER, STOPPED_AFTER, outputs_file, run_method, run_module
from tests.support.calls import CALLS, logits
from tests.support.methods import NAMES, batch_for, fixed_draws, make, trained
from uqkernels.compat import liger, torch_uncertainty
from uqkernels.compat.torch import GaussianNLLLoss


def _save(value, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path)


def record_state_dicts(folder):
    """The checkpoints of finished runs, which hold the `state_dict`s."""
    for name in NAMES:
        path, batch = folder / f"{name}.pt", batch_for(name, 6, seed=9)
        _save(
            {"batch": batch, **run_method(trained(name, epochs=8, checkpoint=path), batch)},
            outputs_file(path),
        )


def record_checkpoints(folder):
    """Runs that were interrupted, with what they give if they are not."""

    def interrupt(record):
        if record["epoch"] == STOPPED_AFTER:
            raise KeyboardInterrupt

    for name in NAMES:
        path, batches = folder / f"{name}.pt", [batch_for(name, seed=seed) for seed in range(3)]
        arguments = {"train_loader": batches[:2], "val_loader": batches[2:], "epochs": EPOCHS}
        with fixed_draws():
            with suppress(KeyboardInterrupt):
                uq.fit(make(name), **arguments, progress=False, checkpoint=path, on_epoch_end=interrupt)
            model = make(name)
            history = uq.fit(model, **arguments, progress=False)
        prediction = vars(model.predict(batches[2][0]))
        _save({"arguments": arguments, "history": history, "predict": prediction}, outputs_file(path))


def record_methods(folder):
    for name in NAMES:
        model, batch = trained(name), batch_for(name, 6, seed=9)
        model.zero_grad()
        _save({"model": model, "batch": batch, "results": run_method(model, batch)}, folder / f"{name}.pt")


def record_pretrained(folder):
    """What `save_pretrained` writes, with a rejection threshold."""
    for name in NAMES:
        model, batch = trained(name), batch_for(name, 6, seed=9)
        model.fit_threshold(
            [batch_for(name, seed=8)], "std" if name == "fisher8" else "confidence", coverage=0.5
        )
        model.save_pretrained(folder / name)
        rejected = {"rows": model.rejects(model.predict(batch[0]))}
        _save({"batch": batch, "rejected": rejected, **run_method(model, batch)}, outputs_file(folder / name))


def record_streams(folder):
    """The state after two members, and the result after a third."""
    *members, last = logits(3, 6, 5).unbind()
    for name, options in {"softmax": {"temperature": 2.0}, "sigmoid": {"sigmoid": True}}.items():
        stream, path = uq.StreamingDecomposition(**options), folder / f"{name}.pt"
        for member in members:
            stream.update(member)
        _save(stream.state_dict(), path)
        stream.update(last)
        _save({"options": options, "last": last, "result": dict(stream.compute())}, outputs_file(path))


def _modules():
    """Each with its inputs, and with settings that are not the defaults."""
    z, labels = logits(6, 3, 5), torch.arange(6) % 5
    a, b, c = (x.clone().requires_grad_() for x in z.unbind(1))
    heads, positive = z.clone().requires_grad_(), b.detach().exp().requires_grad_()
    annealing = uq.nn.KLAnnealing(10, cap=0.5)
    annealing.seek(4)
    density, classes = uq.nn.FeatureDensity(5, 3, cap_quantile=None), torch.arange(60) % 3
    density.fit([(logits(60, 5), classes)])
    return [
        (annealing, ()),
        (uq.nn.DirichletKL(dim=0), (positive,)),
        (
            uq.nn.EvidentialLoss(data_term="digamma", kl_weight=annealing, class_weight=z[0, 0].exp()),
            (a, labels),
        ),
        (uq.nn.MixtureLoss(activation="softplus", label_smoothing=0.1, member_dim=1), (heads, None, labels)),
        (uq.nn.MixtureTargetKL(concentration=20.0, reverse=True, member_dim=1), (heads, labels)),
        (uq.nn.GaussianNLL(beta=0.5, full=True), (a, b, c.detach())),
        (uq.nn.Fisher8Loss(output_dim=1), (a, b, c.detach())),
        (uq.nn.JSDivergence(beta=0.3, temperature=2.0), (a, b)),
        (uq.nn.KLDivergence(temperature=2.0), (a, b)),
        (uq.nn.EvidentialRegressionLoss(reg_weight=0.1), (a, b, c, positive, z[:, 0])),
        (uq.nn.EvidentialRegressionHead(5, 2), (a,)),
        (density, (2 * a.detach(),)),
        (uq.nn.EvidentialHead(5, 4, learn_prior=True), (a,)),
        (uq.nn.MixtureHead(5, 4, 2, activation="relu"), (a,)),
        (uq.methods.ResidualMLP(5, 4), (a,)),
        (uq.methods.ResidualBlock(3).eval(), (logits(2, 3, 2, 2),)),
        (uq.methods.ImageClassifierAdapter(nn.Sequential(nn.Tanh(), nn.Linear(5, 3))), (a.detach(),)),
        (
            liger.LigerJSD(0.3),
            (a.detach().log_softmax(1).requires_grad_(), b.detach().log_softmax(1), labels),
        ),
        (GaussianNLLLoss(full=True), (a, c.detach(), positive)),
        (torch_uncertainty.BetaNLL(0.3), (a, c.detach(), positive)),
        (torch_uncertainty.DECLoss(annealing_step=10), (a, labels, 4)),
        (torch_uncertainty.Entropy(), (z.softmax(2),)),
        (torch_uncertainty.MutualInformation(), (z.softmax(2),)),
    ]


def record_modules(folder):
    torch.manual_seed(0)
    for module, inputs in _modules():
        stored = {"module": module, "inputs": inputs, "results": run_module(module, inputs)}
        _save(stored, folder / f"{type(module).__name__}.pt")


def record_results(folder):
    z, labels, hits = logits(6, 3, 5), np.arange(6) % 3, np.arange(6) % 2 == 0
    results = [
        uq.mixture_uncertainty(z, member_dim=1, return_probs=True),
        uq.uncertainty_decomposition(z, member_dim=1),
        uq.token_scores(z[:, 0], torch.arange(6) % 5, top_k=2),
        uq.gaussian_decomposition(z, z / 2, member_dim=1),
        uq.TopK(*z.log_softmax(-1).topk(2)),
        *(trained(name).predict(batch_for(name, 6)[0]) for name in ("gem", "guide", "fisher8")),
        uq.methods.MethodOutput(z.sum(), {"part": z.mean()}),
        uq.methods.StepReadout(z[0, 0].exp(), z[0, 1].exp()),
        uq.metrics.risk_coverage(z[:, 0, 0], hits),
        uq.metrics.shot_accuracy(labels * hits, labels, [200, 50, 5]),
    ]
    for result in results:
        _save({"result": result, "fields": vars(result)}, folder / f"{type(result).__name__}.pt")


class _Call(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, z):
        return self.call(z)


def record_programs(folder):
    """Exported at one batch size, and run at another."""
    folder.mkdir()
    for name, call in CALLS.items():
        batch_is_dynamic = [{0: torch.export.Dim.DYNAMIC}]
        program = torch.export.export(_Call(call), (logits(6, 3, 5),), dynamic_shapes=batch_is_dynamic)
        for node in program.graph.nodes:
            for names_source_files in ("stack_trace", "from_node"):
                node.meta.pop(names_source_files, None)
        path, inputs = folder / f"{name}.pt2", (logits(4, 3, 5).requires_grad_(),)
        torch.export.save(program, path)
        _save({"inputs": inputs, "results": run_module(call, inputs)}, outputs_file(path))


def main():
    folder = FOLDER / uq.__version__
    folder.mkdir()
    try:
        (folder / "api.json").write_text(json.dumps(api.describe(), indent=1) + "\n")
        record_state_dicts(folder / "state_dicts")
        record_checkpoints(folder / "checkpoints")
        record_methods(folder / "methods")
        record_pretrained(folder / "pretrained")
        record_streams(folder / "streams")
        record_modules(folder / "modules")
        record_results(folder / "results")
        record_programs(folder / "programs")
    except BaseException:
        shutil.rmtree(folder)
        raise


if __name__ == "__main__":
    main()
