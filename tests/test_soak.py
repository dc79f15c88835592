import mmap
import sys

import pytest

from tools import soak

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def test_a_round_of_every_op_and_method_keeps_no_tensor(monkeypatch):
    monkeypatch.setattr(soak, "TURN", 2)
    turns, counts = soak.every_turn(), []
    for _ in range(2):
        for turn in turns:
            turn()
        soak.gc.collect()
        counts.append(soak.live_tensors())
    assert counts[1] <= counts[0]


def test_a_planted_leak_shows(monkeypatch):
    def leak():
        kept.append(mmap.mmap(-1, 4 << 20))
        kept[-1].write(b"x" * (4 << 20))

    kept = []
    monkeypatch.setattr(soak, "live_tensors", int)
    assert soak.soak([leak], steps=4 * soak.TURN) > 4
