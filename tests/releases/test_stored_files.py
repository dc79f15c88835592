"""What a release saved still loads, and gives the outputs and gradients that it gave then."""

import io
import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close

import uqkernels as uq
from tests.releases.stored import (
    FOLDER,
    RELEASES,
    STOPPED_AFTER,
    api_of,
    assert_reproduces,
    every_file,
    outputs_file,
    run_method,
    run_module,
)
from tests.support.methods import batch_for, fixed_draws, make, refine


@every_file("state_dicts/*.pt")
def test_a_state_dict_loads_whole(path):
    model, stored = make(path.stem, seed=1), torch.load(outputs_file(path))
    model.load_state_dict(torch.load(path)["model"], strict=True)
    assert_reproduces(run_method(model, stored.pop("batch")), stored)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@every_file("state_dicts/*.pt")
def test_a_state_dict_in_a_distributed_checkpoint_loads_whole(path, tmp_path):
    """That format fills the entries that the model has now, so it must be told that some are newer."""
    model, stored = make(path.stem, seed=1), torch.load(outputs_file(path))
    dcp.save(torch.load(path)["model"], checkpoint_id=tmp_path)
    state = model.state_dict()
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    model.load_state_dict(state)
    assert_reproduces(run_method(model, stored.pop("batch")), stored)


@every_file("state_dicts/*.pt")
def test_fit_extends_a_finished_run(path, tmp_path):
    model, copy = make(path.stem, seed=1), shutil.copy(path, tmp_path)
    batches = [batch_for(path.stem, seed=seed) for seed in range(3)]
    history = uq.fit(model, batches[:2], batches[2:], epochs=9, checkpoint=copy, progress=False)
    assert history[:-1] == torch.load(path)["history"]


@every_file("checkpoints/*.pt")
def test_fit_finishes_an_interrupted_run_as_the_release_would_have(path, tmp_path):
    model, stored, resumed = make(path.stem, seed=1), torch.load(outputs_file(path)), []
    copy = shutil.copy(path, tmp_path)
    with fixed_draws():
        uq.fit(model, **stored["arguments"], checkpoint=copy, progress=False, on_epoch_end=resumed.append)
    prediction = vars(model.predict(stored["arguments"]["val_loader"][0][0]))
    assert len(resumed) == len(stored["history"][STOPPED_AFTER:]) > 0
    assert_reproduces(dict(enumerate(resumed)), dict(enumerate(stored["history"][STOPPED_AFTER:])))
    assert_reproduces({"predict": prediction}, {"predict": stored["predict"]})


@every_file("methods/*.pt")
def test_a_pickled_method_predicts_and_trains(path):
    stored = torch.load(path, weights_only=False)
    assert_reproduces(run_method(stored["model"], stored["batch"]), stored["results"])
    batches = [batch_for(path.stem)] * 2
    assert np.isfinite(uq.fit(stored["model"], batches, batches, epochs=1, progress=False)[0]["val_loss"])


@every_file("pretrained/*")
def test_a_pretrained_folder_loads_whole(path):
    other, stored = make(path.name, seed=1), torch.load(outputs_file(path))
    backbone = () if path.name == "etn" else (other.backbone,)
    options = {"refine": refine} if path.name == "guide" else {}
    model, batch = type(other).from_pretrained(path, *backbone, **options), stored.pop("batch")
    rejected = {"rows": model.rejects(model.predict(batch[0]))}
    assert_reproduces({"rejected": rejected, **run_method(model, batch)}, stored)


@every_file("streams/*.pt")
def test_a_saved_stream_goes_on(path):
    stored = torch.load(outputs_file(path))
    stream = uq.StreamingDecomposition(**stored.pop("options"))
    stream.load_state_dict(torch.load(path))
    stream.update(stored.pop("last"))
    assert_reproduces({"result": stream.compute()}, stored)


@every_file("modules/*.pt")
def test_a_pickled_module_runs(path):
    stored = torch.load(path, weights_only=False)
    assert_reproduces(run_module(stored["module"], stored["inputs"]), stored["results"])


@pytest.mark.parametrize(("name", "classes"), [("EvidentialHead", 4), ("EvidentialLoss", 5)])
def test_a_pickled_module_takes_a_setting_that_is_newer(name, classes):
    module = torch.load(RELEASES[0] / "modules" / f"{name}.pt", weights_only=False)["module"]
    assert module.center is False
    module.center = True
    loss, z, target = getattr(module, "loss", module), torch.eye(3, classes), torch.arange(3)
    assert_close(loss(z - 80, target), loss(z, target))


def test_old_module_paths_are_found_before_the_package_has_been_imported():
    moved = api_of(RELEASES[0])["modules"]["uqkernels"]["use_backend"]["pickle"].encode()
    model = str(RELEASES[0] / "methods" / "gem.pt")
    code = f"import pickle, torch; pickle.loads({moved}); torch.load({model!r}, weights_only=False)"
    subprocess.run([sys.executable, "-c", code], cwd=FOLDER.parents[1], check=True)


@every_file("results/*.pt")
def test_a_pickled_result_keeps_its_class_and_fields(path):
    stored = torch.load(path, weights_only=False)
    assert type(stored["result"]) in [
        getattr(module, path.stem, None) for module in (uq, uq.methods, uq.metrics)
    ]
    assert_close({name: getattr(stored["result"], name) for name in stored["fields"]}, stored["fields"])


@every_file("programs/*.pt2")
def test_an_exported_program_runs(path):
    if torch.__version__ < (exporter := api_of(path.parents[1])["torch"]):
        pytest.skip(f"torch does not promise to read what a later one ({exporter}) exported")
    program, stored = torch.export.load(path), torch.load(outputs_file(path))
    assert "torch.ops.uqkernels" in str(program.graph)
    assert_reproduces(run_module(program.module(), stored["inputs"]), stored["results"])


def local_paths_in(data):
    """Source files and absolute paths that are named in `data`, or in any archive inside it."""
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts = [part for name in archive.namelist() for part in (name.encode(), archive.read(name))]
        return [path for part in parts for path in local_paths_in(part)]
    return re.findall(rb"[\w./-]*\w\.py\b|(?<![\w.])/(?:[a-zA-Z][\w.-]{2,}/){2,}|site-packages", data)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_no_file_holds_a_local_path(release):
    found = {path.name: local_paths_in(path.read_bytes()) for path in release.rglob("*.*")}
    assert len(found) > 50
    assert not any(found.values()), found


def test_the_search_finds_the_paths_that_export_leaves():
    file = io.BytesIO()
    torch.export.save(torch.export.export(uq.nn.DirichletKL(), (torch.ones(2, 3),)), file)
    assert any(path.endswith(b"evidential.py") for path in local_paths_in(file.getvalue()))
