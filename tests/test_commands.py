"""The demo, the doctor, and the benchmark's memory meter."""

import re
import sys

import pytest
import torch

from bench import measure
from uqkernels import __main__ as cli
from uqkernels.runtime.backends import native, selection
from uqkernels.runtime.declaration import OPS


def test_the_demo_trains_on_the_simd_kernels(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["demo"]) == 0
    assert (tmp_path / "uqkernels-demo.png").read_bytes().startswith(b"\x89PNG")
    text = capsys.readouterr().out
    assert re.match(r"Backend: cpu \((avx512|avx2|baseline)", text)
    results = re.findall(r"accuracy on digits 0-6: ([\d.]+)%; AUROC of .* 7-9: ([\d.]+)%", text)
    assert len(results) == 3
    assert all(float(accuracy) > 95 and float(auroc) > 85 for accuracy, auroc in results)
    perplexities = re.search(r"reference: (\S+) .* alone: (\S+)\)\n.*: (\S+)", text).groups()
    teacher, by_frequency, student = map(float, perplexities)
    assert max(teacher, student) < 0.9 * by_frequency
    surest, least_sure = map(float, re.search(r"right for ([\d.]+)% .* and ([\d.]+)%", text).groups())
    assert surest > 2 * least_sure
    assert re.search(r"is 153\.00 in float64\n.* gives (?!153\.0).* and uqkernels 153\.00", text)


@pytest.mark.parametrize(("name", "message"), [("figure.txt", "must end in"), ("gone/a.png", "not a folder")])
def test_the_demo_refuses_a_bad_path_before_training(capsys, tmp_path, name, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["demo", "--figure", str(tmp_path / name)])
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out


def test_the_demo_refuses_a_device_that_is_not_there(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["demo", "--device", "cuda:99"])
    assert "--device must be one that torch finds (cpu" in capsys.readouterr().err


def test_the_demo_says_why_it_saved_no_figure(monkeypatch, tmp_path):
    from uqkernels.demo import figure

    monkeypatch.setattr(figure, "PANELS", {})
    assert re.match(
        "not saved: .*No such file", figure.save(tmp_path / "gone" / "a.png", torch.device("cpu"))
    )
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert re.match(
        "not saved: .*pip install matplotlib", figure.save(tmp_path / "a.png", torch.device("cpu"))
    )


def test_the_doctor_checks_what_works_and_explains_what_does_not(capsys, monkeypatch):
    monkeypatch.delitem(selection.FUSED, "triton")  # interpreted, it takes a minute
    assert cli.main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert re.search(rf"cpu +usable .* {len(OPS)} ops are within", text)
    assert torch.cuda.is_available() or re.search(
        r"cuda +(not installed: .*nvcc|installed .* NVIDIA GPU)", text
    )


def test_the_doctor_fails_a_wrong_backend(capsys, monkeypatch):
    prepare = native.CpuBackend.prepare

    def slightly_wrong(self, call):
        launch = prepare(self, call)
        return lambda values: launch([1.01 * x if type(x) is float else x for x in values])

    monkeypatch.setattr(native.CpuBackend, "prepare", slightly_wrong)
    monkeypatch.setattr("uqkernels.runtime.launcher.cache", {})
    monkeypatch.delitem(selection.FUSED, "triton")
    assert cli.main(["doctor"]) == 1
    assert re.search(r"cpu +WRONG", capsys.readouterr().out)


def test_peak_memory_counts_what_is_held_at_once():
    def step():
        torch.empty(3000, dtype=torch.uint8)
        return torch.empty(2000, dtype=torch.uint8), torch.empty(2000, dtype=torch.uint8)

    assert measure.peak_bytes(step, "cpu") == 4000
