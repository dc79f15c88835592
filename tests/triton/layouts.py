"""How much of a tile each thread holds, read from Triton's GPU IR before the slow stages of compilation."""

import math
import re
from ast import literal_eval

# Small tiles are replicated a little and harmlessly: a sum's result, say, is in each thread that took part.
_HARMLESS_ELEMENTS = 16
_HARMLESS_COPIES = 2


class ReplicatedTile(Exception):
    pass


def _held(layout, shape):
    """Elements in one thread."""
    fields = {name: literal_eval(x) for name, x in re.findall(r"(\w+) = (\[[\d\[\], ]*\])", layout)}
    if "register" in fields:
        return 2 ** len(fields["register"])
    axes = zip(shape, fields["sizePerThread"], fields["threadsPerWarp"], fields["warpsPerCTA"], strict=True)
    return math.prod(min(size, max(run, size // (lanes * warps))) for size, run, lanes, warps in axes)


def refuse_replicated_tiles(ir):
    """Raises if a thread holds much more than its share of the kernel's largest tensor."""
    name = re.search(r"tt\.func public @(\w+)", ir)[1]
    threads = math.prod(
        int(re.search(rf'{key}" = (\d+)', ir)[1]) for key in ("num-warps", "threads-per-warp")
    )
    layouts = dict(re.findall(r"^(#\w+) = (#ttg\.(?:blocked|linear)<.*)$", ir, re.MULTILINE))
    tensors = [
        (tuple(map(int, sizes.split("x"))), layouts[alias])
        for sizes, alias in sorted(set(re.findall(r"tensor<([\dx]+)x[^,]+, (#\w+)>", ir)))
    ]
    share = max(math.prod(shape) for shape, _ in tensors) // threads
    for shape, layout in tensors:
        held = _held(layout, shape)
        if held > max(_HARMLESS_ELEMENTS, _HARMLESS_COPIES * share):
            raise ReplicatedTile(f"{name}: each of {threads} threads holds {held} of {shape} in {layout}")
