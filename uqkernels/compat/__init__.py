"""Other libraries' calls on the fused ops: import from `uqkernels.compat.<library>` in place of `<library>`.

The modules are `edl_pytorch`, `liger`, `torch` and `torch_uncertainty`. Importing one patches nothing.
"""
