"""Choosing a backend and calling it. Only this package sees strides, pointers and streams."""
