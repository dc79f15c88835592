"""The public functions. Import them from `uqkernels`."""
