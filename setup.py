"""Builds uqkernels._cpu if there is a C++ compiler, and uqkernels._cuda if there is nvcc too.

UQKERNELS_CUDA=0 skips CUDA. UQKERNELS_STRICT_BUILD=1 makes a missing C++ compiler an error.
A compiler that is present and fails is always an error.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).parent))
from tools import native_build

COMPILER = native_build.find_compiler()
NVCC = native_build.find_nvcc() if os.environ.get("UQKERNELS_CUDA") != "0" else None
WAYS_OUT = {
    "cpu": "Set CXX to another compiler, or to nothing to install only the slow reference.",
    "cuda": "Set CUDA_HOME to another toolkit, or UQKERNELS_CUDA=0 to leave the GPU to Triton.",
}

if COMPILER is None and os.environ.get("UQKERNELS_STRICT_BUILD") == "1":
    sys.exit("UQKERNELS_STRICT_BUILD is set, but there is no C++ compiler (GCC or Clang)")


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        assert COMPILER is not None
        name = extension.name.rpartition("_")[2]
        folder, output = native_build.ROOT / "build" / name, Path(self.get_ext_fullpath(extension.name))
        try:
            if name == "cpu":
                native_build.build_cpu(COMPILER, folder, output)
            elif NVCC is not None:
                native_build.build_cuda(COMPILER, NVCC, folder, output)
        except (subprocess.CalledProcessError, FileNotFoundError, ValueError) as error:
            raise CompileError(f"{extension.name} did not build: {error}\n{WAYS_OUT[name]}") from error


names = [] if COMPILER is None else ["cpu", "cuda"] if NVCC else ["cpu"]
# Another project owns the top-level name triton_kernels.
TRITON = "uqkernels.triton_kernels"
# A wheel would otherwise also get what earlier builds left in build/lib*, such as an outdated _cuda.
staging = tempfile.TemporaryDirectory()
setup(
    packages=[*find_packages(include=["uqkernels*"], exclude=[TRITON]), TRITON],
    package_dir={"uqkernels": "uqkernels", TRITON: "triton_kernels"},
    package_data={"uqkernels": ["py.typed"]},
    include_package_data=False,
    ext_modules=[Extension(f"uqkernels._{name}", sources=[]) for name in names],
    cmdclass={"build_ext": NinjaBuild},
    options={"build": {"build_base": staging.name}} if "bdist_wheel" in sys.argv else {},
)
staging.cleanup()
