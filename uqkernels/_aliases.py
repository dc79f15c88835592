"""The modules that released pickles name and that have since moved. Only pickle should use these paths."""

import importlib
import sys
from types import ModuleType


def _now_in(module: str, names: str) -> dict[str, str]:
    return {name: f"uqkernels.{module}.{name}" for name in names.split()}


#: For each old module, the present path of each of its names.
MOVED: dict[str, dict[str, str]] = {
    "uqkernels.backends": {},
    "uqkernels.backends.selection": _now_in("runtime.backends.selection", "active_backend use_backend"),
    "uqkernels.methods.etn_adapters": _now_in(
        "methods.etn.adapters",
        "Adapter ImageClassifierAdapter LanguageModelAdapter SequenceClassifierAdapter",
    ),
    "uqkernels.methods.etn_posterior": _now_in("methods.etn.posterior", "Posterior"),
    "uqkernels.methods.fisher8_diagnostics": _now_in(
        "methods.fisher8.diagnostics", "StepReadout local_kl_variance"
    ),
    "uqkernels.methods.gem_density": {
        **_now_in("nn.gaussians", "ClassGaussians"),
        "Support": "uqkernels.nn.density.FeatureDensity",
    },
    "uqkernels.methods.gem_settings": _now_in("methods.gem.settings", "Settings"),
    "uqkernels.methods.guide_blocks": _now_in(
        "methods.guide.blocks", "CosineHead ResidualBlock ResidualMLP resnet32"
    ),
    "uqkernels.methods.guide_gate": _now_in("methods.guide.gates", "ClassGates"),
    "uqkernels.methods.long_tail": _now_in(
        "methods.guide.long_tail",
        "count_classes long_tailed_subset shifted_prior stratified_split subset_with_prior",
    ),
    "uqkernels.methods.spectral": _now_in("methods.gem.spectral", "_blank_layer apply_spectral_norm"),
}


class _MovedModule(ModuleType):
    """Imports a name's new module only when the name is asked for."""

    def __getattr__(self, name: str) -> object:
        if name not in MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, new_name = MOVED[self.__name__][name].rpartition(".")
        return getattr(importlib.import_module(module), new_name)


def install() -> None:
    for name in MOVED:
        sys.modules[name] = _MovedModule(name)
