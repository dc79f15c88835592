"""Starts four gloo ranks, once, for the tests of DTensors in sharded/.

To pick among those, run `python -m tests.distributed.sharded` with pytest's arguments.
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_four_ranks():
    assert re.search(
        r"^\d+ passed(, \d+ warnings?)? in ", run_python("-m", "tests.distributed.sharded"), re.M
    )


def test_plain_calls_do_not_import_dtensor():
    call = "uq.token_scores(uq.LinearLogits(torch.ones(2, 3), torch.ones(4, 3))[:, :3])"
    loaded = "[name for name in sys.modules if name.startswith('torch.distributed.tensor')]"
    assert run_python("-c", f"import sys, torch, uqkernels as uq; {call}; print({loaded})") == "[]\n"
