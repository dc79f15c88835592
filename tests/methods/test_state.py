"""A `state_dict` knows its settings, earlier formats load, and a load that fails changes nothing."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.methods.helpers import assert_identical
from tests.releases.stored import RELEASES, assert_reproduces, every_file, outputs_file, run_method
from tests.support.methods import FEATURES, batch_for, every_method, make, trained
from uqkernels.methods import Method

OTHER_SETTINGS = [
    ("etn", "center", False),
    ("etn", "prior_mode", 3.0),
    ("gem", "clip", 5.0),
    ("gem", "gate_range", (0.2, 0.9)),
    ("guide", "tau", [0.0, 1.0, 1.5]),
    ("guide", "levels", (1,)),
    ("guide", "gate_policy", "total"),
    ("fisher8", "loss", "nll"),
]


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def nested(model):
    return nn.ModuleDict({"before": nn.Linear(1, 1), "inner": nn.Sequential(model)})


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
@pytest.mark.parametrize("wrap", [lambda model: model, nested])
@pytest.mark.parametrize(("name", "setting", "value"), OTHER_SETTINGS)
def test_other_settings_load_with_a_warning_that_names_them(name, setting, value, wrap, through):
    source, target = make(name), make(name, seed=1, **{setting: value})
    state = through(wrap(source).state_dict())
    wrap(make(name, seed=1)).load_state_dict(state)
    with pytest.warns(uq.UsageWarning, match=f"{setting} was"):
        wrap(target).load_state_dict(state)
    assert_identical(list(target.parameters()), list(source.parameters()))


def test_a_setting_that_was_changed_later_is_the_one_that_is_saved():
    model = make("guide")
    model.temperature = 2.0
    with pytest.warns(uq.UsageWarning, match=r"temperature was 2\.0 and is 1\.0"):
        make("guide").load_state_dict(model.state_dict())


def test_settings_that_agree_in_effect_raise_no_warning():
    make("gem", num_heads=3).load_state_dict(make("gem").state_dict())
    make("guide", tau=[0.1, 1, 2]).double().load_state_dict(make("guide", tau=[0.1, 1, 2]).state_dict())
    placeholder = uq.methods.GUIDE(nn.Identity(), 4, [1, 1])
    placeholder.load_state_dict(uq.methods.GUIDE(nn.Identity(), 4, [9, 2]).state_dict())
    assert placeholder.class_counts.tolist() == [9, 2]


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (lambda **options: uq.nn.EvidentialHead(4, 3, **options), {"center": True}),
        (lambda **options: uq.nn.MixtureHead(4, 3, 2, learn_prior=True, **options), {"activation": "relu"}),
        (lambda cap=0.1: uq.nn.EvidentialLoss(kl_weight=uq.nn.KLAnnealing(9, cap=cap)), {"cap": 1.0}),
    ],
)
def test_heads_and_schedules_know_their_settings_too(build, change):
    state = through_torch(nested(build()).state_dict())
    nested(build()).load_state_dict(state)
    with pytest.warns(uq.UsageWarning, match=f"{next(iter(change))} was"):
        nested(build(**change)).load_state_dict(state)


@every_file("state_dicts/*.pt", RELEASES[:1])
def test_format_1_loads_whole_inside_another_module_and_is_saved_as_format_2(path):
    model, stored = make(path.stem, seed=1), torch.load(outputs_file(path))
    state = {f"0.{key}": value for key, value in torch.load(path)["model"].items()}
    keys = list(state)
    nn.Sequential(model).load_state_dict(state, strict=True)
    assert (list(state), state["0.format_version"]) == (keys, 1)
    assert model.state_dict()["format_version"] == 2
    again = make(path.stem, seed=2)
    again.load_state_dict(through_safetensors(model.state_dict()))
    assert_reproduces(run_method(again, stored.pop("batch")), stored)


@every_file("methods/*.pt")
def test_a_method_from_an_old_pickle_saves_format_2(path):
    state = torch.load(path, weights_only=False)["model"].state_dict()
    assert state["format_version"] == 2
    assert_identical(state["settings_json"], make(path.stem).state_dict()["settings_json"])
    make(path.stem).load_state_dict(state)


def test_a_subclass_upgrades_its_own_keys():
    class Renamed(Method):
        FORMAT_VERSION = 3

        def __init__(self):
            super().__init__()
            self.new = nn.Linear(1, 1, bias=False)

        def _upgrade(self, state, version):
            state["new.weight"] = version * state.pop("old")

    model = Renamed()
    nn.Sequential(model).load_state_dict({"0.format_version": torch.tensor(2), "0.old": torch.ones(1, 1)})
    assert model.new.weight.item() == 2


def _resized(state, key):
    state[key] = torch.zeros(7, 7)


@every_method
@pytest.mark.parametrize(
    ("spoil", "wrap", "assign"),
    [
        (_resized, lambda model: model, False),
        (_resized, lambda model: model, True),
        (_resized, nn.Sequential, False),
        (dict.pop, lambda model: model, False),
    ],
)
def test_a_load_that_fails_changes_nothing(name, spoil, wrap, assign):
    model = make(name, seed=1)
    before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    state = dict(wrap(trained(name)).state_dict())
    spoil(state, list(dict(wrap(model).named_parameters()))[-1])
    with pytest.raises(RuntimeError, match=r"size mismatch|Missing key"):
        wrap(model).load_state_dict(state, assign=assign)
    assert_identical(model.state_dict(), before)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


def test_state_dicts_can_still_be_averaged():
    def soup(*models):
        states = [model.state_dict() for model in models]
        return {key: sum(state[key].float() / len(states) for state in states) for key in states[0]}

    model, members = make("fisher8"), [make("fisher8", seed) for seed in range(3)]
    model.load_state_dict(soup(*members))
    assert_close(model.mean_head.weight, sum(member.mean_head.weight for member in members) / 3)
    with pytest.warns(uq.UsageWarning, match="cannot be read"):
        model.load_state_dict(soup(make("fisher8"), make("fisher8", loss="nll")))


@every_method
def test_tools_that_look_up_every_key(name):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    model = trained(name)
    assert_identical(dict(get_model_state_dict(model)), dict(model.state_dict()))
    assert torch.func.functional_call(model, model.state_dict(), batch_for(name)).loss.isfinite()


def test_a_method_inside_a_model_of_transformers_is_saved_and_loaded_by_it(tmp_path):
    import accelerate
    import transformers

    class Wrapper(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.etn = uq.methods.ETN(4, 3, width=4)
            self.post_init()

    saved, other = (Wrapper(transformers.PretrainedConfig()) for _ in range(2))
    saved.save_pretrained(tmp_path)
    accelerate.load_checkpoint_in_model(other, str(tmp_path), device_map={"": "cpu"})
    for loaded in (Wrapper.from_pretrained(tmp_path), other):
        assert_identical(loaded.state_dict(), saved.state_dict())


def test_guide_forgets_an_unfinished_epoch_when_it_loads():
    interrupted, fresh, state = make("guide"), make("guide"), trained("guide").state_dict()
    interrupted(*batch_for("guide", seed=1))
    for model in (interrupted, fresh):
        model.load_state_dict(state)
        model(*batch_for("guide"))
        model.end_epoch(None, [batch_for("guide")])
    assert_identical(interrupted.state_dict(), fresh.state_dict())


def test_a_load_inside_an_autocast_block_takes_effect():
    model, other, x = make("fisher8"), make("fisher8", seed=1), torch.randn(2, FEATURES)
    with torch.autocast("cpu", torch.bfloat16):
        model.backbone(x)
        model.load_state_dict(other.state_dict())
        assert_identical(model.backbone(x), other.backbone(x))
