"""The public interface as plain data, and the rule for which changes to a signature are compatible."""

import argparse
import ast
import dataclasses
import importlib
import inspect
import pickle
from unittest import mock

import torch
from torch import nn

from uqkernels import __main__ as command_line
from uqkernels.methods import ETN, GEM

MODULES = [
    "uqkernels",
    *(f"uqkernels.{name}" for name in ("methods", "metrics", "nn", "plot", "integrations.transformers")),
    "uqkernels.integrations.lightning",
    "uqkernels.integrations.onnx",
    *(f"uqkernels.compat.{name}" for name in ("edl_pytorch", "liger", "torch", "torch_uncertainty", "trl")),
]
WITH_SETTINGS = {
    "GEM": lambda **settings: GEM(nn.Identity(), 4, 3, **settings),
    "ETN": lambda **settings: ETN(4, 3, **settings),
}


class _Source(str):
    """Prints without quotes, as a default in a signature."""

    __repr__ = str.__str__


def signature_of(function):
    """As source text without annotations. `**settings` is left out, since each setting is pinned by name."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and callable(default):
            default = _Source(default.__name__)
        if (parameter.name, parameter.kind) != ("settings", parameter.VAR_KEYWORD):
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def _members(cls):
    """The public methods and properties that this package defines."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("uqkernels")]
    for name in sorted({name for base in ours for name in vars(base)}):
        member = getattr(cls, name)
        if name.startswith("_") and name != "__call__":
            continue
        if isinstance(member, property):
            yield name, None
        elif inspect.isroutine(member):
            yield name, signature_of(member)


def describe_module(module_name):
    module, described = importlib.import_module(module_name), {}
    for name in module.__all__:
        value = getattr(module, name)
        entry = described[name] = {}
        if callable(value):
            is_warning = inspect.isclass(value) and issubclass(value, Warning)  # built in, with no signature
            entry["signature"] = "(*args)" if is_warning else signature_of(value)
            entry["pickle"] = pickle.dumps(value, protocol=0).decode()
        if inspect.isclass(value):
            entry["members"] = dict(_members(value))
        if dataclasses.is_dataclass(value):
            entry["fields"] = [field.name for field in dataclasses.fields(value)]
    return described


def settings_of(model):
    return {name: repr(value) for name, value in vars(model.settings).items()}


def commands():
    """Each command's flags and their defaults."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse_args:
        parse_args.side_effect = SystemExit
        try:
            command_line.main([])
        except SystemExit:
            parser = parse_args.call_args.args[0]
    (subparsers,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return {
        name: {
            flag: "required" if action.required else str(action.default)
            for action in command._actions
            for flag in action.option_strings or [action.dest]
            if action.dest != "help"
        }
        for name, command in subparsers.choices.items()
    }


def schemas():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("uqkernels::")]
    ops = {name: getattr(torch.ops.uqkernels, name.removeprefix("uqkernels::")) for name in sorted(names)}
    return {name: str(op.default._schema) for name, op in ops.items()}


def describe():
    return {
        "torch": torch.__version__.partition("+")[0],
        "modules": {name: describe_module(name) for name in MODULES},
        "settings": {
            name: {recipe: settings_of(make(recipe=recipe)) for recipe in ("recommended", "paper")}
            for name, make in WITH_SETTINGS.items()
        },
        "commands": commands(),
        "schemas": schemas(),
    }


@dataclasses.dataclass
class _Parameters:
    positional: list[str]
    by_keyword: set[str]
    defaults: dict[str, str | None]  # None for a required parameter
    catch_alls: set[str]


def _parse(signature):
    args = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [arg.arg for arg in (*args.posonlyargs, *args.args)]
    keyword_only = [arg.arg for arg in args.kwonlyargs]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults + args.kw_defaults
    return _Parameters(
        positional,
        {*positional[len(args.posonlyargs) :], *keyword_only},
        {name: x and ast.unparse(x) for name, x in zip(positional + keyword_only, defaults, strict=True)},
        {stars for stars, arg in (("*", args.vararg), ("**", args.kwarg)) if arg},
    )


def breaks(released, current):
    """The ways in which a call that suited the `released` signature fails or changes under `current`."""
    old, new = _parse(released), _parse(current)
    found = [f"{stars} is gone" for stars in old.catch_alls - new.catch_alls]
    found += [f"{name} is no longer a keyword" for name in old.by_keyword - new.by_keyword]
    if new.positional[: len(old.positional)] != old.positional:
        found.append("the positional arguments have moved")
    for name, default in new.defaults.items():
        if name not in old.defaults and default is None:
            found.append(f"{name} is new and required")
        elif old.defaults.get(name) not in (None, default):
            found.append(f"the default of {name} was {old.defaults[name]} and is {default}")
    return found
