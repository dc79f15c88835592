"""Gaussian likelihoods and their Fisher-preconditioned gradients.

A row is the set of points that share a norm.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import Setup, decode, is_among
from .losses import write_total
from .math import TINY, UNDERFLOW, at_least, clamp, exp, propagate_nan, times_exp
from .points import (
    add_losses,
    finish_losses,
    load_upstream,
    load_valid,
    point_tiles,
    points_at,
    reduced_upstream,
    shrink_constant,
)
from .row import (
    LANES,
    ROWS,
    Sum,
    add,
    along,
    for_each_lane,
    get,
    lane_max,
    load,
    min_along,
    own_rows,
    restore,
    row_sum,
    save,
    store,
    sum_along,
)


class Points(NamedTuple):
    valid: tl.tensor
    log_var: tl.tensor
    residual: tl.tensor
    log_inv_std: tl.tensor
    z: tl.tensor  # the standardised residual: it is in range even where its square or the variance is not


class Norms(NamedTuple):
    """The natural gradients u = residual and v = 1 - z² are scaled into range, then normalised."""

    residual_scale: tl.tensor
    z_scale: tl.tensor
    inv_u: tl.tensor
    inv_v: tl.tensor


@triton.jit
def _points_at(x, rows, call, tile, power=1.0):
    """The residual is divided by σ^power."""
    at = points_at(rows, tile, call)
    log_var, residual = load(x.log_var, at), load(x.mean, at) - load(x.target, at)
    log_inv_std = log_var * (-0.5 * power)
    return at, Points(
        load_valid(x.mask, at), log_var, residual, log_inv_std, times_exp(residual, log_inv_std)
    )


@triton.jit
def _zero_ignored(points, value):
    return tl.where(points.valid, value, 0.0)


@triton.jit
def _nll(points, call, weight=1.0):
    return 0.5 * points.z * points.z + (0.5 * points.log_var + (0.918938533 if call.full else 0.0)) * weight


@triton.jit
def _scaled_natural_gradients(points, residual_scale, z_scale):
    z = points.z * z_scale
    return points.residual * residual_scale, (z_scale - z) * (z_scale + z)


@triton.jit
def _lane_magnitude(at, points, value):
    """The largest in each lane; 0 in one that has no points."""
    return tl.maximum(lane_max(at, _zero_ignored(points, tl.abs(value))), 0.0)


@triton.jit
def _scale_for(largest):
    """The power of two that takes a number into [1, 2). Multiplying by it rounds nothing."""
    bits = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) & 0x7F800000, 0x00800000), 0x7E800000)
    return (0x7F000000 - bits).to(tl.float32, bitcast=True)


@triton.jit
def _rescaled(u_squares, v_squares, old_scales, new_scales):
    """The new scales are never the larger. The inverse of a power of two is a matter of bits."""
    u_ratio, z_ratio = new_scales[0] * _scale_for(old_scales[0]), new_scales[1] * _scale_for(old_scales[1])
    v_ratio = z_ratio * z_ratio
    return u_squares * u_ratio * u_ratio, v_squares * v_ratio * v_ratio


@triton.jit
def _merged(u_squares, v_squares, scales):
    """From sums with scales of their own, along the lanes, to one pair of scales and the two totals."""
    common = min_along(scales[0], LANES), min_along(scales[1], LANES)
    u_squares, v_squares = _rescaled(u_squares, v_squares, scales, common)
    return common, sum_along(u_squares, LANES), sum_along(v_squares, LANES)


@triton.jit
def _partial_norms(workspace, rows, call, split):
    """Where a program leaves its rows' two scales and two sums of squares."""
    row = tl.program_id(0).to(tl.int64) * call.tile_rows + along(ROWS, call.tile_rows)
    return workspace + (row * decode(call.splits) + split) * 4


@triton.jit
def _measure(x, output, workspace, call):
    """A first launch: each program's part of the norms and of the NLL, whichever are wanted."""
    rows = own_rows(call)
    u_squares, v_squares, loss, count = row_sum(rows), row_sum(rows), row_sum(rows), row_sum(rows)
    scales = _scale_for(for_each_lane(rows, 0.0)), for_each_lane(rows, 1.0)
    for tile in range(tl.program_id(1), point_tiles(call), tl.num_programs(1)):
        at, points = _points_at(x, rows, call, tile)
        if output is not None:
            loss, count = add_losses(loss, count, output, x.mask, at, call, points.valid, _nll(points, call))
        if call.normalize == "batch":
            residual_scale = _scale_for(_lane_magnitude(at, points, points.residual))
            z_scale = _scale_for(_lane_magnitude(at, points, points.z))
            shrunk = tl.minimum(scales[0], residual_scale), tl.minimum(scales[1], z_scale)
            u_value, v_value = _rescaled(u_squares.value, v_squares.value, scales, shrunk)
            u_error, v_error = _rescaled(u_squares.error, v_squares.error, scales, shrunk)
            scales = shrunk
            u, v = _scaled_natural_gradients(points, scales[0], scales[1])
            u_squares = add(Sum(u_value, u_error), at, _zero_ignored(points, u * u))
            v_squares = add(Sum(v_value, v_error), at, _zero_ignored(points, v * v))
    if output is not None:
        finish_losses(loss, count, output, x.mask, rows, call)
    if call.normalize == "batch":
        common, u_sum, v_sum = _merged(u_squares.value, v_squares.value, scales)
        partial = _partial_norms(workspace, rows, call, tl.program_id(1))
        tl.store(partial, common[0])
        tl.store(partial + 1, common[1])
        tl.store(partial + 2, u_sum)
        tl.store(partial + 3, v_sum)


@triton.jit
def _inv_root(squares):
    return tl.where(squares == 0.0, 0.0, 1.0 / tl.sqrt(squares) + propagate_nan(squares))


@triton.jit
def _combined_norms(workspace, rows, call):
    tl.static_assert(is_among("batch,point,none", call.normalize), "unknown normalize")
    if call.normalize == "batch":
        split = along(LANES, call.most_splits)
        partial, written = _partial_norms(workspace, rows, call, split), split < decode(call.splits)
        scales = tl.load(partial, written, other=2.0**126), tl.load(partial + 1, written, other=1.0)
        u, v = tl.load(partial + 2, written, other=0.0), tl.load(partial + 3, written, other=0.0)
        common, u, v = _merged(u, v, scales)
        return Norms(common[0], common[1], _inv_root(u), _inv_root(v))
    else:
        one = get(None, rows, 1.0)
        return Norms(one, one, one, one)


@triton.jit
def _unit_natural_gradients(points):
    shrink = 1.0 / clamp(tl.abs(points.z), 1.0, 1 / TINY)
    z = points.z * shrink
    u, v = points.residual * shrink * shrink, (shrink - z) * (shrink + z)
    scale = 1.0 / clamp(tl.abs(u) + tl.abs(v), TINY, 1 / TINY)
    u, v = u * scale, v * scale
    inv_norm = 1.0 / tl.sqrt(at_least(u * u + v * v, TINY))
    return u * inv_norm, v * inv_norm


@triton.jit
def _write_natural_gradients(x, for_mean, for_log_var, rows, call, norms, factor):
    for tile in range(tl.program_id(1), point_tiles(call), tl.num_programs(1)):
        at, points = _points_at(x, rows, call, tile)
        if call.normalize == "point":
            u, v = _unit_natural_gradients(points)
        else:
            u, v = _scaled_natural_gradients(points, norms.residual_scale, norms.z_scale)
        store(for_mean, at, _zero_ignored(points, u * norms.inv_u) * factor)
        store(for_log_var, at, _zero_ignored(points, v * norms.inv_v) * factor)


@triton.jit
def fisher_precondition_measure(x, y, saved, call):
    _measure(x, None, y.workspace, call)


def fisher_precondition_setup(call: Any) -> Setup:
    if call.options["normalize"] != "batch":
        return Setup()
    return Setup(measure=fisher_precondition_measure, workspace=4)


@triton.jit
def fisher_precondition_forward(x, y, saved, call):
    rows = own_rows(call)
    _write_natural_gradients(
        x,
        y.natural_grad_mean,
        y.natural_grad_log_var,
        rows,
        call,
        _combined_norms(y.workspace, rows, call),
        1.0,
    )


@triton.jit
def fisher8_loss_measure(x, y, saved, call):
    _measure(x, y.loss, y.workspace, call)


def fisher8_loss_setup(call: Any) -> Setup:
    workspace = 4 if call.options["normalize"] == "batch" else 0
    return Setup(shrink_constant(call), fisher8_loss_measure, workspace, finishes=True)


@triton.jit
def fisher8_loss_forward(x, y, saved, call):
    """With one program for each tile of rows."""
    rows = own_rows(call)
    norms = _combined_norms(y.workspace, rows, call)
    save(saved, rows, "residual_scale", norms.residual_scale)
    save(saved, rows, "z_scale", norms.z_scale)
    save(saved, rows, "inv_u", norms.inv_u)
    save(saved, rows, "inv_v", norms.inv_v)
    if tl.program_id(0) == 0:
        write_total(y.loss)


@triton.jit
def fisher8_loss_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    norms = Norms(
        restore(saved, rows, "residual_scale"),
        restore(saved, rows, "z_scale"),
        restore(saved, rows, "inv_u"),
        restore(saved, rows, "inv_v"),
    )
    # The NLL's gradients below, times the inverse Fisher information diag(σ², 2), are u and v.
    _write_natural_gradients(x, dx.mean, dx.log_var, rows, call, norms, get(dy.loss, rows))


@triton.jit
def _root_weight(points, call):
    """The β-NLL weighs a point by σ^2β, which counts as a constant. Its root also goes into z, as part of one
    power of σ, since either factor alone may overflow."""
    root = tl.full(points.log_var.shape, 1.0, tl.float32)
    if call.beta != 0.0:
        root = exp(clamp(points.log_var * (0.5 * call.beta), UNDERFLOW, -UNDERFLOW))
    return root


def gaussian_nll_setup(call: Any) -> Setup:
    return Setup({**shrink_constant(call), "beta_complement": 1.0 - call.options["beta"]})


@triton.jit
def gaussian_nll_forward(x, y, saved, call):
    rows = own_rows(call)
    total, count = row_sum(rows), row_sum(rows)
    for tile in range(tl.program_id(1), point_tiles(call), tl.num_programs(1)):
        at, points = _points_at(x, rows, call, tile, call.beta_complement)
        root = _root_weight(points, call)
        loss = _nll(points, call, root * root)
        total, count = add_losses(total, count, y.loss, x.mask, at, call, points.valid, loss)
    finish_losses(total, count, y.loss, x.mask, rows, call)


@triton.jit
def gaussian_nll_backward(x, dy, dx, saved, call):
    rows = own_rows(call)
    reduced = reduced_upstream(dy.loss, saved, rows, call)
    for tile in range(tl.program_id(1), point_tiles(call), tl.num_programs(1)):
        at, points = _points_at(x, rows, call, tile, call.beta_complement)
        upstream, root = load_upstream(dy.loss, at, call, reduced), _root_weight(points, call)
        # NLL = (z² + s) / 2 with s = ln σ² and z = (mean - target) / σ, so its gradients are z / σ with
        # respect to the mean and (1 - z²) / 2 with respect to s.
        store(dx.mean, at, _zero_ignored(points, times_exp(upstream * points.z, points.log_inv_std)))
        store(dx.log_var, at, _zero_ignored(points, 0.5 * upstream * (root - points.z) * (root + points.z)))
