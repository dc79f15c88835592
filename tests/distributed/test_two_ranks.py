"""Starts two gloo ranks on loopback, once, and has both run the ranks_*.py files beside this one.

To pick among those tests, run the same command with pytest's -k.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
TORCHRUN = "torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"


def test_two_ranks():
    launcher = [sys.executable, "-m", *TORCHRUN.split(), "--local-addr=127.0.0.1"]
    tests = ["-m", "pytest", "-qx", "-p", "no:cacheprovider", *sorted(HERE.glob("ranks_*.py"))]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [*launcher, *tests], cwd=HERE.parents[1], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall(r"\d+ passed", result.stdout)) == 2
