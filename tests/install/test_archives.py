"""The sdist and the wheel hold what they must, and nothing else."""

import platform
import shutil
import tarfile
import zipfile

from tests.install.environments import files_of, manylinux_wheel

SYMLINK = "uqkernels/triton_kernels"


def _under(source, *prefixes):
    return {name for name in files_of(source) if name.startswith(prefixes)} - {SYMLINK}


def _package(source):
    return _under(source, "uqkernels/") | {f"uqkernels/{name}" for name in _under(source, "triton_kernels/")}


def _packed(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name and name[-1] != "/"}


def test_the_sdist_holds_what_a_build_needs(sdist, source):
    with tarfile.open(sdist) as archive:
        packed = {member.name.partition("/")[2] for member in archive if not member.isdir()}
    generated = {"PKG-INFO", "setup.cfg", *(name for name in packed if ".egg-info/" in name)}
    build = ("setup.py", "pyproject.toml", "MANIFEST.in", "tools/__init__.py", "tools/native_build.py")
    wanted = _under(source, *build, "README", "LICENSE", "csrc/", "triton_kernels/", "uqkernels/")
    assert packed - generated == wanted


def test_the_wheel_holds_the_package_and_its_extensions(source):
    wheel = manylinux_wheel("3.11")
    extensions = {f"uqkernels/_{x}.cpython-311-{platform.machine()}-linux-gnu.so" for x in ("cpu", "cuda")}
    assert _packed(wheel) == _package(source) | extensions
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (archive.read(name) for name in archive.namelist() if name.endswith("/METADATA"))
    required = [line for line in metadata.decode().splitlines() if line.startswith("Requires-Dist")]
    assert [line.split()[1] for line in required if "extra ==" not in line] == ["torch>=2.11", "numpy"]


def test_a_wheel_packs_no_litter_and_nothing_left_by_an_earlier_build(new_environment, source):
    builder = new_environment()
    checkout = shutil.copytree(source, builder.folder / "checkout", symlinks=True)
    (checkout / "uqkernels/since_removed.py").touch()
    for _ in range(2):
        builder.pip("wheel", "--no-deps", checkout, CXX="")
        (wheel,) = builder.folder.glob("*.whl")
        assert _packed(wheel) == _package(checkout)
        (checkout / "uqkernels/since_removed.py").unlink(missing_ok=True)
