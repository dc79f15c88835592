"""The ops in Triton, installed as `uqkernels.triton_kernels`."""
