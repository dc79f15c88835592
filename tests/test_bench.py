"""Every study of the benchmark runs, and its contenders agree. Nothing here asserts a time."""

import json

import pytest
import torch

from bench import accuracy, report, run, stand_ins, steps, streaming
from tests.compat.compare import needs_torch_uncertainty

QUICK = ["--size", "tiny", "--compiler", "eager", "--rounds", "1", "--burst", "0"]


@pytest.mark.parametrize(
    ("study", "ops", "rows"),
    [
        ("variations", ["entropy", "evidential_loss", "uncertainty_decomposition"], 15),
        ("machine", ["entropy"], 2),
        ("steps", ["entropy"], 8),
        pytest.param("peers", ["entropy"], 6, marks=needs_torch_uncertainty),
    ],
)
def test_a_study_runs_and_is_reported(study, ops, rows, tmp_path):
    threads = torch.get_num_threads()
    run.main([*QUICK, "--studies", study, "--ops", *ops, "--out", str(tmp_path / "results.json")])
    text = report.markdown(json.loads((tmp_path / "results.json").read_text()))
    assert text.count("\n| ") - 2 * text.count("### ") == rows
    assert torch.get_num_threads() == threads


def test_the_streaming_benchmark_fills_its_page(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text("<!-- streaming -->\n<!-- end streaming -->\n")
    monkeypatch.setattr(streaming, "MEMBERS", [((4, 3), -1), ((4, 3), None)])
    streaming.main(["--rounds", "1", "--page", str(page)])
    assert page.read_text().count("| 4×3") == 2


def test_the_textbook_steps_launch_no_kernel(monkeypatch):
    monkeypatch.setattr("uqkernels.runtime.dispatch.launcher_for", None)
    for _, contenders in steps.workloads(shrink=16):
        with stand_ins.installed():
            assert contenders["textbook"][1]().isfinite()
        with pytest.raises(TypeError, match="not callable"):
            contenders["uqkernels"][1]()


@pytest.mark.parametrize("study", accuracy.STUDIES, ids=lambda study: study.name)
def test_the_accuracy_map_shows_stock_float32_failing_where_the_kernels_do_not(study):
    ours, stock = accuracy.errors(study, classes=(10,))
    assert ours.max() < 0.05
    assert stock.max() > 1
