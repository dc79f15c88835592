"""The ops in plain PyTorch: their readable definition, and the fallback on any device.

Every function takes float64 tensors whose last axes are members and classes, in that order, and
returns a tuple. A loss returns each row's value and each row's weight in the mean.
"""
