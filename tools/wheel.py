"""Builds manylinux wheels with the CPU kernels and the CUDA code: `python -m tools.wheel --help`.

The kernels' objects in build/ serve every Python, so each wheel compiles only the two bindings.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tools import native_build

PYTHONS = ("3.10", "3.11", "3.12", "3.13")
DIST = native_build.ROOT / "dist"
# Torch brings and loads this. A copy of our own would be a second pool of threads that spin against torch's.
OPENMP = "libgomp.so.1"


def find_python(version: str) -> str | None:
    """On the PATH, or else among pyenv's, whose shims refuse a version that is not selected."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    for python in [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]:
        if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return str(python)
    return None


def wheels_for(version: str) -> list[Path]:
    return sorted(DIST.glob(f"uqkernels-*-cp{version.replace('.', '')}-*.whl"))


def build_wheel(python: str, toolchain: Path | None) -> None:
    # The isolated build has a ninja of its own, and another version would discard the log and start over.
    variables = os.environ | {"NINJA": native_build.find_ninja(), "UQKERNELS_STRICT_BUILD": "1"}
    repair = [sys.executable, "-m", "auditwheel", "repair", "--exclude", OPENMP, "--wheel-dir", str(DIST)]
    if toolchain:
        variables["UQKERNELS_BINDING_CXX"] = str(toolchain.resolve() / "bin/x86_64-conda-linux-gnu-g++")
        repair += ["--plat", "manylinux_2_28_x86_64", "--only-plat"]
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "--python", python, "wheel", "--no-deps", "--wheel-dir", folder]
        subprocess.run([*pip, native_build.ROOT], env=variables, check=True)
        with_patchelf = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        subprocess.run(
            [*repair, *Path(folder).iterdir()], env=variables | {"PATH": with_patchelf}, check=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python", nargs="+", help="versions, such as 3.12; by default all that are installed"
    )
    parser.add_argument("--toolchain", type=Path, help="a conda environment with GCC 10 and glibc 2.28")
    options = parser.parse_args()
    if native_build.find_nvcc() is None and os.environ.get("UQKERNELS_CUDA") != "0":
        parser.error("the CUDA code needs nvcc; set UQKERNELS_CUDA=0 for wheels without it")
    for version in options.python or filter(find_python, PYTHONS):
        python = find_python(version) or parser.error(f"found no Python {version}")
        for outdated in wheels_for(version):
            outdated.unlink()
        build_wheel(python, options.toolchain)
    print(*sorted(DIST.glob("*.whl")), sep="\n")


if __name__ == "__main__":
    main()
