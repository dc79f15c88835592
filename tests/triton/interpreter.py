"""Triton's interpreter, made stricter about memory and as careless with arithmetic as a GPU may be."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from triton.language import core
from triton.runtime import interpreter

from uqkernels.triton_kernels import launch

builder = interpreter.interpreter_builder

# An operation costs the interpreter about the same whatever its size, so long loops get larger tiles.
_MOST_STEPS = 2


def _tensors(arguments):
    if isinstance(arguments, torch.Tensor):
        yield arguments
    elif isinstance(arguments, tuple):
        for argument in arguments:
            yield from _tensors(argument)


class _Memory:
    """The address ranges of some tensors."""

    def __init__(self, arguments):
        self.ranges = [
            (x.data_ptr(), x.data_ptr() + x.element_size() * int(np.dot(np.array(x.shape) - 1, x.stride())))
            for x in _tensors(arguments)
        ]

    def check(self, pointers, mask, what):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(first <= low and high <= last for first, last in self.ranges), f"{what} out of bounds"


@contextmanager
def checked_memory():
    """Every load must stay inside one argument, and every store inside one that the pass may write."""
    run, load, store = (
        interpreter.GridExecutor.__call__,
        builder.create_masked_load,
        builder.create_masked_store,
    )
    memory = {}

    def checked_run(executor, *arguments, **options):
        backward = executor.fn.__name__.endswith("_backward")
        memory["read"] = _Memory(arguments)
        memory["write"] = _Memory(arguments[2] if backward else arguments[1:] or arguments)
        return run(executor, *arguments, **options)

    def checked_load(pointers, mask, *rest):
        memory["read"].check(pointers, mask, "a read")
        return load(pointers, mask, *rest)

    def checked_store(pointers, value, mask, *rest):
        memory["write"].check(pointers, mask, "a write")
        return store(pointers, value, mask, *rest)

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", checked_run),
        mock.patch.multiple(builder, create_masked_load=checked_load, create_masked_store=checked_store),
    ):
        yield


@contextmanager
def counted_traffic():
    """Yields a list of the bytes that each load and store moves."""
    load, store, traffic = builder.create_masked_load, builder.create_masked_store, []

    def count(pointers, mask):
        elements = np.broadcast_to(mask.data, pointers.data.shape).sum()
        traffic.append(elements * pointers.get_element_ty().primitive_bitwidth // 8)

    def counted_load(pointers, mask, *rest):
        count(pointers, mask)
        return load(pointers, mask, *rest)

    def counted_store(pointers, value, mask, *rest):
        count(pointers, mask)
        return store(pointers, value, mask, *rest)

    with mock.patch.multiple(builder, create_masked_load=counted_load, create_masked_store=counted_store):
        yield traffic


def _single(data, like):
    return interpreter.TensorHandle(data.astype(like.data.dtype), like.dtype.scalar)


def _wobble(x):
    """1 ± 2⁻²³, a fixed function of the mantissa that is exactly 1 for a power of two."""
    mantissa = x.astype(np.float32).view(np.uint32) << np.uint32(9)
    return 1 + (mantissa * np.uint32(0x9E3779B1)).view(np.int32) * 2.0**-54


def _multiply(a, b):
    unrounded = a.data.astype(np.float64) * b.data
    product = _single(unrounded, a)
    product.unrounded = unrounded
    return product


def _fused(operation):
    def apply(a, b):
        if hasattr(a, "unrounded"):
            return _single(operation(a.unrounded, b.data), a)
        return _single(operation(a.data, getattr(b, "unrounded", b.data)), a)

    return apply


def _approximate(function):
    def apply(x):
        exact = function(x.data.astype(np.float64))
        return _single(np.where(exact < 2.0**-126, 0.0, exact * _wobble(exact)), x)

    return apply


def _coarse_log2(x):
    """The error is absolute between 1/2 and 2, and relative outside."""
    exact = np.log2(np.where(np.abs(x.data) < 2.0**-126, 0.0, x.data.astype(np.float64)))
    error = 2 * (_wobble(x.data) - 1)
    return _single(np.where(np.abs(exact) < 1, exact + error, exact * (1 + error)), x)


def gpu_arithmetic():
    """Products are fused into sums, division and functions are inexact, and plain max and min drop NaN."""
    return mock.patch.multiple(
        builder,
        create_fmul=_multiply,
        create_fadd=_fused(np.add),
        create_fsub=_fused(np.subtract),
        create_fma=lambda a, b, c: _single(_multiply(a, b).unrounded + c.data, c),
        create_fdiv=lambda a, b: _single(a.data * (_wobble(b.data) / b.data), a),
        create_exp2=_approximate(np.exp2),
        create_log2=_coarse_log2,
        create_sqrt=_approximate(np.sqrt),
        create_maxnumf=lambda a, b: _single(np.fmax(a.data, b.data), a),
        create_minnumf=lambda a, b: _single(np.fmin(a.data, b.data), a),
    )


def _by_type_names(function):
    """Caches a function of Triton's types, which cannot all be hashed."""
    known = {}

    def cached(*types):
        key = tuple([each.name for each in types])
        if key not in known:
            known[key] = function(*types)
        return known[key]

    return cached


@_by_type_names
def _tensor_attributes(type, init=core.tensor.__init__):
    tensor = object.__new__(core.tensor)
    init(tensor, None, type)
    return vars(tensor)


def _init_tensor(tensor, handle, type):
    vars(tensor).update(_tensor_attributes(type), handle=handle)


@contextmanager
def quickened():
    """Spares work that changes no result."""
    patch_language, patch_tensor = interpreter._patch_lang, interpreter._patch_lang_tensor
    seen = set()

    def patch_once(function):
        # Triton patches the language anew at each call of a helper.
        seen.add(function.__module__)
        return patch_language(function)

    def call(function, *arguments, **options):
        if function.fn.__module__ not in seen:
            patch_once(function.fn)
        return function.rewrite()(*arguments, **options)

    def patch_index(tensor, scope):
        # Triton 3.6 converts a loop bound in a way that NumPy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with (
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_index),
        # Most of its time goes into building the same few types and shapes again.
        mock.patch.object(interpreter, "_get_np_dtype", _by_type_names(interpreter._get_np_dtype)),
        mock.patch.object(
            core.block_type, "with_element_ty", _by_type_names(core.block_type.with_element_ty)
        ),
        mock.patch.object(core.tensor, "__init__", _init_tensor),
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
    ):
        yield


def larger_tiles():
    """The real choice of schedule, with its tile then doubled until loops and grids are short."""
    choose = launch._choose_schedule

    def enlarged(call, shape):
        tile = choose(call, shape)
        while call.classes > _MOST_STEPS * tile.classes and tile.members * tile.rows * tile.classes < 2**20:
            tile = tile._replace(lanes=2 * tile.lanes)
        while (
            call.rows[tile.axis] > _MOST_STEPS * tile.rows and tile.members * tile.rows * tile.classes < 2**16
        ):
            tile = tile._replace(rows=2 * tile.rows)
        return tile

    return mock.patch.object(launch, "_choose_schedule", enlarged)


@contextmanager
def strict():
    with ExitStack() as stack:
        stack.enter_context(quickened())
        stack.enter_context(checked_memory())
        stack.enter_context(larger_tiles())
        if not os.environ.get("UQKERNELS_TEST_EXACT_ARITHMETIC"):
            stack.enter_context(gpu_arithmetic())
        yield
