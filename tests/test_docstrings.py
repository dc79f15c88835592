"""The hover text of every public name is complete, and every example in the package runs."""

import dataclasses
import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch

import uqkernels
from tests.compat.compare import needs_torch_uncertainty
from tests.releases.api import MODULES

MARKS = {"uqkernels.compat.torch_uncertainty": needs_torch_uncertainty}
TORCHS_OWN_HOOKS = ("extra_repr", "get_extra_state", "set_extra_state")


def each_of(modules):
    return pytest.mark.parametrize("name", [pytest.param(x, marks=MARKS.get(x, ())) for x in modules])


def _has_examples(module):
    return b">>> " in Path(module.module_finder.find_spec(module.name).origin).read_bytes()


WITH_EXAMPLES = [x.name for x in pkgutil.walk_packages(uqkernels.__path__, "uqkernels.") if _has_examples(x)]


def entries(doc, section):
    """The names that a section describes; several may share an entry."""
    body = re.search(rf"^{section}:\n((?: .*\n?)+)", doc, re.MULTILINE)
    heads = re.findall(r"^    ([\w*, ]+): \S", body[1] if body else "", re.MULTILINE)
    return {name for head in heads for name in re.findall(r"\w+", head)}


def gaps(value, needs_example=True):
    """What the docstring of a function, a method or a class lacks."""
    doc = inspect.cleandoc(value.__doc__ or "") if inspect.isclass(value) else inspect.getdoc(value) or ""
    has_own_arguments = not inspect.isclass(value) or inspect.isfunction(value.__init__)
    signature = inspect.signature(value) if has_own_arguments else inspect.Signature()
    names, described = signature.parameters.keys() - {"self"}, entries(doc, "Args")
    if dataclasses.is_dataclass(value):
        described = set().union(*(entries(inspect.getdoc(x) or "", "Attributes") for x in value.__mro__))
    found = [] if doc else ["a docstring"]
    found += [f"an entry for {name}" for name in sorted(names - described)]
    found += [f"the argument {name}, which it describes" for name in sorted(described - names)]
    returns = not inspect.isclass(value) and signature.return_annotation not in (None, "None")
    if returns and not re.search(r"^Returns:\n    \S", doc, re.MULTILINE):
        found.append("Returns")
    if needs_example and not any(example.want for example in doctest.DocTestParser().get_examples(doc)):
        found.append("an example with its output")
    return found


def methods_of(cls):
    """Those that users call and that this package defines."""
    lightnings = [base for base in cls.__mro__ if base.__module__.startswith("lightning.")]
    for name, member in inspect.getmembers(cls, inspect.isfunction):
        is_public = name == "__call__" or not (name.startswith("_") or name in TORCHS_OWN_HOOKS)
        is_hook = name != "forward" and any(name in vars(base) for base in lightnings)
        if is_public and not is_hook and member.__module__.startswith("uqkernels"):
            yield name, member


@each_of(MODULES)
def test_a_public_name_describes_its_arguments_and_result_and_has_an_example(name):
    module, lacking = importlib.import_module(name), {}
    for public in module.__all__:
        value = getattr(module, public)
        if callable(value):
            lacking[public] = gaps(value)
        if inspect.isclass(value):
            lacking |= {f"{public}.{x}": gaps(method, needs_example=False) for x, method in methods_of(value)}
    assert lacking
    assert {public: found for public, found in lacking.items() if found} == {}


@each_of(WITH_EXAMPLES)
@pytest.mark.usefixtures("private_kl_registry")
def test_the_examples_run(name):
    plt.switch_backend("agg")
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(importlib.import_module(name), globs={}):
        torch.manual_seed(0)
        runner.run(example)
    plt.close("all")
    assert runner.tries
    assert not runner.failures


def test_each_gap_is_found():
    def function(a, b) -> int:
        """Says little.

        Args:
            a, c: two names.

        Example:
            >>> function(1, 2)
        """

    assert gaps(function) == [
        "an entry for b",
        "the argument c, which it describes",
        "Returns",
        "an example with its output",
    ]
