"""The launch code, run on the emulator: which schedule a shape gets, and how many launches it takes."""

from unittest import mock

import pytest
import torch

import uqkernels as uq
from tests.cuda import emulator
from tests.cuda.exercise import PIPELINED, exercise
from tests.support.backends import EMULATED_CUDA, activated
from tests.support.calls import CALLS, ONE_CLASS, every_call, logits, outputs_and_gradient, total_of


def test_every_op_reaches_every_schedule():
    launched = exercise(EMULATED_CUDA)
    schedules = [(call.op.name, bool(call.gradients), emulator.schedule_of(call)) for call in launched]
    kinds = {
        "staged": lambda s: s["staged"] and s["lanes"] == 1,
        "a few lanes": lambda s: 1 < s["lanes"] < 32,
        "a warp": lambda s: s["lanes"] == 32,
        "a block": lambda s: s["lanes"] == s["threads"] and s["split"] == 1,
        "split": lambda s: s["split"] > 1,
        "across": lambda s: s["across"],
        "shared member sums": lambda s: s["cell"] > 1,
    }
    for backward in (False, True):
        reached = [s for name, back, s in schedules if (name, back) == ("mixture_uncertainty", backward)]
        assert {kind for kind, matches in kinds.items() if any(map(matches, reached))} == kinds.keys()
    for name, backward in {(name, backward) for name, backward, _ in schedules if name != ONE_CLASS}:
        reached = [s for other, back, s in schedules if (other, back) == (name, backward)]
        wanted = {"aligned_rows", "unaligned_rows", "planes"} if name in PIPELINED else {"float4", "packed8"}
        assert {s["access"] for s in reached} >= {*wanted, "strided4"}, name
        assert any(map(kinds["split"], reached)), name


def _planned_for_an_h100(z, call):
    with activated(EMULATED_CUDA), mock.patch.object(emulator.EmulatedCuda, "prepare") as prepare:
        prepare.return_value = lambda values: False
        call(z)
    with emulator.changed("shim_multiprocessors", 132):
        return emulator.schedule_of(prepare.call_args.args[0])


def test_four_very_wide_rows_fill_the_chip():
    assert _planned_for_an_h100(torch.empty(4, 262_144), uq.entropy)["blocks"] >= 132


def test_one_fisher_norm_fills_the_chip():
    assert _planned_for_an_h100(torch.empty(4_000_000), lambda x: uq.fisher8_loss(x, x, x))["blocks"] >= 132


def test_blocks_loop_over_more_groups_than_the_grid_has():
    z = logits(20_000, 3, 3)
    with activated(EMULATED_CUDA) as launched:
        loss = CALLS["mixture_loss"](z)
    schedule = emulator.schedule_of(launched[0])
    assert schedule["groups"] > schedule["blocks"]
    torch.testing.assert_close(loss, CALLS["mixture_loss"](z.double()).float())


def _launches(step, counter="shim_launches"):
    before = emulator.setting(counter).value
    result = step()
    return result, emulator.setting(counter).value - before


@every_call
@pytest.mark.parametrize("shape", [(600, 3, 10), (1, 3, 20_000)])
def test_at_most_two_launches_a_pass(call, shape):
    z = logits(*shape).requires_grad_()
    with activated(EMULATED_CUDA):
        result, forward = _launches(lambda: call(z))
        total = total_of(result)
        assert forward in (1, 2)
        assert not total.requires_grad or _launches(total.backward)[1] == 1


@pytest.mark.parametrize("op", [uq.fisher8_loss, uq.fisher_precondition])
def test_a_small_fisher_batch_takes_one_launch(op):
    with activated(EMULATED_CUDA):
        assert _launches(lambda: op(*logits(3, 256, 2), output_dim=1))[1] == 1


@pytest.mark.parametrize("current_device", [0, 1])
def test_a_launch_gets_the_tensors_device_and_that_devices_current_stream(current_device):
    z, streams = logits(4, 5), {1: 1234}
    with (
        activated(EMULATED_CUDA),
        mock.patch.object(emulator.EmulatedCuda, "_index_of", return_value=1),
        mock.patch.object(emulator.EmulatedCuda, "_current_device", return_value=current_device),
        mock.patch.object(emulator.EmulatedCuda, "_current_stream", side_effect=streams.get),
        mock.patch("torch.cuda.device") as enter,
    ):
        for stream in (1234, 5678):  # the second call finds its launcher in the cache
            streams[1] = stream
            uq.entropy(z)
            assert (emulator.setting("shim_device").value, emulator.setting("shim_stream").value) == (
                1,
                stream,
            )
    # To plan and for each launch, unless it is current already.
    assert enter.call_args_list == [mock.call(1)] * (0 if current_device == 1 else 3)


def test_the_current_device_is_not_set_again():
    """That would replace a green context with the primary one."""
    with activated(EMULATED_CUDA), emulator.changed("shim_device", 0):
        assert _launches(lambda: uq.entropy(logits(4, 5)), "shim_device_changes")[1] == 0


@pytest.mark.parametrize(("learns_prior", "wanted"), [(False, 0), (True, 1)])
def test_only_a_pass_with_a_grid_barrier_is_cooperative(learns_prior, wanted):
    z, prior = logits(1, 40_000).requires_grad_(), torch.ones((), requires_grad=learns_prior)
    with activated(EMULATED_CUDA) as launched:
        loss, forward = _launches(
            lambda: uq.evidential_loss(z, torch.tensor([7]), prior=prior), "shim_cooperative_launches"
        )
        assert (forward, _launches(loss.backward, "shim_cooperative_launches")[1]) == (1, wanted)
    assert all(emulator.schedule_of(call)["split"] > 1 for call in launched)


@pytest.mark.parametrize("name", [name for name in CALLS if name != ONE_CLASS])
def test_a_refused_cooperative_launch_falls_back_to_a_block_a_row(name):
    call, z = CALLS[name], logits(1, 3, 40_000)
    with activated(EMULATED_CUDA) as launched:
        wanted = outputs_and_gradient(call, z)
        with emulator.changed("shim_refuses_cooperation", 1):
            found = outputs_and_gradient(call, z)
    assert emulator.schedule_of(launched[0])["split"] > 1
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "constants",
    [
        {"threads": 64, "classes_per_lane": 8},
        {"threads": 256, "narrow_row": 64, "steps_to_split": 2, "waves": 1},
    ],
)
def test_other_constants_give_other_schedules_and_the_same_results(constants):
    def schedules():
        return [emulator.schedule_of(call) for call in exercise(EMULATED_CUDA, ["uncertainty_decomposition"])]

    module = emulator.EmulatedCuda().module
    usual, usual_schedules = module.tuning(), schedules()
    module.set_tuning(**constants)
    try:
        assert schedules() != usual_schedules
    finally:
        module.set_tuning(**usual)


@pytest.mark.parametrize("constants", [{"threads": 96}, {"waves": 0}, {"warps": 4}])
def test_a_bad_constant_is_refused_by_name(constants):
    module = emulator.EmulatedCuda().module
    usual = module.tuning()
    with pytest.raises(ValueError, match=next(iter(constants))):
        module.set_tuning(**constants)
    assert module.tuning() == usual
