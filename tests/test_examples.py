"""Each example runs, and prints what it is meant to show."""

import math
import re
import runpy
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch.distributions import Categorical
from torch.testing import assert_close


def run(example):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / example))


def test_segmentation(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = run("segmentation.py")
    names["plt"].close(names["figure"])
    printed = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    (accuracy, on_errors, on_unseen), with_density = printed[:3], printed[3:]
    assert with_density[0] == accuracy > 0.97
    assert min(on_errors, with_density[1]) > 0.9
    assert on_unseen < 0.5 < 0.95 < with_density[2]
    assert (tmp_path / "segmentation.png").stat().st_size > 10_000


def test_token_uncertainty(capsys):
    names = run("token_uncertainty.py")
    rows = [line.rsplit(maxsplit=3) for line in capsys.readouterr().out.splitlines()[1:]]
    printed = torch.tensor([[float(number) for number in row[1:]] for row in rows])
    p, q = (Categorical(logits=names[model].double()) for model in ("small", "large"))
    jsd = Categorical((p.probs + q.probs) / 2).entropy() - (p.entropy() + q.entropy()) / 2
    assert_close(printed, torch.stack([p.entropy(), q.entropy(), jsd], 1).float(), rtol=0, atol=1e-3)
    assert 0 < jsd.mean() < math.log(2) / 4
    assert printed[[row[0] for row in rows].index("'el'")].max() < 0.1  # after "Eiff", both are sure


def test_distillation_has_trls_losses_and_those_of_one_large_batch():
    names = run("distillation.py")
    distil = partial(names["distil"], steps=2, length=6)
    ours, _ = distil(names["our_jsd"], batch_size=1, accumulation=2)
    trls, _ = distil(names["trl_jsd"], batch_size=2, accumulation=1)
    assert_close(ours, trls, rtol=1e-3, atol=0)
    assert 0 < ours[1] < ours[0] < math.log(2)


def test_fine_tuning_with_centred_logits_learns():
    names = run("fine_tuning.py")
    before, after = names["fine_tune"](names["LOSSES"]["evidential, centred"], steps=2, length=16)
    assert after < before - 0.02


def test_flagged_tokens(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    plt.close(run("flagged_tokens.py")["figure"])
    known, unknown = capsys.readouterr().out.splitlines()
    assert known.endswith("| States.")
    assert "[" in unknown
    assert (tmp_path / "flagged_tokens.png").stat().st_size > 10_000


def test_mc_dropout():
    results = run("mc_dropout.py")["results"]
    known, blended, unseen = (results[name] for name in ("known", "blended", "unseen"))
    assert 0 < 4 * known.epistemic.mean() < unseen.epistemic.mean()
    assert 0 < 4 * known.aleatoric.mean() < blended.aleatoric.mean()


def test_augmenting_a_volume_takes_the_same_memory_for_4_members_and_40():
    names = run("volume_augmentation.py")
    torch.manual_seed(0)
    model, (volume, _) = names["trained_unet"](steps=1), names["scan"](32)

    def measured(way, count):
        torch.manual_seed(0)
        return names["with_peak_megabytes"](names[way], names["members"](model, volume, count))

    (few, few_peak), (_, many_peak) = measured("streamed", 4), measured("streamed", 40)
    assert 0 < many_peak == few_peak < 40 * few.probs.nbytes / 1e6
    assert_close(dict(few), dict(measured("stacked", 4)[0]))


def test_guide_example():
    result = run("guide.py")
    assert result["report"].overall > 0.8
    assert result["on_errors"] > result["elsewhere"]


def test_fisher8_example(capsys):
    run("fisher8.py")
    error, coverage = map(float, re.findall(r"(?:RMSE|coverage) ([\d.]+)", capsys.readouterr().out))
    assert error < 65
    assert coverage > 85


def printed_numbers(example, capsys):
    run(example)
    return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]


def test_the_gem_example(capsys):
    accuracy, auroc = printed_numbers("gem.py", capsys)
    assert accuracy > 0.95
    assert auroc > 0.9


def test_the_etn_example(capsys):
    frozen_nll, etn_nll = printed_numbers("etn.py", capsys)
    assert etn_nll < frozen_nll
