"""Every release's checkpoints load whole, give the outputs that they gave then, and resume.

`python -m tests.methods.test_checkpoints` adds this version's folder. An existing one is never rewritten:
a change of format converts old files on load (see `Method.FORMAT_VERSION`).
"""

import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import uqkernels
from tests.support.methods import NAMES, batch_for, every_method, fixed_draws, make, trained

FOLDER = Path(__file__).parent / "checkpoints"
every_release = pytest.mark.parametrize("release", sorted(FOLDER.glob("*")), ids=lambda path: path.name)


def outputs_of(model, batch):
    with fixed_draws(), torch.no_grad():
        output = model.eval()(*batch)
    return {"predict": vars(model.predict(batch[0])), "loss": {"loss": output.loss, **output.parts}}


def test_the_first_release_is_covered():
    assert all((FOLDER / "0.1.0" / f"{name}.pt").exists() for name in NAMES)


@every_release
@every_method
def test_the_state_dict_loads_whole_and_gives_its_outputs(release, name):
    model, state = make(name, seed=1), torch.load(release / f"{name}.pt", weights_only=True)["model"]
    model.load_state_dict(state, strict=True)
    expected = torch.load(release / f"{name}_outputs.pt", weights_only=True)
    found = outputs_of(model, expected.pop("batch"))
    for kind, values in expected.items():  # later versions may add fields
        assert_close({key: found[kind][key] for key in values}, values, rtol=1e-4, atol=1e-5)


@every_release
@every_method
def test_fit_resumes_the_run(release, name, tmp_path):
    path = shutil.copy(release / f"{name}.pt", tmp_path)
    stored = torch.load(path, weights_only=True)["history"]
    batches = [batch_for(name)] * 2
    history = uqkernels.fit(make(name, seed=1), batches, batches, epochs=9, checkpoint=path, progress=False)
    assert history[:-1] == stored


if __name__ == "__main__":
    folder = FOLDER / uqkernels.__version__
    folder.mkdir(parents=True)
    for name in NAMES:
        model, batch = trained(name, epochs=8, checkpoint=folder / f"{name}.pt"), batch_for(name, 6, seed=9)
        torch.save({"batch": batch, **outputs_of(model, batch)}, folder / f"{name}_outputs.pt")
