"""Clean virtual environments, and a copy of the repository to install into them."""

import os
import shutil
import subprocess
import sys

import pytest

from tools.native_build import ROOT
from tools.wheel import find_python, wheels_for

OLDEST_TORCH, NEWEST_TORCH = "2.11", "2.16"
# The extensions do not link torch, so each Python gets one release. The newest has no build for Python 3.10.
TORCH_OF = {"3.10": OLDEST_TORCH, "3.11": NEWEST_TORCH, "3.12": OLDEST_TORCH, "3.13": NEWEST_TORCH}

_NOT_INHERITED = ("UQKERNELS_", "PYTHON", "PYTEST_", "TRITON_", "TORCH_", "CXX", "VIRTUAL_ENV")


def run(*command, cwd, **variables):
    """Returns the output and errors together; fails the test with them unless the command succeeds."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    environment = inherited | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print("$", *command, f"\n{done.stdout[-20_000:]}")
    assert done.returncode == 0, f"exit status {done.returncode}; the output is below"
    return done.stdout


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def manylinux_wheel(python):
    """The one that `make wheel` built."""
    find_python(python) or pytest.skip(f"needs Python {python}")
    (wheel,) = wheels_for(python) or pytest.skip(f"make wheel built none for Python {python}")
    return wheel


def files_of(repository):
    """What `git add .` would leave tracked."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=repository, text=True).split("\0")
    return {name for name in names if name and os.path.lexists(repository / name)}


def copy_repository(folder):
    """A new repository whose one commit is the working tree, uncommitted changes included."""
    for name in files_of(ROOT):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy the working tree"]):
        run(*git, *arguments, cwd=folder)
    return folder


class Environment:
    """A new virtual environment. Its commands run in a folder that holds no copy of the package."""

    def __init__(self, folder, cache, python="3.11"):
        self.folder, self.cache, self.torch = folder, cache, TORCH_OF[python]
        self.executable, self.variables = folder / "venv/bin/python", {}
        interpreter = find_python(python) or pytest.skip(f"needs Python {python}")
        run(interpreter, "-m", "venv", "--without-pip", "venv", cwd=folder)
        (self.site_packages,) = folder.glob("venv/lib/python*/site-packages")

    def python(self, *arguments, **variables):
        return run(self.executable, *arguments, cwd=self.folder, **self.variables | variables)

    def without_a_compiler(self):
        self.variables["PATH"] = self.executable.parent
        return self

    def pip(self, *arguments, compiler="c++", **variables):
        """Builds are isolated, and pip caches no wheel. With ccache, routes share equal object files."""
        if shutil.which("ccache"):
            compiler = f"ccache {compiler}"
        settings = {} if "PATH" in self.variables else {"CXX": compiler}
        settings |= {"CCACHE_DIR": self.cache / "ccache", "CCACHE_BASEDIR": self.folder.parent}
        settings |= {"TMPDIR": self.folder, "PIP_NO_CACHE_DIR": 1}
        pip = [sys.executable, "-m", "pip", "--python", self.executable]
        return run(*pip, *arguments, cwd=self.folder, **self.variables | settings | variables)

    def install(self, *package, **options):
        """With pip, as a user would, but alone: pip's own settings might make it replace torch."""
        return self.pip("install", "--no-deps", *package, **options)

    def _uv_install(self, *arguments):
        """uv links files from its cache, so the environments share them, the CUDA libraries included."""
        uv = [sys.executable, "-m", "uv", "--no-python-downloads", "--cache-dir", self.cache / "uv"]
        run(*uv, "pip", "install", "--python", self.executable, *arguments, cwd=self.folder)

    def add(self, *requirements):
        """With all that they need but torch."""
        (self.folder / "excluded.txt").write_text("torch\n")
        self._uv_install("--excludes", "excluded.txt", *requirements)

    def with_torch(self):
        """Environments share one folder of torch and its own requirements, and with that its bytecode."""
        shared = self.cache / f"torch{self.torch}-{self.site_packages.parent.name}"
        if not shared.exists():
            self._uv_install("--target", "download", f"torch=={self.torch}.*")
            shutil.move(self.folder / "download", shared)
        (self.site_packages / "shared-torch.pth").write_text(f"{shared}\n")
        self.add("numpy")
        return self

    def doctor(self, home=None):
        """Its report, once that has shown the installed package at work beside the torch asked for."""
        report = self.python("-m", "uqkernels", "doctor")
        assert f", torch {self.torch}." in report
        assert f"imported from {home or self.site_packages}/uqkernels\n" in report
        return report

    def run_op_tests(self, source, backends, selection, examples=4):
        """The tests themselves fail unless the backend that they name launches a kernel."""
        self.doctor()
        self.add("hypothesis", "mpmath", "pytest", "safetensors")
        for name in ("tests", "tools"):
            shutil.copytree(source / name, self.folder / name, dirs_exist_ok=True)
        shutil.copy(source / "pyproject.toml", self.folder)  # for pytest's settings
        settings = {"UQKERNELS_TEST_BACKENDS": backends, "HYPOTHESIS_EXAMPLES": examples}
        self.python(
            "-m", "pytest", "-q", "--tb=short", "tests/ops", "tests/runtime", "-k", selection, **settings
        )
