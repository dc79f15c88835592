"""The benchmark of losses from hidden states compares like with like, and continues an interrupted run."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from bench import lm, lm_plot


@pytest.mark.parametrize("op", ["token_scores", "js_divergence", "kl_divergence"])
def test_the_peers_give_the_same_loss_and_gradients(op):
    batch = lm.Batch.draw((16, 8, 40), "float32", "cpu")

    def results(loss):
        return loss, torch.autograd.grad(loss, batch[:2])

    peers = {name: loss for name, loss in lm.peers(op, "cpu").items() if "compiled" not in name}
    assert "TRL" in peers
    for loss in peers.values():
        assert_close(results(loss(batch)), results(lm._ours(op, batch)), rtol=1e-4, atol=1e-5)


def test_an_interrupted_run_continues_and_fills_the_page(tmp_path, monkeypatch):
    out, page, measured = tmp_path / "lm.json", tmp_path / "page.md", []
    page.write_text("<!-- lm -->\n<!-- end lm -->\n")
    arguments = ["--tiny", "--ops", "evidential_loss", "--out", str(out), "--page", str(page)]
    record = lm._record

    def interrupted(loss, name, *others):
        measured.append(name)
        if len(measured) == 3:
            raise KeyboardInterrupt
        return record(loss, name, *others)

    monkeypatch.setattr(lm, "_record", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lm.main(arguments)
    lm.main(arguments)
    assert measured[:4] == [lm.BARE, lm.OURS, lm.STORED, lm.STORED]
    assert not json.loads(out.read_text())["unfinished"]
    assert "| `evidential_loss` | `LinearLogits` |" in page.read_text()
    assert "failed" not in page.read_text()


def test_the_plot_is_drawn_from_the_committed_results(tmp_path):
    results = json.loads((Path(lm.__file__).parent / "results/lm.json").read_text())
    lm_plot.plot(results, tmp_path / "lm.png")
    assert (tmp_path / "lm.png").read_bytes().startswith(b"\x89PNG")
