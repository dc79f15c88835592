"""Compiles the extensions with ninja. They need pybind11's headers and nothing from torch."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
CSRC = ROOT / "csrc"
DEFAULT_ARCHITECTURES = (75, 80, 90, 100, 120)

_COMMON = ["-std=c++17", "-O2", f"-I{CSRC}"]
# GCC 12 warns about its own AVX-512 headers.
_HOST = ["-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-Wall", "-Wextra", "-Wno-uninitialized"]
# The kernels are vectorised by hand, and GCC keeps their packs in registers only if it inlines early.
_GCC_KERNELS = ["-fno-tree-vectorize", "--param=early-inlining-insns=5000"]
# Division and square roots without their slow paths, which are subroutines.
_DEVICE = ["-ftz=true", "-prec-div=false", "-prec-sqrt=false", "--expt-relaxed-constexpr"]
_X86_SETS = {
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
}


class Unit(NamedTuple):
    """One object file: its name, its source, and the compiler with its flags."""

    name: str
    source: Path
    command: list[str]


def find_compiler() -> list[str] | None:
    """GCC or Clang: the kernels use their vector extensions."""
    candidates = [os.environ["CXX"]] if "CXX" in os.environ else ["c++", "g++", "clang++"]
    for command in map(shlex.split, candidates):
        if sys.platform != "win32" and command and shutil.which(command[0]):
            return command
    return None


def find_nvcc() -> str | None:
    """As in torch, a toolkit that CUDA_HOME names is the only one considered."""
    if sys.platform != "linux":
        return None
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=f"{home}/bin")
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def find_ninja() -> str:
    beside_python = shutil.which("ninja", path=sysconfig.get_path("scripts"))
    return os.environ.get("NINJA") or shutil.which("ninja") or beside_python or "ninja"


def binding_compiler(compiler: list[str]) -> list[str]:
    """For each module.cpp and the link, which alone decide what glibc and libstdc++ an extension needs.

    So an old toolchain can make a wheel portable, while the kernels keep a new compiler and their objects.
    """
    return shlex.split(os.environ.get("UQKERNELS_BINDING_CXX", "")) or compiler


def host_command(compiler: list[str], *flags: str) -> list[str]:
    return [*compiler, *_COMMON, *_HOST, *flags, *shlex.split(os.environ.get("CXXFLAGS", ""))]


def python_includes() -> list[str]:
    import pybind11

    headers = sysconfig.get_paths()["include"]
    # Otherwise this shows only in the last file to be compiled, minutes into the build.
    if not Path(headers, "Python.h").exists():
        raise FileNotFoundError(f"{headers} has no Python.h; on Debian and Ubuntu, install python3-dev")
    return ["-isystem", pybind11.get_include(), "-isystem", headers]


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _openmp_flags(compiler: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        probe = subprocess.run(
            [*compiler, "-fopenmp", "-x", "c++", "-", "-o", f"{folder}/probe"],
            input=b"#include <omp.h>\nint main() { return omp_get_thread_num(); }",
            capture_output=True,
        )
    # On macOS a second OpenMP runtime beside torch's own aborts the process.
    return ["-fopenmp"] if probe.returncode == 0 and sys.platform != "darwin" else ["-Wno-unknown-pragmas"]


def cpu_kernel_units(compiler: list[str], *flags: str) -> list[Unit]:
    machine = platform.machine() if sys.platform == "darwin" else _output(*compiler, "-dumpmachine")
    sets = {**(_X86_SETS if machine.startswith("x86_64") else {}), "baseline": []}
    source = CSRC / "cpu" / "launch.cpp"
    if "clang" not in _output(*compiler, "--version"):
        flags = (*_GCC_KERNELS, *flags)
    return [
        Unit(name, source, host_command(compiler, *flags, *isa, f"-DUQ_LAUNCH=launch_{name}"))
        for name, isa in sets.items()
    ]


def cpu_module_unit(compiler: list[str], *flags: str) -> Unit:
    return Unit("module", CSRC / "cpu" / "module.cpp", host_command(compiler, *flags, *python_includes()))


def build_cpu(compiler: list[str], folder: Path, output: Path, *flags: str) -> None:
    flags, binding = (*_openmp_flags(compiler), *flags), binding_compiler(compiler)
    units = [*cpu_kernel_units(compiler, *flags), cpu_module_unit(binding, *flags)]
    build(units, [*binding, *flags], folder, output)


def architecture_flags(nvcc: str, wanted: str | None) -> list[str]:
    """`wanted` has the syntax of TORCH_CUDA_ARCH_LIST, such as "8.0;9.0+PTX"."""
    known = [int(n) for n in re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch"))]
    real, virtual = [n for n in DEFAULT_ARCHITECTURES if n in known], [80]
    if wanted:
        real, virtual = [], []
        for entry in wanted.replace(";", " ").split():
            match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
            if not match or int(match[1] + match[2]) not in known:
                versions = ", ".join(f"{n // 10}.{n % 10}" for n in sorted(known))
                raise ValueError(f"TORCH_CUDA_ARCH_LIST has {entry!r}, but {nvcc} builds for {versions}")
            real.append(int(match[1] + match[2]))
            virtual += real[-1:] if match[3] else []
    # The source uses nothing newer than sm_80, so one front-end pass serves all the cards from there up.
    codes: dict[int, list[str]] = {}
    for number in sorted(set(real)):
        codes.setdefault(min(number, 80), []).append(f"sm_{number}")
    for base in {min(number, 80) for number in virtual}:
        codes[base].append(f"compute_{base}")
    return [f"-gencode=arch=compute_{base},code=[{','.join(names)}]" for base, names in codes.items()]


def device_command(nvcc: str, *flags: str) -> list[str]:
    return [nvcc, *_COMMON, *_DEVICE, *flags]


def cuda_units(command: list[str], csrc: Path = CSRC, binding: list[str] | None = None) -> list[Unit]:
    """The kernels are compiled in parts, so that they build in parallel. `binding` compiles module.cpp."""
    parts = [
        Unit(
            f"{access}_{direction}",
            csrc / "cuda" / "kernels.cu",
            [*command, f"-DUQ_ACCESS=k{access}", f"-DUQ_BACKWARD={backward}"],
        )
        for access in ("Packed8", "Strided4", "Float4", "UnalignedRows", "Planes", "AlignedRows")
        for backward, direction in enumerate(("forward", "backward"))
    ]
    module = Unit("module", csrc / "cuda" / "module.cpp", [*(binding or command), *python_includes()])
    return [*parts, Unit("total", csrc / "cuda" / "total.cu", command), module]


def build_cuda(compiler: list[str], nvcc: str, folder: Path, output: Path) -> None:
    architectures = architecture_flags(nvcc, os.environ.get("TORCH_CUDA_ARCH_LIST"))
    # nvcc takes a bare program, and CXX may be something like "ccache g++ -pthread".
    kernels, binding = (
        ["-ccbin", [*takewhile(lambda word: not word.startswith("-"), host)][-1], *architectures]
        for host in (compiler, binding_compiler(compiler))
    )
    flags = ["-Xcompiler=-fPIC,-fvisibility=hidden", "-Xfatbin=-compress-all"]
    units = cuda_units(device_command(nvcc, *kernels, *flags), binding=device_command(nvcc, *binding, *flags))
    # The static runtime lets the module load where there is no driver, and beside any torch.
    build(units, [nvcc, *binding, "-cudart=static", "-Xlinker=--exclude-libs=ALL"], folder, output)


def build(units: Sequence[Unit], link: list[str], folder: Path, output: Path) -> None:
    """Compiles what has changed, in parallel, and links it into the shared library `output`."""

    def escaped(text: object) -> str:
        return re.sub(r"([$ :])", r"$\1", str(text))

    if sys.platform == "darwin":
        link = [*link, "-undefined", "dynamic_lookup"]
    lines = [
        "rule compile\n  command = $flags -MD -MF $out.d -c $in -o $out\n  depfile = $out.d\n  deps = gcc",
        "  description = compile $out",
        "rule link\n  command = $flags -shared $in -o $out\n  description = link",
        f"build library.so: link {' '.join(f'{unit.name}.o' for unit in units)}",
        f"  flags = {escaped(shlex.join(link))}",
    ]
    for unit in units:
        lines.append(f"build {unit.name}.o: compile {escaped(unit.source)}")
        lines.append(f"  flags = {escaped(shlex.join(unit.command))}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count())
    subprocess.run([find_ninja(), "-C", str(folder), "-j", jobs], check=True)
    # Replaced, not overwritten: a running process may have the old library mapped.
    output.parent.mkdir(parents=True, exist_ok=True)
    Path(shutil.copy2(folder / "library.so", output.with_suffix(".new"))).replace(output)
