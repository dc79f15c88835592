"""The portable kernels, cross-compiled for 64-bit Arm, pass the op tests under qemu.

Python and torch stay on the host, with a `_cpu` module that has no kernels: it sends each call through a
pipe to the Arm program (remote/).
"""

import sys
import sysconfig
from pathlib import Path

from tests.install.environments import program, run
from tools import native_build

REMOTE = Path(__file__).parent / "remote"


def _build_server(folder):
    """Through the package's own build, which must choose the instruction sets and link for Arm too."""
    compiler = [program("aarch64-linux-gnu-g++")]
    native_build.build_cpu(compiler, folder, folder / "_cpu.so")
    command = native_build.host_command(compiler, "-fopenmp", "-static")
    run(*command, REMOTE / "server.cpp", "baseline.o", "-o", "server", cwd=folder)
    return folder / "server"


def _build_client(folder, server_command, output):
    compiler = native_build.find_compiler()
    command = native_build.host_command(compiler, f'-DUQ_SERVER="{server_command}"')
    client = native_build.Unit("client", REMOTE / "client.cpp", command)
    native_build.build([native_build.cpu_module_unit(compiler, "-O0"), client], compiler, folder, output)


def test_the_portable_kernels_on_aarch64(new_environment, source):
    qemu = program("qemu-aarch64")
    environment = new_environment(
        "{}.{}".format(*sys.version_info)
    ).with_torch()  # the client is built for it
    server = _build_server(environment.cache / "aarch64")
    environment.install(source, CXX="")
    extension = environment.site_packages / f"uqkernels/_cpu{sysconfig.get_config_var('EXT_SUFFIX')}"
    _build_client(environment.cache / "client", f"{qemu} {server}", extension)
    # Offsets past 32 bits would send gigabytes through the pipe, and it returns each buffer whole, so
    # interleaved outputs would overwrite each other.
    left_out = "offsets_past_32_bits or buffers_of_any_strides"
    selection = f"(cpu-baseline and not ({left_out})) or (any_number_of_threads and 3)"
    environment.run_op_tests(source, "cpu-baseline", selection)
