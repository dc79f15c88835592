"""Building an extension with AddressSanitizer and UBSan, and running Python with it."""

import os
import subprocess

from tools import native_build

FLAGS = (
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-g1",
    # Optimising the inlined checks would take most of the build's time.
    "-Og",
    "--param=asan-instrumentation-with-call-threshold=0",
)


def environment():
    runtimes = [
        subprocess.check_output(
            [*native_build.find_compiler(), f"-print-file-name={name}"], text=True
        ).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = "detect_leaks=0:malloc_context_size=0"  # Python never frees its modules
    return os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options}
